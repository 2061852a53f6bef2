"""Collects a model's ops, and looks up their weights by module name."""

from firstlight.checkpoint.weights import Weights
from firstlight.kernels import ops
from firstlight.kernels.ops import Buffer


class Builder:
    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.program = ops.Program()
        self.widened: list[str] = []  # quantized modules that had to become floats
        self._buffers: dict[tuple[str, int, bool, bool], Buffer] = {}

    def emit(self, op: ops.Op) -> None:
        self.program.ops.append(op)

    def buffer(self, name: str, width: int, wide: bool = False, selected: bool = False) -> Buffer:
        """Buffers of one name and shape are one piece of memory, so each layer reuses the last one's."""
        return self._buffers.setdefault((name, width, wide, selected), Buffer(width, wide, selected))

    def input(self, name: str, width: int, wide: bool = True) -> Buffer:
        return self.program.inputs.setdefault(name, Buffer(width, wide))

    def select(self, x: Buffer) -> Buffer:
        out = Buffer(x.width, x.wide, selected=True)
        self.emit(ops.Select(x, out))
        return out

    def norm(self, x: Buffer, module: str, eps: float) -> Buffer:
        out = self.buffer("normed", x.width, selected=x.selected)
        self.emit(ops.Norm(x, self.weights.vector(f"{module}.weight", x.width), eps, out))
        return out

    def project(self, x: Buffer, modules: dict[str, int], bias: bool = False) -> Buffer:
        """The modules' outputs side by side. `modules` gives each one's width."""
        out = self.buffer("projected", sum(modules.values()), wide=True, selected=x.selected)
        self._linear(x, modules, out, bias)
        return out

    def gate(self, x: Buffer, gate: str, up: str, width: int, bias: bool = False) -> Buffer:
        out = self.buffer("gated", width, selected=x.selected)
        self._linear(x, {gate: width, up: width}, out, bias, gated=True)
        return out

    def add_projection(self, x: Buffer, module: str, residual: Buffer, bias: bool = False) -> None:
        self._linear(x, {module: residual.width}, residual, bias, accumulate=True)

    def _linear(
        self, x: Buffer, modules: dict[str, int], out: Buffer, bias: bool, gated: bool = False, accumulate: bool = False
    ) -> None:
        matrices = tuple(self.weights.linear(module, width, x.width) for module, width in modules.items())
        if len({(matrix.encoding, matrix.group) for matrix in matrices}) > 1:
            self.widened += [module for module, matrix in zip(modules, matrices, strict=True) if matrix.group]
            matrices = tuple(matrix.as_float() for matrix in matrices)
        biases = tuple(self.weights.vector(f"{module}.bias", width) for module, width in modules.items() if bias)
        self.emit(ops.Linear(x, matrices, out, biases, gated, accumulate))
