"""AWQ: 4-bit codes, stored transposed, with eight outputs to a word."""

import dataclasses

import numpy as np

from firstlight.checkpoint.files import Json
from firstlight.checkpoint.formats.base import Format, absent, unsupported
from firstlight.checkpoint.formats.integers import WORDS, centred, checked_group, group_title, unpack
from firstlight.checkpoint.store import FLOATS, TensorStore
from firstlight.ir.floats import Array
from firstlight.ir.weights import Codes, Encoding, Matrix

NIBBLE_OF_OUTPUT = np.array([0, 4, 1, 5, 2, 6, 3, 7])


def _by_output(words: Array) -> Array:
    """From [inputs, outputs / 8] words to [outputs, inputs / 2] bytes."""
    even, odd = words[::2], words[1::2]
    low, high = (even & 0x0F0F0F0F) | (odd & 0x0F0F0F0F) << 4, (even >> 4 & 0x0F0F0F0F) | (odd & 0xF0F0F0F0)
    halves = [np.ascontiguousarray(half.T).view(np.uint8).reshape(words.shape[1], -1, 4) for half in (low, high)]
    return np.stack([halves[nibble % 2][..., nibble // 2] for nibble in NIBBLE_OF_OUTPUT], 1).reshape(-1, len(even))


class Awq(Format):
    def __init__(self, settings: Json) -> None:
        super().__init__(settings)
        bits, version = (
            settings.get("bits", settings.get("w_bit", 4)),
            settings.get("version") or settings.get("format"),
        )
        if bits != 4 or str(version or "gemm").lower() != "gemm":
            raise unsupported(f"{bits}-bit AWQ in the {version or 'gemm'} layout")
        self._group = checked_group(settings.get("group_size", settings.get("q_group_size", 128)))

    @property
    def title(self) -> str:
        return f"AWQ {group_title(4, self._group)}"

    def declared(self, module: str, outputs: int, inputs: int) -> Matrix:
        return Matrix(outputs, inputs, absent, Encoding.INT4, self._group or inputs, has_zeros=True)

    def matrix(self, store: TensorStore, module: str, outputs: int, inputs: int) -> Matrix | None:
        if store.peek(f"{module}.qweight") is None:
            return None
        if outputs % 8 or inputs % 8:
            raise unsupported(f"AWQ on a layer of {outputs} by {inputs}")
        groups = -(-inputs // (self._group or inputs))
        weight = store.take(f"{module}.qweight", WORDS, (inputs, outputs // 8))
        zeros = store.take(f"{module}.qzeros", WORDS, (groups, outputs // 8))
        scales = store.take(f"{module}.scales", FLOATS, (groups, outputs))

        def read() -> Codes:
            points = unpack(zeros.read(), 4).reshape(groups, -1, 8)[..., NIBBLE_OF_OUTPUT].reshape(groups, outputs)
            return Codes(
                _by_output(weight.read().view(np.uint32)), scales.read().astype(np.float32).T, centred(points, 4).T
            )

        return dataclasses.replace(self.declared(module, outputs, inputs), read=read)
