"""Fuzzes one of the parsers that read what users send. It needs `pip install atheris`.

    python tools/fuzz.py request|reply|log|header MODEL [-max_total_time=180]

MODEL is any small checkpoint with a chat template. Only the typed error that a user would be shown counts as handled.
"""

import contextlib
import gc
import io
import json
import random
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import atheris
import deep_grammars

from firstlight.checkpoint.tensors import read_header
from firstlight.config.resolve import resolve
from firstlight.doctor.logs.diagnosis import diagnose
from firstlight.doctor.rendering import as_json, as_text
from firstlight.errors import RequestError, StartError
from firstlight.frontend.grammars.matcher import Grammar, Matcher
from firstlight.frontend.parsers import harmony
from firstlight.frontend.parsers.formats import FORCED_LIST, HARMONY, TOOL_FORMATS, ReplyFormat, reply_format
from firstlight.frontend.parsers.reasoning import THINK, Reasoning
from firstlight.frontend.parsers.reply import ParserConfig, ReplyParser
from firstlight.frontend.parsers.tools import Tool
from firstlight.server.openai.protocol import ChatBody
from firstlight.server.parsing import decode
from firstlight.server.posts import POSTS
from firstlight.server.service import Service
from firstlight.startup.start import start

Target = Callable[[bytes], None]
SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "pattern": "b+"}}, "required": ["a"]}
TYPED = {"type": "object", "properties": {"a": {"type": "string"}, "b": {"type": ["array", "null"]}}}
FUNCTION = {"name": "f", "parameters": SCHEMA, "arguments": "{}", "strict": True}
TURNS = [
    {"role": "user", "content": [{"type": "text", "text": "a"}]},
    {"role": "assistant", "content": "b", "reasoning": "c", "tool_calls": [{"id": "1", "function": FUNCTION}]},
]
REQUESTS: list[dict[str, Any]] = [
    {"prompt": ["a", [1, 2]], "n": 2, "seed": 1, "stop": ["b"], "logprobs": 1, "echo": True, "logit_bias": {"5": 1}},
    {"prompt": "a", "tokens": [1], "bad_words": ["b"], "top_k": 3, "min_p": 0.1, "guided_grammar": 'root ::= "a" [b]*'},
    {"messages": TURNS, "tools": [{"type": "function", "function": FUNCTION}], "tool_choice": "required"},
    {"messages": TURNS, "tools": [{"type": "function", "function": FUNCTION | {"parameters": TYPED}}]},
    {"messages": TURNS, "max_tokens": 2, "tools": [{"name": "f", "input_schema": SCHEMA}], "system": "s"},
    {"messages": TURNS[:1], "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    {"input": [TURNS[0], {"type": "function_call", "name": "f"}], "tools": [{"type": "function", **FUNCTION}]},
]
HEADER = {"a": {"dtype": "BF16", "shape": [2, 3], "data_offsets": [0, 12]}, "__metadata__": {}}
HEADER |= {"b": {"dtype": "F8_E4M3", "shape": [], "data_offsets": [12, 13]}}
LOG = """$ vllm serve org/model --api-key k -tp 2 --max-model-len 9k
(VllmWorker rank=1 pid=7) ERROR 07-30 04:35:39 [core.py:193] Traceback (most recent call last):
(VllmWorker rank=1 pid=7) ERROR 07-30 04:35:39 [core.py:193]   File "/vllm/_custom_ops.py", line 7, in cutlass_scaled_mm
\x1b[1;36mRuntimeError: Error Internal\x1b[0m
NVIDIA A10 with CUDA capability sm_86 is not compatible with the current PyTorch installation.
ValueError: To serve at least one request with the models's max seq len (40960), (4.38 GiB KV cache is needed, \
which is larger than the available KV cache memory (1.2 GiB). Based on the available memory, the estimated \
maximum model length is 112.
ImportError: libcudart.so.12: cannot open shared object file: No such file or directory
"""
FORMATS = [
    *(reply_format("", "", name, None) for name in TOOL_FORMATS),
    *(reply_format("", "", *names) for names in (("hermes", "qwen3"), ("qwen3_xml", "qwen3"), ("gemma4", "gemma4"))),
    ReplyFormat(FORCED_LIST, THINK),
    ReplyFormat(None, THINK),
]
HIDDEN = (*harmony.MARKERS, *TOOL_FORMATS["gemma4"].markers)
HARMONY_REPLY = (
    "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b<|end|>"
    '<|start|>assistant to=functions.f<|channel|>commentary <|constrain|>json<|message|>{"a": 1}<|call|>'
)


def _reply(form: ReplyFormat) -> str:
    reasoning = form.reasoning or THINK
    call = (form.tools or FORCED_LIST).write("f", {"a": '"', "b": [{"c": None}, 1.5]})
    return f"{reasoning.opener}{reasoning.label}\na{reasoning.closer} b {call}"


SEEDS = {
    "request": [
        bytes([route, form]) + json.dumps(body).encode()
        for route in range(len(POSTS))
        for form in range(len(TOOL_FORMATS))
        for body in REQUESTS
    ],
    "reply": [
        bytes([place, options, 3]) + (HARMONY_REPLY if form.tools is HARMONY else _reply(form)).encode()
        for place, form in enumerate(FORMATS)
        for options in (1, 13, 73, 80)
    ],
    "log": [LOG.encode(), LOG.encode("utf-16")],
    "header": [json.dumps(HEADER).encode()],
}


DEEP_SHARE = 0.02  # of requests; each can take seconds
FIELDS = [*ChatBody.__struct_fields__, "content", "role", "type", "image_url", "tool_calls", "$ref", "items", "enum"]
ODD_VALUES = [None, True, -1, 0, 2**31, 2**70, 1e308, 0.5, "", "\0", "auto", "é" * 40, [], {}, [[]], [None], {"": {}}]


def _containers(value: Any) -> list[Any]:
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return [] if children is None else [value, *(inner for child in children for inner in _containers(child))]


def mutate_json(data: bytes, most: int, seed: int) -> bytes:
    """Mostly changes one value, since a changed byte seldom leaves JSON that parses."""
    dice, start = random.Random(seed), max(0, data.find(b"{"))
    try:
        place = dice.choice(_containers(content := json.loads(data[start:])))
    except (ValueError, IndexError, RecursionError):
        place = None
    if place is None or dice.random() < 0.2:
        return atheris.Mutate(data, most)
    donor = dice.choice([item for item in _containers(REQUESTS) if isinstance(item, dict)])
    key, value = dice.choice(list(donor.items()))
    value = dice.choice([value, *dice.sample(ODD_VALUES, 2)])
    if isinstance(place, dict):
        place[dice.choice([key, dice.choice(FIELDS), *place])] = value
    else:
        place[dice.randrange(len(place) + 1) :] = [value]
    return (data[:start] + json.dumps(content).encode())[:most]


def mutate_request(data: bytes, most: int, seed: int) -> bytes:
    if (dice := random.Random(seed)).random() > DEEP_SHARE:
        return mutate_json(data if len(data) <= 4096 else dice.choice(SEEDS["request"]), 4096, seed)
    route_and_format = dice.randrange(2), dice.randrange(len(FORMATS))
    return (bytes(route_and_format) + json.dumps(deep_grammars.request(dice)).encode())[:most]


def _follow(grammar: Grammar) -> None:
    """A grammar can pass its check, and fail at a later mask."""
    with contextlib.closing(Matcher(grammar)) as matcher:
        for _ in range(4):
            if not (allowed := int.from_bytes(matcher.state.mask, "little")) or matcher.state.error:
                return
            matcher.accept(allowed.bit_length() - 1)


def request_target(model: str) -> Target:
    started = start(resolve({"model": model, "max_model_len": 512, "log_level": "error"}))
    service, handlers = Service(started.plan.settings, started.intake, None), [post.handler for post in POSTS.values()]

    def run(data: bytes) -> None:
        route, form = sum(data[:1]) % len(handlers), sum(data[1:2])
        started.intake.reply_format = FORMATS[form % len(FORMATS)]
        with contextlib.suppress(RequestError):
            exchange = handlers[route](service, decode(data[2:]), "id")
            if not isinstance(exchange, (dict, str)) and (grammars := exchange.requests[0].grammars):
                _follow(grammars.answer or next(iter(grammars.calls.values())))

    return run


def reply_target(data: bytes) -> None:
    """Wherever a reply is cut, it must parse alike, and arguments that were rewritten must be JSON."""
    form, options, text = FORMATS[sum(data[:1]) % len(FORMATS)], sum(data[1:2]), data[3:].decode(errors="replace")
    step, tools = 1 + sum(data[2:3]) % 9, {"f": Tool("f", TYPED, strict=bool(options & 4))}
    named = "f" if form.tools is None and options & 16 else None
    config = ParserConfig(form, list(Reasoning)[options % 3], tools, named, bool(options & 8), bool(options & 32))

    def parsed(parts: list[str]) -> list[tuple[str, str]]:
        parser = ReplyParser(config, HIDDEN if options & 64 else ())
        pieces = [piece for part in parts for piece in parser.feed(part, False)] + parser.feed("", True)
        if form.tools is TOOL_FORMATS["gemma4"] and parser.made_calls and config.parallel and len(text) < 500:
            last = max(place for place, piece in enumerate(pieces) if piece.kind == "call")
            json.loads("".join(piece.text for piece in pieces[last:] if piece.kind == "arguments"))
        return [(piece.kind, character) for piece in pieces for character in piece.text]

    if parsed([text]) != parsed([text[at : at + step] for at in range(0, len(text), step)]):
        raise AssertionError("the pieces depend on the cuts")


def log_target(data: bytes) -> None:
    with contextlib.suppress(StartError):
        report = diagnose(io.BytesIO(data).read)
        json.loads(as_json(report, "en"))
        if "\x1b" in as_text(report, "zh"):
            raise AssertionError("a terminal code came through")


def header_target(data: bytes) -> None:
    with tempfile.NamedTemporaryFile(buffering=0) as file, contextlib.suppress(StartError):
        file.write(len(data).to_bytes(8, "little") + data + bytes(64))
        for tensor in read_header(Path(file.name)).values():
            tensor.read()


def main() -> None:
    name, model, *flags = sys.argv[1:]
    targets = {"reply": reply_target, "log": log_target, "header": header_target}
    corpus = Path(tempfile.mkdtemp(prefix=f"firstlight-{name}-"))
    for number, seed in enumerate(SEEDS[name]):
        (corpus / str(number)).write_bytes(seed)
    arguments = [sys.argv[0], str(corpus), f"-artifact_prefix={corpus}/", "-max_total_time=180", "-timeout=60", *flags]
    target = targets.get(name) or request_target(model)
    for item in gc.get_objects():  # atheris's import hook misses an editable install
        if isinstance(item, FunctionType) and (item.__module__ or "").startswith("firstlight."):
            atheris.instrument_func(item)
    mutator = {"request": mutate_request, "header": mutate_json}.get(name)
    arguments[2:2] = ["-max_len=400000", "-len_control=0"] if name == "request" else []
    atheris.Setup(arguments, target, **({"custom_mutator": mutator} if mutator else {}))
    atheris.Fuzz()


if __name__ == "__main__":
    main()
