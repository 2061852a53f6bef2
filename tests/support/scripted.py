"""A real server in this process, whose model prefers to say what a test tells it to."""

import json
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import numpy as np

from firstlight.config.resolve import resolve
from firstlight.engine.generation import Generation
from firstlight.ir.batch import LOGIT_EDIT
from firstlight.server.address import listen, url_of
from firstlight.server.serve import serving_in_background
from firstlight.startup.start import Started, start
from support.servers import Server

END = "<|im_end|>"


@dataclass
class ScriptedServer(Server):
    started: Started = None
    script: tuple = ()
    cuts: set = None  # the token counts at which a stream gets a delta; None for all

    @property
    def engine(self):
        return self.started.engines[0]

    def encode(self, text):
        return self.started.intake.tokenizer.encode(text, False)

    def say(self, text, cuts=None, end=END):
        self.script, self.cuts = (self.encode(text + end) if isinstance(text, str) else text), cuts

    def events(self, path, body):
        response = self.post(path, body | {"stream": True})
        assert response.status_code == 200, response.text
        lines = [line[6:] for line in response.text.split("\n") if line.startswith("data: ")]
        assert lines.pop() == "[DONE]"
        return [json.loads(line, parse_constant=_refuse) for line in lines]


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


@contextmanager
def scripted_engine(folder, **settings):
    """No server runs, so the caller may step it. The script is a large bias, which masks and bans still overrule."""
    started = start(resolve({"model": folder, "served_model_name": "m", "disable_log_stats": True, **settings}))
    server, draw, take = ScriptedServer("", started=started), Generation._draw, Generation.take_delta

    def is_ours(generation):
        return generation._tokenizer is started.intake.tokenizer

    def biased(generation, position, rules):
        result, at = draw(generation, position, rules), position + 1 - len(generation.request.prompt.tokens)
        if is_ours(generation) and at < len(server.script) and result.edits is None:
            result.edits = np.array([(server.script[at], 1000, 1, 0)], LOGIT_EDIT)
        return result

    def grouped(generation):
        due = server.cuts is None or generation.finish_reason or generation.generated in server.cuts
        return take(generation) if due or not is_ours(generation) else None

    with mock.patch.multiple(Generation, _draw=biased, take_delta=grouped):
        yield server


@contextmanager
def scripted(folder, **settings):
    switch = sys.getswitchinterval()
    with (
        scripted_engine(folder, **settings) as server,
        listen("127.0.0.1", 0) as listener,
        serving_in_background(server.started, listener),
    ):
        server.url = url_of(listener)
        yield server
    sys.setswitchinterval(switch)
