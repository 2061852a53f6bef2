"""compressed-tensors: FP8, int8, and packed 4-bit or 8-bit integers. Each group of layers has a scheme of its own."""

from dataclasses import dataclass

import numpy as np

from firstlight.checkpoint.config import Config
from firstlight.checkpoint.files import Json
from firstlight.checkpoint.formats import integers
from firstlight.checkpoint.formats.base import Format, module_matcher, unsupported
from firstlight.checkpoint.formats.fp8 import checked_block, fp8_matrix
from firstlight.checkpoint.store import FLOATS, TensorStore
from firstlight.ir.floats import Array
from firstlight.ir.weights import Codes, Encoding, Matrix

LAYOUTS = ("float-quantized", "naive-quantized", "int-quantized", "pack-quantized", "mixed-precision")


@dataclass(frozen=True)
class Scheme:
    targets: list[str]
    is_float: bool
    bits: int
    block: tuple[int, int] | None  # the outputs and inputs that share a scale
    symmetric: bool

    @property
    def group(self) -> int:
        return self.block[1] if self.block else 0


def _scheme(group: Config, usual_layout: str) -> Scheme:
    weights, layout = group.section("weights"), group.get("format", usual_layout)
    kind, bits, strategy = weights.get("type", "int"), weights.get("num_bits", 8), weights.get("strategy", "tensor")
    known = strategy in ("tensor", "channel", "group") or (strategy, kind) == ("block", "float")
    if layout not in LAYOUTS or not known or (kind, bits) not in (("float", 8), ("int", 8), ("int", 4)):
        raise unsupported(f"compressed-tensors' {layout} ({kind}{bits} by {strategy})")
    size = integers.checked_group(weights.values.get("group_size")) if strategy == "group" else 0
    block = checked_block(weights.values.get("block_structure")) if strategy == "block" else (1, size) if size else None
    return Scheme(
        group.optional("targets", list[str]) or [], kind == "float", bits, block, weights.get("symmetric", True)
    )


def _integer_matrix(store: TensorStore, module: str, outputs: int, inputs: int, scheme: Scheme) -> Matrix:
    bits, group, packed = scheme.bits, scheme.group or inputs, store.peek(f"{module}.weight_packed") is not None
    grid = outputs, -(-inputs // group)
    single = [(1,), (), (1, 1)] * (scheme.block is None)
    if packed:
        weight = store.take(f"{module}.weight_packed", integers.WORDS, (outputs, -(-inputs * bits // 32)))
    else:
        weight = store.take(f"{module}.weight", ("I8",), (outputs, inputs))
    scales, zeros = store.take(f"{module}.weight_scale", FLOATS, grid, *single), None
    if not scheme.symmetric:
        shapes = grid, (-(-outputs * bits // 32), grid[1]), *single
        zeros = store.take(f"{module}.weight_zero_point", ("I8", "I32"), *shapes)

    def read() -> Codes:
        points: Array | None = zeros.read() if zeros else None
        if points is not None and points.dtype == np.int32:  # packed along the outputs
            points = integers.centred(integers.unpack(points.T, bits), bits).T[:outputs]
        values = integers.as_values(weight.read(), bits, inputs) if packed else weight.read()
        codes = Codes(values, scales.read(), points)
        return codes.map(lambda same: same, lambda stored: np.broadcast_to(stored.astype(np.float32), grid).copy())

    matrix = Matrix(outputs, inputs, read, integers.ENCODINGS[bits if packed else 8], group, has_zeros=bool(zeros))
    return integers.sorted_by_group(matrix, store, f"{module}.weight_g_idx")


class CompressedTensors(Format):
    def __init__(self, settings: Json) -> None:
        super().__init__(settings)
        config = Config(settings)
        if config.section("sparsity_config").get("format", "dense") != "dense" or settings.get("transform_config"):
            raise unsupported("compressed-tensors with sparse storage or transforms")
        groups, layout = config.section("config_groups"), config.get("format", "naive-quantized")
        sections = [section for name in groups.values if (section := groups.section(name)).values.get("weights")]
        self._schemes = [_scheme(section, layout) for section in sections]
        if not self._schemes:
            raise unsupported("compressed-tensors with no quantized weights")
        self._targets = [module_matcher(scheme.targets) for scheme in self._schemes]
        self.has_zeros = not self._schemes[0].symmetric

    @property
    def title(self) -> str:
        kinds = ("FP8" if item.is_float else integers.group_title(item.bits, item.group) for item in self._schemes)
        return f"compressed-tensors {', '.join(dict.fromkeys(kinds))}"

    def encoding(self, inputs: int) -> tuple[Encoding, int]:
        scheme = self._schemes[0]
        return Encoding.FP8 if scheme.is_float else integers.ENCODINGS[scheme.bits], scheme.group or inputs

    def matrix(self, store: TensorStore, module: str, outputs: int, inputs: int) -> Matrix | None:
        if (stored := store.peek(f"{module}.weight")) and stored.dtype in FLOATS:
            return None
        named = [item for item, targets in zip(self._schemes, self._targets, strict=True) if targets(module)]
        scheme = next(iter(named or [item for item in self._schemes if "Linear" in item.targets]), self._schemes[0])
        if scheme.symmetric:
            store.dismiss(f"{module}.weight_zero_point")
        if scheme.is_float:
            return fp8_matrix(store, module, outputs, inputs, scheme.block)
        return _integer_matrix(store, module, outputs, inputs, scheme)
