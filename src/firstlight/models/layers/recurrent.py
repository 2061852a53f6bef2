"""Layers whose state has a fixed size: short convolutions and the delta rule."""

from firstlight.ir import ops
from firstlight.ir.floats import Array
from firstlight.ir.state import RecurrentState
from firstlight.ir.weights import Vector
from firstlight.models.layers.builder import Module
from firstlight.models.layers.tensor import Tensor


def _convolved(x: Tensor, stored: Vector, taps: int, first: int) -> Tensor:
    own = x.own or range(x.width)

    def by_tap() -> Array:
        return stored.read().reshape(-1, taps)[first + own.start : first + own.stop].T.ravel()

    weights, state = Vector(taps * len(own), by_tap), RecurrentState((taps - 1, len(own)))
    return x.then(lambda out: ops.Convolve(x.value, weights, taps, state, out))


def convolve(module: Module, parts: list[Tensor], taps: int) -> list[Tensor]:
    """A causal, depthwise convolution, whose channels are the parts side by side."""
    stored = module.weight.vector(sum(part.width for part in parts), 1, taps)
    return [_convolved(part, stored, taps, sum(item.width for item in parts[:at])) for at, part in enumerate(parts)]


def unit_length(x: Tensor, length: float = 1) -> Tensor:
    """Each head over its Euclidean norm, times `length`."""
    size = x.head_size
    return x.normed(1e-6 / size, Vector.filled(size, length / size**0.5))


def delta_rule(queries: Tensor, keys: Tensor, values: Tensor, log_decays: Tensor, betas: Tensor) -> Tensor:
    state = RecurrentState((betas.value.width, keys.head_size, values.head_size))
    operands = queries.value, keys.value, values.value, log_decays.value, betas.value
    return values.then(lambda out: ops.DeltaRule(*operands, state, keys.head_size, out))
