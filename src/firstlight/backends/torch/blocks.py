"""Decodes block-quantized rows in ordinary PyTorch calls, as ir/blocks.py does in NumPy."""

import functools
import math

import torch
from torch import Tensor

from firstlight.ir.blocks import BlockFormat, Field, Number, Part


@functools.cache
def _constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Kept, because a graph cannot record a copy from the host."""
    return torch.tensor(values, dtype=dtype, device=device)


@functools.cache
def _places(field: Field, device: torch.device) -> tuple[Tensor, Tensor]:
    """The bytes that hold the field, and how far up in them it lies."""
    places = torch.from_numpy(field.places).to(device)
    return ((places >> 3)[:, None] + torch.arange(-(-field.bits // 8), device=device)).flatten(), (places & 7).byte()


def read_part(part: Part, rows: Tensor, count: int) -> Tensor:
    """Bytes, or else the floats that they make."""
    blocks, first = rows[:, part.extent(count)].unflatten(1, (-1, part.size)), part.fields[0]
    if first.bits > 8:
        stored: Tensor = blocks[..., _places(first, rows.device)[0]].flatten(1).contiguous()
        return stored.view(torch.float16 if first.bits == 16 else torch.float32)[:, :count]
    values, shift = rows.new_full((), part.add % 256), 0
    for field in part.fields:
        places, shifts = _places(field, rows.device)
        values, shift = values + ((blocks[..., places] >> shifts & (1 << field.bits) - 1) << shift), shift + field.bits
    return values.flatten(1)[:, :count]


@functools.cache
def _byte_values(number: Number, device: torch.device) -> Tensor:
    return torch.from_numpy(number.byte_values).to(device)


def decode(blocks: BlockFormat, rows: Tensor, inputs: int) -> Tensor:
    scheme, grids = blocks.scheme, list[Tensor]()
    for part, (number, group) in zip(blocks.grids, scheme.grids, strict=True):
        stored = read_part(part, rows, -(-inputs // group))
        values = stored.float() if number.size > 1 else _byte_values(number, rows.device)[stored.int()]
        grids.append(values if group >= inputs else values.repeat_interleave(group, 1)[:, :inputs])
    codes = read_part(blocks.codes, rows, inputs)
    if scheme.table:
        weights = _constant(scheme.table, torch.float32, rows.device)[codes.int()]
    else:
        weights = codes.float() - scheme.bias
    weights *= math.prod(grids[: len(scheme.scales)])
    if scheme.mins:
        weights.add_(math.prod(grids[len(scheme.scales) :]), alpha=1 if scheme.adds_mins else -1)
    return weights
