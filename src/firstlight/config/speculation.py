"""--speculative-config"""

from dataclasses import dataclass
from typing import Any

from firstlight.config.values import json_object, whole

EXPECTED = """prompt look-up, the one method that firstlight has: '{"method": "ngram", "num_speculative_tokens": 4}'"""


@dataclass(frozen=True)
class Speculation:
    num_speculative_tokens: int
    prompt_lookup_max: int  # the longest run of recent tokens to look for
    prompt_lookup_min: int


def speculation(value: Any) -> Speculation:
    given = {key: item for key, item in json_object(value).items() if item is not None}
    methods = {str(given.pop(key)).strip("[']") for key in ("method", "model") if key in given}
    if methods != {"ngram"} or "num_speculative_tokens" not in given:
        raise ValueError(EXPECTED)
    if unknown := given.keys() - Speculation.__annotations__.keys():
        raise ValueError(f"without {min(unknown)}: its keys are method, {', '.join(Speculation.__annotations__)}")
    try:
        sizes = {key: whole(1, 64)(item) for key, item in given.items()}
    except ValueError as error:
        raise ValueError(f"an object in which each size is {error}") from error
    longest = sizes.get("prompt_lookup_max", max(4, sizes.get("prompt_lookup_min", 1)))
    shortest = sizes.get("prompt_lookup_min", min(2, longest))
    if shortest > longest:
        raise ValueError("an object whose prompt_lookup_min is at most its prompt_lookup_max")
    return Speculation(sizes["num_speculative_tokens"], longest, shortest)
