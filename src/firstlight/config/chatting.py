"""How the terminal chat and the page sample when nobody has said."""

from typing import Any

from firstlight.config.settings import Settings

# At the API's temperature of 1 a small model rambles, and near 0 it repeats itself.
STEADY = {"temperature": 0.5, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.05}


def chat_defaults(own: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """`own` are the model's defaults, after the flags. Those that set a temperature were tuned as a whole."""
    return dict(own) if "temperature" in own or settings.generation_config == "vllm" else STEADY | own
