"""Checks --max-model-len against the positions that the model has."""

import json
import math

from firstlight.checkpoint.config import Config
from firstlight.config.settings import Settings
from firstlight.errors import Cause, StartError
from firstlight.models.layers.family import Family
from firstlight.models.served import Description

# Qwen3's config adds 8,192 positions for the reply to those that it was trained on, and YaRN scales the latter.
TRAINED_POSITIONS = {40960: 32768}


def _yarn_fix(config: Config, wanted: int) -> list[str]:
    has_several = "full_attention" in config.rope.values  # one rope for each kind of layer
    if has_several or config.rope.get("rope_type", "default") not in ("default", "yarn"):
        return []
    positions = config.count("max_position_embeddings", 2048)
    original = config.rope.count("original_max_position_embeddings", TRAINED_POSITIONS.get(positions, positions))
    yarn = {
        "rope_type": "yarn",
        "factor": float(math.ceil(wanted / original)),
        "original_max_position_embeddings": original,
    }
    return [f"or stretch its positions with YaRN: --hf-overrides '{json.dumps({'rope_scaling': yarn})}'"]


def check_context(settings: Settings, network: Description) -> list[str]:
    """Returns a notice if the length is allowed only by request."""
    wanted, positions = settings.max_model_len or 0, network.positions
    if wanted <= positions:
        return []
    message = f"--max-model-len is {wanted:,}, but this model has only {positions:,} positions."
    if isinstance(network, Family) and not network.has_rope:
        raise StartError(Cause.MAX_MODEL_LEN_TOO_LARGE, message, f"pass --max-model-len {positions}, or drop the flag")
    if settings.allow_long_max_model_len:
        return [f"{message} Expect poor output beyond them."]
    raise StartError(
        Cause.MAX_MODEL_LEN_TOO_LARGE,
        message,
        f"pass --max-model-len {positions}, or drop the flag",
        *_yarn_fix(network.config, wanted),
        "or set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1, and expect poor output beyond those positions",
    )
