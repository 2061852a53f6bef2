"""Requests that cost far more than their size suggests, for the benchmark of neighbours and the soak."""

import base64
import io
import json
from collections.abc import Callable
from typing import Any

from PIL import Image

Json = dict[str, Any]
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
LARGE_REPLY = "A reply of 1.9 million logprobs"
SLOW_REGEX = "((a{1000}){1000}){1000}"


def chained_schema(links: int) -> Json:
    rules: Json = {f"d{at}": {"$ref": f"#/$defs/d{at + 1}"} for at in range(links)}
    return {"$ref": "#/$defs/d0", "$defs": rules | {f"d{links}": {"type": "integer"}}}


def branching_schema(levels: int) -> Json:
    """Its combinations double with each level."""
    either = [[{"required": [f"{side}{at}"]} for side in "ab"] for at in range(levels)]
    return {"type": "object", "allOf": [{"anyOf": options} for options in either]}


def chained_grammar(links: int, name: str = "r") -> str:
    """With a capital for `name`, the links are terminals."""
    return "\n".join(
        [f"start: {name}0", *(f"{name}{at}: {name}{at + 1}" for at in range(links)), f'{name}{links}: "a"']
    )


def chained_gbnf(links: int) -> str:
    return "\n".join(["root ::= r0", *(f'r{at} ::= "a" r{at + 1}' for at in range(links)), f'r{links} ::= "a"'])


def picture(side: int) -> tuple[str, Json]:
    Image.new("RGBA", (side, side), "#3366aa80").save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    part = {"type": "image_url", "image_url": {"url": url}}
    return CHAT, {"messages": [{"role": "user", "content": [part]}], "max_tokens": 1}


def _constrained(**structure: Any) -> tuple[str, Json]:
    return COMPLETIONS, {"prompt": "a", "max_tokens": 8, "structured_outputs": structure}


def _many(prompts: int, **fields: Any) -> tuple[str, Json]:
    return COMPLETIONS, {"prompt": [f"Number {at} is" for at in range(prompts)], "ignore_eos": True} | fields


def _talk(messages: int) -> tuple[str, Json]:
    return CHAT, {"messages": [{"role": "user", "content": "hi"}] * messages, "max_tokens": 1}


def kinds(vocabulary: int, context: int) -> dict[str, Callable[[], tuple[str, Json]]]:
    """From each kind's name to a function that makes its route and body."""
    ids = range(3, min(45_003, vocabulary - 8))
    long = [3 + at * 7 % 250 for at in range(min(4000, context - 64))]
    words = [f"word{at} and more" for at in range(1024)]
    stops = [f"{'a' * 1000}{at}" for at in range(64)]
    return {
        "1,500 chained $refs": lambda: _constrained(json=chained_schema(1500)),
        "6,000 chained $refs": lambda: _constrained(json=chained_schema(6000)),
        "A schema that doubles 24 times": lambda: _constrained(json=branching_schema(24)),
        "12,000 chained Lark rules": lambda: _constrained(grammar=chained_grammar(12_000)),
        "12,000 chained Lark terminals": lambda: _constrained(grammar=chained_grammar(12_000, "T")),
        "8,000 chained GBNF rules": lambda: _constrained(grammar=chained_gbnf(8000)),
        "A regex of a billion letters": lambda: _constrained(regex=SLOW_REGEX),
        "128 choices under an ambiguous grammar": lambda: _many(
            1, n=128, max_tokens=300, guided_grammar="start: e\ne: e e | /(?s:.)/"
        ),
        "2,048 choices, 45,000 stop tokens": lambda: _many(
            16, n=128, stop_token_ids=list(ids), min_tokens=30, max_tokens=30
        ),
        "2,048 choices, 45,000 biases, penalties": lambda: _many(
            16, n=128, logit_bias=dict.fromkeys(map(str, ids), 1), presence_penalty=1, repetition_penalty=1.1
        ),
        "2,048 prompts, 1,024 bad words": lambda: _many(2048, bad_words=words),
        "256 choices, 64 long stop strings": lambda: _many(2, n=128, stop=stops, max_tokens=500),
        "2,048 long choices": lambda: _many(16, n=128, max_tokens=context // 2),
        "600,000 messages": lambda: _talk(600_000),
        "50,000 messages": lambda: _talk(50_000),
        "31 MB of words to /tokenize": lambda: ("/tokenize", {"prompt": "some words " * 2_900_000}),
        "31 MB of spaces to /tokenize": lambda: ("/tokenize", {"prompt": " " * 31_000_000}),
        "31 MB of spaces, truncated": lambda: (COMPLETIONS, {"prompt": " " * 31_000_000, "truncate_prompt_tokens": 9}),
        "A million nested lists": lambda: (
            COMPLETIONS,
            {"prompt": "a", "more": [json.loads("[" * 90 + "]" * 90)] * 11_000},
        ),
        "A prompt of 4,000 tokens": lambda: (COMPLETIONS, {"prompt": long, "max_tokens": 1}),
        "64 prompts of 4,000 tokens": lambda: (
            COMPLETIONS,
            {"prompt": [[3 + at, *long] for at in range(64)], "max_tokens": 1},
        ),
        LARGE_REPLY: lambda: (
            COMPLETIONS,
            {"prompt": long[:700], "n": 128, "echo": True, "logprobs": 20, "max_tokens": 1},
        ),
    }
