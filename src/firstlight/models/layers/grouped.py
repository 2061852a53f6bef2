"""A low-rank output projection in which each group of heads has a first factor of its own."""

import functools
import operator

from firstlight.ir.weights import GROUP_UNIT, Matrix, Projection
from firstlight.models.layers.builder import Module
from firstlight.models.layers.linear import product
from firstlight.models.layers.tensor import Tensor


def _times(x: Tensor, matrix: Matrix, columns: range) -> Tensor:
    """Quantized weights stay so if they can be cut there."""
    is_cut = len(columns) < matrix.inputs and (matrix.order or columns.start % GROUP_UNIT)
    part = (matrix.as_float() if is_cut else matrix).columns(columns)
    return product(x, Projection((part.as_fp8() if x.builder.rounds_to_fp8 else part,)))


def grouped_linear(first: Module, second: Module, x: Tensor, groups: int, rank: int, outputs: int) -> Tensor:
    """A rank may hold several groups or part of one: both factors are linear, so the ranks' terms just add up."""
    weights, width, own = x.builder.weights, x.width // groups, x.own or range(x.width)
    down, up = weights.linear(first.path, groups * rank, width), weights.linear(second.path, outputs, groups * rank)
    up = x.builder.adaptable(up, second.torch_path)

    def term(group: int) -> Tensor:
        start, stop = max(own.start, group * width), min(own.stop, (group + 1) * width)
        heads, factors = x.columns(start - own.start, stop - start), range(group * rank, (group + 1) * rank)
        return _times(_times(heads, down.rows(factors), range(start % width, stop - group * width)), up, factors)

    return functools.reduce(operator.add, map(term, range(own.start // width, -(-own.stop // width)))).summed()
