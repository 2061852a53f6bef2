"""Rotary position angles: plain, linear, llama3 and YaRN."""

import math
from dataclasses import dataclass

import numpy as np

from firstlight.checkpoint.config import Config
from firstlight.errors import Cause, StartError
from firstlight.ir.floats import Array


@dataclass(frozen=True)
class Rotary:
    frequencies: Array
    max_positions: int
    gain: float = 1.0
    axes: Array | None = None  # for each frequency, the row of the positions that it reads

    def table(self, positions: Array) -> Array:
        """Each token's cosines, then its sines. The angles round to float32, as they did in training."""
        places = positions[:, None] if positions.ndim == 1 else positions[self.axes].T
        angles = (places.astype(np.float32) * self.frequencies.astype(np.float32)).astype(np.float64)
        table: Array = np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * self.gain
        return table.astype(np.float32)


def interleaved_axes(rope: Config, head_dim: int) -> Array:
    """Time, height and width take turns, and time takes what the other two leave."""
    sections, index = rope.optional("mrope_section", list[int]) or [24, 20, 20], np.arange(head_dim // 2)
    if len(sections) != 3:
        raise rope.invalid("mrope_section", "three sizes are needed")
    return np.where(index < 3 * np.array(sections)[index % 3], index % 3, 0)


def _llama3(rope: Config, base: Array, positions: int) -> Rotary:
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    turns = rope.count("original_max_position_embeddings", positions) * base / (2 * math.pi)
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    return Rotary(kept * base + (1 - kept) * base / rope.positive("factor"), positions)


def _yarn(rope: Config, base: Array, positions: int) -> Rotary:
    dim, original = 2 * len(base), rope.count("original_max_position_embeddings", positions)
    factor = rope.positive("factor", positions / original)

    def index_turning(turns: float) -> float:
        return dim * math.log(original / (2 * math.pi * turns)) / (2 * math.log(rope.positive("rope_theta", 1e4)))

    def magnitude(strength: float) -> float:
        return 0.1 * strength * math.log(max(factor, 1)) + 1

    low, high = index_turning(rope.positive("beta_fast", 32)), index_turning(rope.positive("beta_slow", 1))
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, dim - 1)
    stretched = np.clip((np.arange(len(base)) - low) / ((high - low) or 1e-3), 0, 1)
    own, overall = rope.get("mscale", 0.0), rope.get("mscale_all_dim", 0.0)
    gain = rope.get("attention_factor", magnitude(own) / magnitude(overall) if own and overall else magnitude(1))
    return Rotary((1 - stretched) * base + stretched * base / factor, int(original * factor), gain)


def read_rotary(config: Config, head_dim: int) -> Rotary:
    rope, positions = config.rope, config.count("max_position_embeddings", 2048)
    if rope.positive("rope_theta", 1e4) <= 1:
        raise rope.invalid("rope_theta", "it must be above 1")
    base = rope.positive("rope_theta", 1e4) ** (-np.arange(0, head_dim, 2) / head_dim)
    kind = rope.get("rope_type", "default")
    if rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1.0)) != 1:
        kind = "partial"
    match kind:
        case "default" | "mrope" | "dynamic":  # dynamic scaling only begins past max_position_embeddings
            return Rotary(base, positions)
        case "linear":
            return Rotary(base / rope.positive("factor"), int(positions * rope.positive("factor")))
        case "llama3":
            return _llama3(rope, base, positions)
        case "yarn":
            return _yarn(rope, base, positions)
    message = f"This model uses {kind} rope. firstlight runs default, linear, llama3 and yarn."
    raise StartError(Cause.ARCHITECTURE_UNSUPPORTED, message, "choose a model that uses one of those")
