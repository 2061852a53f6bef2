"""Qwen3-VL's vision tower: a program whose rows are one picture's patches, and that picture's inputs to it."""

import numpy as np

from firstlight.ir import ops
from firstlight.ir.floats import Array
from firstlight.ir.ops import Activation, Buffer
from firstlight.ir.weights import Matrix
from firstlight.models.builder import Builder, Projection
from firstlight.models.rotary import Rotary
from firstlight.models.vision_spec import Vision

PREFIX = "model.visual"
EPS = 1e-6


def feature_name(level: int) -> str:
    """Level 0 stands in for a picture's token embeddings; level n is added after text layer n - 1."""
    return f"picture {level}"


def _block(model: Builder, vision: Vision, hidden: Buffer, module: str) -> None:
    width = vision.hidden
    qkv = model.project(
        model.norm(hidden, f"{module}.norm1", EPS, bias=True), Projection(f"{module}.attn.qkv", 3 * width, bias=True)
    )
    queries, out = model.buffer("queries", width), model.buffer("attended", width)
    # Nothing outlives a block, so they all use one layer of the cache.
    model.emit(ops.Rope(qkv, model.input("rotary", vision.heads.dim), queries, vision.heads, layer=0))
    model.emit(ops.Attention(queries, out, vision.heads, layer=0, causal=False))
    model.add_projection(out, Projection(f"{module}.attn.proj", width, bias=True), hidden)
    first, second = (Projection(f"{module}.mlp.linear_fc{number}", vision.intermediate, bias=True) for number in (1, 2))
    inner = model.project(model.norm(hidden, f"{module}.norm2", EPS, bias=True), first, activation=vision.activation)
    model.add_projection(inner, second, hidden)


def _merge(model: Builder, vision: Vision, hidden: Buffer, module: str, level: int, width: int) -> None:
    """Joins each token's patches. The deepstack mergers norm after that, and the last one before."""
    span = vision.merge**2
    x = model.norm(model.select(hidden, span) if level else hidden, f"{module}.norm", EPS, bias=True)
    x = x if level else model.select(x, span)
    x = model.project(x, Projection(f"{module}.linear_fc1", x.width, bias=True), activation=Activation.GELU)
    out = model.project(x, Projection(f"{module}.linear_fc2", width, bias=True), name=feature_name(level))
    model.program.outputs[feature_name(level)] = out


def build_tower(model: Builder, vision: Vision, text_width: int) -> Matrix:
    """Returns the learned positions, which `tower_inputs` needs."""
    weights, shape = model.weights, (3, vision.frames, vision.patch, vision.patch)
    patches, hidden = model.input("patches", int(np.prod(shape)), wide=False), model.input("places", vision.hidden)
    embedding = weights.table(f"{PREFIX}.patch_embed.proj.weight", vision.hidden, *shape)
    bias = weights.vector(f"{PREFIX}.patch_embed.proj.bias", vision.hidden)
    model.emit(ops.Linear(patches, (embedding,), hidden, (bias,), accumulate=True))
    level = 0
    for block in range(vision.depth):
        _block(model, vision, hidden, f"{PREFIX}.blocks.{block}")
        if block in vision.deepstack:
            merger, level = f"{PREFIX}.deepstack_merger_list.{vision.deepstack.index(block)}", level + 1
            _merge(model, vision, hidden, merger, level, text_width)
    _merge(model, vision, hidden, f"{PREFIX}.merger", 0, text_width)
    return weights.table(f"{PREFIX}.pos_embed.weight", vision.grid**2, vision.hidden)


def _stretched(table: Array, axis: int, size: int) -> Array:
    """Linear interpolation along one axis, from end to end."""
    side = table.shape[axis]
    source = np.arange(size, dtype=np.float32) * (side - 1) / max(1, size - 1)
    before = source.astype(int)
    share = np.expand_dims(source - before.astype(np.float32), (1 - axis, 2))
    stretched: Array = (
        table.take(before, axis) * (1 - share) + table.take(np.minimum(before + 1, side - 1), axis) * share
    )
    return stretched


def tower_inputs(vision: Vision, positions: Array, pixels: Array) -> dict[str, Array]:
    """Patches come token by token, so that those which merge are neighbours."""
    side, merge = vision.patch, vision.merge
    height, width = pixels.shape[0] // side, pixels.shape[1] // side
    order = np.arange(height * width).reshape(-1, merge, width // merge, merge).swapaxes(1, 2).ravel()
    rows, columns = np.divmod(order, width)
    patches = pixels.reshape(height, side, width, side, 3).transpose(0, 2, 4, 1, 3)[rows, columns]
    mean, deviation = (np.array(values, np.float32)[:, None, None] for values in (vision.mean, vision.deviation))
    scaled = (patches.astype(np.float32) / 255 - mean) / deviation
    places = _stretched(_stretched(positions.reshape(vision.grid, vision.grid, -1), 0, height), 1, width)
    quarter = vision.heads.dim // 4
    rotary = Rotary(np.tile(vision.theta ** (-np.arange(quarter) / quarter), 2), 0, axes=np.repeat([0, 1], quarter))
    return {
        "patches": np.repeat(scaled[:, :, None], vision.frames, axis=2).reshape(len(order), -1),
        "places": places[rows, columns],
        "rotary": rotary.table(np.stack([rows, columns])),
    }
