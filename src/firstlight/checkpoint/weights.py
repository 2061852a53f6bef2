"""A model's weights by module name, whatever format they are stored in."""

import math
from typing import NoReturn, Protocol

import numpy as np

from firstlight.checkpoint.formats.base import Format
from firstlight.checkpoint.store import FLOATS, TensorStore
from firstlight.ir.weights import Codes, Matrix, Vector

# What follows a stacked tensor's name, and the name that each part would have in a module of its own.
STACKED = {"": "weight", "_bias": "bias", "_scale": "weight_scale", "_scale_inv": "weight_scale_inv"}


class Weights(Protocol):
    """Asking checks the name and the shape. Nothing is read until a back end calls `read` on the answer."""

    is_stored: bool  # each tensor has to be asked for, to be checked

    def linear(self, module: str, outputs: int, inputs: int) -> Matrix: ...

    def table(self, name: str, *shape: int) -> Matrix:
        """A tensor that is never quantized, with all but its first axis flattened."""

    def vector(self, name: str, *shape: int) -> Vector:
        """With all its axes flattened."""

    def has(self, name: str) -> bool:
        """Whether this tensor is known to be there."""

    def unstack(self, name: str, count: int, module: str) -> bool:
        """Whether `name` holds the weights of `count` modules. If so, they can be asked for as `module.format(n)`."""

    def dismiss(self, prefix: str) -> None:
        """Accept that the tensors under `prefix`, if there are any, go unused."""


class StoredWeights:
    is_stored = True

    def __init__(self, store: TensorStore, quantization: Format | None) -> None:
        self._store, self._format = store, quantization
        self.float_types: set[str] = set()

    def linear(self, module: str, outputs: int, inputs: int) -> Matrix:
        quantized = self._format.matrix(self._store, module, outputs, inputs) if self._format else None
        return quantized or self.table(f"{module}.weight", outputs, inputs)

    def table(self, name: str, *shape: int) -> Matrix:
        tensor = self._store.take(name, FLOATS, shape)
        self.float_types.add(tensor.dtype)
        return Matrix(shape[0], math.prod(shape[1:]), lambda: Codes(tensor.read().reshape(shape[0], -1)))

    def vector(self, name: str, *shape: int) -> Vector:
        tensor = self._store.take(name, FLOATS, shape)
        return Vector(math.prod(shape), lambda: tensor.read().astype(np.float32).ravel())

    def has(self, name: str) -> bool:
        return self._store.peek(name) is not None

    def unstack(self, name: str, count: int, module: str) -> bool:
        for suffix, own in STACKED.items():
            self._store.unstack(name + suffix, count, f"{module}.{own}")
        return self.has(name)

    def dismiss(self, prefix: str) -> None:
        self._store.dismiss(prefix)


def _absent() -> NoReturn:
    raise RuntimeError("these weights are known only from config.json")


class DeclaredWeights:
    """The weights that a config.json implies: enough to plan with, though not to load."""

    is_stored = False

    def __init__(self, quantization: Format | None) -> None:
        self._format = quantization

    def linear(self, module: str, outputs: int, inputs: int) -> Matrix:
        if self._format is None or self._format.skips(module):
            return Matrix(outputs, inputs, _absent)
        return Matrix(outputs, inputs, _absent, *self._format.encoding(inputs), self._format.has_zeros)

    def table(self, name: str, *shape: int) -> Matrix:
        return Matrix(shape[0], math.prod(shape[1:]), _absent)

    def vector(self, name: str, *shape: int) -> Vector:
        return Vector(math.prod(shape), _absent)

    def has(self, name: str) -> bool:
        return False

    def unstack(self, name: str, count: int, module: str) -> bool:
        return False

    def dismiss(self, prefix: str) -> None:
        """There are no tensors to account for."""
