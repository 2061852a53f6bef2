"""compressed-tensors: FP8, FP4, int8 and packed integers. Each group of layers has a scheme of its own."""

from dataclasses import dataclass

import numpy as np

from firstlight.checkpoint.config import Config
from firstlight.checkpoint.files import Json
from firstlight.checkpoint.formats import fp4, integers
from firstlight.checkpoint.formats.base import Format, absent, module_matcher, unsupported
from firstlight.checkpoint.formats.fp8 import checked_block, fp8_matrix
from firstlight.checkpoint.store import FLOATS, TensorStore
from firstlight.ir.blocks import MXFP4, nvfp4
from firstlight.ir.floats import Array
from firstlight.ir.weights import Codes, Encoding, Matrix

LAYOUTS = ("float-quantized", "naive-quantized", "int-quantized", "pack-quantized", "mixed-precision")
FP4_LAYOUTS = ("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision")
FP4_BY_GROUP = {16: "NVFP4", 32: "MXFP4"}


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

    @property
    def title(self) -> str:
        if not self.is_float:
            return integers.group_title(self.bits, self.group)
        return FP4_BY_GROUP[self.group] if self.bits == 4 else "FP8"


def _scheme(group: Config, usual_layout: str) -> Scheme:
    weights, layout = group.section("weights"), group.get("format", usual_layout)
    kind, bits, strategy = weights.get("type", "int"), weights.get("num_bits", 8), weights.get("strategy", "tensor")
    targets, size = group.optional("targets", list[str]) or [], weights.get("group_size", 0)
    if (kind, bits) == ("float", 4) and layout in FP4_LAYOUTS and size in FP4_BY_GROUP:
        return Scheme(targets, True, 4, (1, size), True)
    known = strategy in ("tensor", "channel", "group") or (strategy, kind) == ("block", "float")
    if layout not in LAYOUTS or not known or (kind, bits) not in (("float", 8), ("int", 8), ("int", 4)):
        raise unsupported(f"compressed-tensors' {layout} ({kind}{bits} by {strategy})")
    size = integers.checked_group(weights.values.get("group_size")) if strategy == "group" else 0
    block = checked_block(weights.values.get("block_structure")) if strategy == "block" else (1, size) if size else None
    return Scheme(targets, kind == "float", bits, block, weights.get("symmetric", True))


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
        inputs = [section.section("input_activations") for section in sections]
        self.int8_inputs = any((own.get("type", "int"), own.get("num_bits", 0)) == ("int", 8) for own in inputs)
        self._targets = [module_matcher(scheme.targets) for scheme in self._schemes]

    @property
    def title(self) -> str:
        return f"compressed-tensors {', '.join(dict.fromkeys(scheme.title for scheme in self._schemes))}"

    def _scheme_of(self, module: str) -> Scheme | None:
        named = [item for item, targets in zip(self._schemes, self._targets, strict=True) if targets(module)]
        return next(iter(named or [item for item in self._schemes if "Linear" in item.targets]), None)

    def skips(self, module: str) -> bool:
        return super().skips(module) or self._scheme_of(module) is None

    def declared(self, module: str, outputs: int, inputs: int) -> Matrix:
        scheme = self._scheme_of(module) or self._schemes[0]
        if scheme.is_float and scheme.bits == 4:
            return fp4.declared_blocks(nvfp4(inputs) if scheme.group == 16 else MXFP4, outputs, inputs)
        encoding = Encoding.FP8 if scheme.is_float else integers.ENCODINGS[scheme.bits]
        return Matrix(outputs, inputs, absent, encoding, scheme.group or inputs, not scheme.symmetric)

    def matrix(self, store: TensorStore, module: str, outputs: int, inputs: int) -> Matrix | None:
        if (stored := store.peek(f"{module}.weight")) and stored.dtype in FLOATS:
            return None
        scheme = self._scheme_of(module) or self._schemes[0]
        if scheme.symmetric:
            store.dismiss(f"{module}.weight_zero_point")
        if not scheme.is_float:
            return _integer_matrix(store, module, outputs, inputs, scheme)
        if scheme.bits == 8:
            return fp8_matrix(store, module, outputs, inputs, scheme.block)
        names = f"{module}.weight_packed", f"{module}.weight_scale"
        if scheme.group == 32:
            return fp4.mxfp4_matrix(store, names, outputs, inputs)
        return fp4.nvfp4_matrix(store, (*names, f"{module}.weight_global_scale"), outputs, inputs, divides=True)
