"""GPTQ: 4-bit or 8-bit codes, stored transposed, with consecutive inputs in a word."""

import numpy as np

from firstlight.checkpoint.files import Json
from firstlight.checkpoint.formats import integers
from firstlight.checkpoint.formats.base import Format, unsupported
from firstlight.checkpoint.store import FLOATS, TensorStore
from firstlight.ir.weights import Codes, Encoding, Matrix

ZERO_SHORTFALL = {"gptq": 1, "gptq_v2": 0}  # the first layout stores each zero point minus one


class Gptq(Format):
    def __init__(self, settings: Json) -> None:
        super().__init__(settings)
        layout = (
            "marlin"
            if settings.get("is_marlin_format")
            else settings.get("checkpoint_format") or settings.get("format")
        )
        if str(layout or "gptq").lower() not in ZERO_SHORTFALL:
            raise unsupported(f"GPTQ in the {layout} layout")
        if any(not str(pattern).startswith("-:") for pattern in settings.get("dynamic") or ()):
            raise unsupported("GPTQ with settings that differ by layer (dynamic)")
        self._shortfall = ZERO_SHORTFALL[str(layout or "gptq").lower()]
        self.has_zeros = not settings.get("sym")
        self._bits = integers.checked_bits(settings.get("bits"), "GPTQ")
        self._group = integers.checked_group(settings.get("group_size"))

    @property
    def title(self) -> str:
        return f"GPTQ {integers.group_title(self._bits, self._group)}"

    def encoding(self, inputs: int) -> tuple[Encoding, int]:
        return integers.ENCODINGS[self._bits], self._group or inputs

    def matrix(self, store: TensorStore, module: str, outputs: int, inputs: int) -> Matrix | None:
        if store.peek(f"{module}.qweight") is None:
            return None
        bits, groups, has_zeros = self._bits, -(-inputs // (self._group or inputs)), self.has_zeros
        weight = store.take(f"{module}.qweight", integers.WORDS, (-(-inputs * bits // 32), outputs))
        zeros = store.take(f"{module}.qzeros", integers.WORDS, (groups, -(-outputs * bits // 32)))
        scales = store.take(f"{module}.scales", FLOATS, (groups, outputs))
        store.dismiss_if_zero(f"{module}.bias")  # AutoGPTQ gives every layer one

        def read() -> Codes:
            points = integers.centred(integers.unpack(zeros.read(), bits)[:, :outputs], bits).T + self._shortfall
            values = integers.as_values(weight.read().T, bits, inputs)
            return Codes(values, scales.read().astype(np.float32).T, points if has_zeros else None)

        matrix = Matrix(outputs, inputs, read, *self.encoding(inputs), has_zeros)
        return integers.sorted_by_group(matrix, store, f"{module}.g_idx")
