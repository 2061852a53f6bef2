"""Answers in the terminal from a model in this process."""

import dataclasses
from collections.abc import Generator
from typing import Any

from firstlight.cli.speakers import Event, Messages
from firstlight.config.chatting import chat_defaults
from firstlight.config.sampling import SamplingParams
from firstlight.frontend.parsers.reply import ParserConfig, ReplyParser
from firstlight.frontend.pooling.tasks import require_generation
from firstlight.startup.start import Started


class LocalSpeaker:
    def __init__(self, started: Started, name: str) -> None:
        """`name` is the model's own, or an adapter's."""
        require_generation(started.intake.pooling)
        self._adapter = started.adapters.get(name)
        self._intake, self._engine = started.intake, started.engines[0]
        self._chat_defaults = {"max_tokens": None} | chat_defaults(started.intake.defaults, started.plan.settings)

    def reply(self, prompt: str | Messages, sampling: dict[str, Any]) -> Generator[Event, None, None]:
        intake, engine = self._intake, self._engine
        if isinstance(prompt, str):
            tokens, defaults, config = intake.prompt(prompt), intake.defaults, ParserConfig()
        else:
            tokens, defaults = intake.chat_prompt(prompt), self._chat_defaults
            config = ParserConfig.after(tokens.text or "", intake.reply_format)
        pattern = intake.pattern(SamplingParams(**defaults | sampling))
        request = intake.request("terminal", dataclasses.replace(tokens, adapter=self._adapter), pattern)
        markers = config.special_tokens(intake.tokenizer)
        parser, count = ReplyParser(config, tuple(markers.values())), 0
        request.visible, request.stream = frozenset(markers), True
        with engine.interruptible():
            engine.add(request)
            while engine.busy:
                for delta in engine.step():
                    if delta.error:
                        raise delta.error
                    count += len(delta.tokens)
                    for piece in parser.feed(delta.text, last=delta.finish_reason is not None):
                        yield Event(piece.text, is_reasoning=piece.kind == "reasoning")
                    yield Event(finish_reason=delta.finish_reason, tokens=count)
