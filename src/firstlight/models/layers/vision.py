"""The vision tower of Qwen3-VL and Qwen3.5: a program whose rows are one picture's patches, and its inputs."""

import numpy as np

from firstlight.ir.activations import Function
from firstlight.ir.floats import Array
from firstlight.ir.state import KvCache
from firstlight.ir.weights import Matrix, Projection
from firstlight.models.layers.attention import attend, rotate, write_cache
from firstlight.models.layers.builder import Builder, Module
from firstlight.models.layers.linear import linear, linears, product
from firstlight.models.layers.rotary import Rotary
from firstlight.models.layers.tensor import Tensor
from firstlight.models.layers.vision_spec import Vision

PREFIX = "model.visual"
EPS = 1e-6


def feature_name(level: int) -> str:
    """Level 0 stands in for a picture's token embeddings; level n is added after text layer n - 1."""
    return f"picture {level}"


def _norm(module: Module, x: Tensor) -> Tensor:
    return x.normed(EPS, module.weight.vector(x.width), bias=module.bias.vector(x.width))


def _mlp(module: Module, x: Tensor, inner: int, function: Function, outputs: int) -> Tensor:
    return linear(module.linear_fc2, linear(module.linear_fc1, x, inner, True).apply(function), outputs, True)


def _rotary(vision: Vision) -> Rotary:
    """Half of the frequencies follow a patch's row, and half its column."""
    quarter = vision.heads.size // 4
    return Rotary(np.tile(vision.theta ** (-np.arange(quarter) / quarter), 2), 0, axes=np.repeat([0, 1], quarter))


def _merge(merger: Module, x: Tensor, span: int, level: int, width: int) -> None:
    """Joins each token's patches. The deepstack mergers norm after that, and the last one before."""
    x = _norm(merger.norm, x.selected(span)) if level else _norm(merger.norm, x).selected(span)
    x.builder.program.outputs[feature_name(level)] = _mlp(merger, x, x.width, Function.GELU, width).value


def build_tower(builder: Builder, vision: Vision, text_width: int) -> Matrix:
    """Returns the learned positions, which `tower_inputs` needs."""
    tower, shape, heads = Module(builder, PREFIX), (3, vision.frames, vision.patch, vision.patch), vision.heads
    kernel = builder.weights.table(tower.patch_embed.proj.weight.path, vision.hidden, *shape)
    patches = Tensor(builder, builder.input("patches", kernel.inputs, float32=False))
    x = product(patches, Projection((kernel,), (tower.patch_embed.proj.bias.vector(vision.hidden),)))
    x = x + Tensor(builder, builder.input("places", vision.hidden))
    rotary, cache, level = _rotary(vision), KvCache(heads.count, heads.size), 0  # no block needs another's cache
    builder.rotaries[rotary] = "angles"
    for index in range(vision.depth):
        block = tower.blocks[index]
        q, k, v = linears(block.attn.qkv, _norm(block.norm1, x), heads, heads, heads, bias=True)
        mixed = attend(rotate(q, rotary), write_cache(rotate(k, rotary), v, cache=cache), causal=False)
        x = x + linear(block.attn.proj, mixed, vision.hidden, bias=True)
        x = x + _mlp(block.mlp, _norm(block.norm2, x), vision.intermediate, vision.function, vision.hidden)
        if index in vision.deepstack:
            level += 1
            _merge(tower.deepstack_merger_list[vision.deepstack.index(index)], x, vision.merge**2, level, text_width)
    _merge(tower.merger, x, vision.merge**2, 0, text_width)
    return builder.weights.table(tower.pos_embed.weight.path, vision.grid**2, vision.hidden)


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
    return {
        "patches": np.repeat(scaled[:, :, None], vision.frames, axis=2).reshape(len(order), -1),
        "places": places[rows, columns],
        "angles": _rotary(vision).table(np.stack([rows, columns])),
    }
