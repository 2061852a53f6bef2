"""The value of --pooler-config, and the older spellings of --runner pooling."""

from typing import Any

from firstlight.config import values

# vLLM's --task, as --runner and --convert.
TASKS = {"embed": "embed", "embedding": "embed", "classify": "classify", "score": "auto", "reward": "classify"}
RENAMED_KEYS = {"seq_pooling_type": "pooling_type", "logit_bias": "logit_mean"}
RENAMED_KEYS |= dict.fromkeys(("normalize", "softmax", "activation"), "use_activation")


def _scale(value: Any) -> float:
    if not (number := _shift(value)):
        raise ValueError("a number other than 0")
    return number


def _shift(value: Any) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = float("nan")
    if not abs(number) < 1e30:
        raise ValueError("a number")
    return number


KEYS: dict[str, values.Parser] = {
    "task": values.choice("embed", "classify"),
    "pooling_type": values.choice("cls", "mean", "lasttoken", last="lasttoken"),
    "use_activation": values.boolean,
    "dimensions": values.whole(),
    "logit_mean": _shift,
    "logit_sigma": _scale,
}


def pooler_config(value: Any) -> dict[str, Any]:
    parsed = {}
    for given, item in values.json_object(value).items():
        key = RENAMED_KEYS.get(given, given)
        if item is None or (key not in KEYS and item is False):
            continue
        if key not in KEYS:
            raise ValueError(f"an object with only these keys: {', '.join(KEYS)}")
        try:
            parsed[key] = KEYS[key](item)
        except ValueError as error:
            raise ValueError(f"an object whose {given} is {error}") from None
    return parsed
