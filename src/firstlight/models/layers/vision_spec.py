"""The shape of the vision tower of Qwen3-VL and Qwen3.5, and how pictures are sized and scaled for it."""

import dataclasses
import math
from dataclasses import dataclass

from firstlight.checkpoint.config import Config
from firstlight.checkpoint.files import Json
from firstlight.errors import Cause, StartError
from firstlight.ir.activations import Function
from firstlight.ir.state import MAX_HEAD_DIM
from firstlight.models.layers.feed_forward import read_function
from firstlight.models.layers.sharding import Heads

OVERRIDABLE = ("min_pixels", "max_pixels", "size", "image_mean", "image_std")
FOR_VIDEO = ("fps", "max_frames", "min_frames", "num_frames", "do_sample_frames")
MAX_DEPTH = 1024


@dataclass(frozen=True)
class Vision:
    depth: int
    hidden: int
    intermediate: int
    heads: Heads
    function: Function
    patch: int  # pixels along a patch's side
    frames: int  # a patch holds this many copies of a still picture
    merge: int  # patches along a token's side
    grid: int  # learned positions along a side
    theta: float
    deepstack: tuple[int, ...]  # the blocks whose outputs go to the first text layers
    tokens: tuple[int, int, int]  # that opens a picture, stands for it, and closes it
    min_pixels: int = 256**2
    max_pixels: int = 4096**2
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    deviation: tuple[float, ...] = (0.5, 0.5, 0.5)

    @property
    def token_side(self) -> int:
        return self.patch * self.merge

    def most_tokens(self, context: int) -> int:
        """Rounding can carry a thin or a small picture past max_pixels."""
        least, most = (pixels / self.token_side**2 for pixels in (self.min_pixels, self.max_pixels))
        return min(context, math.ceil(max(most, least + 15 * math.sqrt(least) + 1, 15 * math.sqrt(most))))


def read_vision(whole: Config, tokens: tuple[int, int, int], deepstack: tuple[int, ...] = ()) -> Vision:
    """`tokens` and `deepstack` are the family's usual ones. One with no deepstack never has it."""
    config = whole.section("vision_config")
    hidden, heads, depth = config.count("hidden_size"), config.count("num_heads"), config.count("depth")
    if hidden % (4 * heads) or hidden // heads > MAX_HEAD_DIM or depth > MAX_DEPTH:
        raise whole.invalid(
            "vision_config", f"it needs heads whose size is a multiple of 4, and a depth up to {MAX_DEPTH}"
        )
    listed = config.optional("deepstack_visual_indexes", list[int]) if deepstack else None
    return Vision(
        depth=depth,
        hidden=hidden,
        intermediate=config.count("intermediate_size"),
        heads=Heads(heads, hidden // heads),
        function=read_function(config, "hidden_act", "gelu_pytorch_tanh"),
        patch=config.count("patch_size", 16),
        frames=config.count("temporal_patch_size", 2),
        merge=config.count("spatial_merge_size", 2),
        grid=math.isqrt(config.count("num_position_embeddings", 2304)),
        theta=config.rope.positive("rope_theta", 1e4),
        deepstack=deepstack if listed is None else tuple(listed),
        tokens=(
            whole.get("vision_start_token_id", tokens[0]),
            whole.get("image_token_id", tokens[1]),
            whole.get("vision_end_token_id", tokens[2]),
        ),
    )


def _apply(vision: Vision, settings: Config) -> Vision:
    size = settings.section("size")
    least = settings.count("min_pixels", size.count("shortest_edge", size.count("min_pixels", vision.min_pixels)))
    most = settings.count("max_pixels", size.count("longest_edge", size.count("max_pixels", vision.max_pixels)))
    mean, deviation = (settings.optional(key, list[float]) for key in ("image_mean", "image_std"))
    if len(mean or vision.mean) != 3 or len(deviation or vision.deviation) != 3 or 0 in (deviation or ()):
        raise settings.invalid("image_std", "it and image_mean need a number for each of three colours")
    scaling = {"mean": tuple(mean or vision.mean), "deviation": tuple(deviation or vision.deviation)}
    return dataclasses.replace(vision, min_pixels=least, max_pixels=most, **scaling)  # type: ignore[arg-type]


def with_processor(vision: Vision, stored: Config, overrides: Json) -> Vision:
    """`overrides` is the value of --mm-processor-kwargs."""
    vision = _apply(vision, stored)
    fix = f"use only these: {', '.join(OVERRIDABLE)}"
    if unknown := sorted(overrides.keys() - {*OVERRIDABLE, *FOR_VIDEO}):
        raise StartError(
            Cause.BAD_ARGUMENT, f"--mm-processor-kwargs has the key {unknown[0]}, which has no effect.", fix
        )
    try:
        return _apply(vision, Config(overrides))
    except StartError as error:
        raise StartError(Cause.BAD_ARGUMENT, error.message.replace("config.json", "--mm-processor-kwargs")) from error
