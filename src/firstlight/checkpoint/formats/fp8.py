"""FP8 with one scale a block (Qwen3-FP8), an output (fbgemm_fp8) or a tensor."""

import math

import numpy as np

from firstlight.checkpoint.files import Json
from firstlight.checkpoint.formats.base import Format, absent, unsupported
from firstlight.checkpoint.store import FLOATS, TensorStore
from firstlight.ir.weights import GROUP_UNIT, Codes, Encoding, Matrix

SCALE_TYPES = (*FLOATS, "F8_E8M0")


def checked_block(block: object) -> tuple[int, int] | None:
    match block:
        case None:
            return None
        case [int(rows), int(columns)] if rows > 0 and columns > 0 and columns % GROUP_UNIT == 0:
            return rows, columns
    raise unsupported(f"blocks of {block}")


def fp8_matrix(
    store: TensorStore, module: str, outputs: int, inputs: int, block: tuple[int, int] | None
) -> Matrix | None:
    stored = store.peek(f"{module}.weight")
    if stored is None or stored.dtype in FLOATS:
        return None
    weight = store.take(f"{module}.weight", ("F8_E4M3",), (outputs, inputs))
    # Despite its name, weight_scale_inv is multiplied in too.
    names = [f"{module}.weight_scale_inv", f"{module}.weight_scale"][:: 1 if block else -1]
    name = next((name for name in names if store.peek(name)), names[0])
    if block:
        rows, group = block
        grid = -(-outputs // rows), -(-inputs // group)
        scale = store.take(name, SCALE_TYPES, grid, (grid[0], 1, grid[1], 1))
    else:
        scale = store.take(name, SCALE_TYPES, (outputs, 1), (outputs,), (), (1,), (1, 1))
        grid, group = (math.prod(scale.shape), 1), inputs
        rows = outputs // grid[0]

    def read() -> Codes:
        return Codes(weight.read(), scale.read().astype(np.float32).reshape(grid)[np.arange(outputs) // rows])

    return Matrix(outputs, inputs, read, Encoding.FP8, group)


class Fp8(Format):
    def __init__(self, settings: Json) -> None:
        super().__init__(settings)
        if settings.get("fmt") not in (None, "e4m3"):
            raise unsupported(f"FP8 in the {settings['fmt']} form")
        self._block = checked_block(settings.get("weight_block_size"))

    @property
    def title(self) -> str:
        if self._block:
            return f"FP8 in {self._block[0]}x{self._block[1]} blocks"
        return "FP8 per channel" if self.settings["quant_method"] == "fbgemm_fp8" else "FP8 per tensor"

    def matrix(self, store: TensorStore, module: str, outputs: int, inputs: int) -> Matrix | None:
        return fp8_matrix(store, module, outputs, inputs, self._block)

    def declared(self, module: str, outputs: int, inputs: int) -> Matrix:
        return Matrix(outputs, inputs, absent, Encoding.FP8, self._block[1] if self._block else inputs)
