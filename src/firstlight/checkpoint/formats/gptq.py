"""GPTQ: codes of 2 to 8 bits, stored transposed, with consecutive inputs in a word. Each module has its settings."""

import dataclasses
import re
from dataclasses import dataclass

import numpy as np

from firstlight.checkpoint.config import Config
from firstlight.checkpoint.files import Json
from firstlight.checkpoint.formats import integers
from firstlight.checkpoint.formats.base import Format, absent, checked_pattern, unsupported
from firstlight.checkpoint.store import FLOATS, TensorStore
from firstlight.ir.floats import Array
from firstlight.ir.weights import Codes, Encoding, Matrix

ONES = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}  # a word with a 1 in each field
LAST_BORROWING_WRITER = (7, 7, 0)


@dataclass(frozen=True)
class _Scheme:
    bits: int
    group: int
    has_zeros: bool
    is_scattered: bool


def _scheme(settings: Json) -> _Scheme:
    group = integers.checked_group(settings.get("group_size"))
    is_scattered = bool(group and settings.get("desc_act") and not settings.get("static_groups"))
    return _Scheme(integers.checked_bits(settings.get("bits"), "GPTQ"), group, not settings.get("sym"), is_scattered)


def _borrows(settings: Json) -> bool:
    """The first layout stores each zero point minus one.

    GPTQModel's releases subtract from the whole word, so a 0 borrows from its neighbour. Later ones wrap each field.
    """
    found = re.search(r"gptqmodel:(\d{1,9})\.(\d{1,9})\.(\d{1,9})", str(settings.get("meta")))
    return not found or tuple(map(int, found.groups())) <= LAST_BORROWING_WRITER


class Gptq(Format):
    def __init__(self, settings: Json) -> None:
        super().__init__(settings)
        named = settings.get("checkpoint_format") or settings.get("format") or "gptq"
        self._layout = "marlin" if settings.get("is_marlin_format") else str(named).lower()
        if self._layout not in ("gptq", "gptq_v2"):
            raise unsupported(f"GPTQ in the {self._layout} layout")
        self._usual, self._borrows, rules = _scheme(settings), _borrows(settings), Config(settings).section("dynamic")
        self._rules = [  # the first that matches decides, and one with a minus leaves the module in floats
            (
                checked_pattern(re.sub(r"^[+-]:", "", rule)),
                None if rule.startswith("-:") else _scheme(settings | rules.section(rule).values),
            )
            for rule in rules.values
        ]

    @property
    def title(self) -> str:
        schemes = filter(None, [self._usual, *(scheme for _, scheme in self._rules)])
        return f"GPTQ {', '.join(dict.fromkeys(integers.group_title(item.bits, item.group) for item in schemes))}"

    def _scheme_of(self, module: str) -> _Scheme | None:
        return next((scheme for pattern, scheme in self._rules if pattern.match(module)), self._usual)

    def skips(self, module: str) -> bool:
        if module == "lm_head":
            return not self.settings.get("lm_head")
        return super().skips(module) or self._scheme_of(module) is None

    def _shaped(self, scheme: _Scheme, outputs: int, inputs: int) -> Matrix:
        encoding = integers.ENCODINGS.get(scheme.bits, Encoding.INT8)
        return Matrix(outputs, inputs, absent, encoding, scheme.group or inputs, scheme.has_zeros)

    def declared(self, module: str, outputs: int, inputs: int) -> Matrix:
        scheme = self._scheme_of(module) or self._usual
        order = np.arange(inputs, dtype=np.int32)[::-1].tobytes() if scheme.is_scattered else b""  # any will do
        return integers.narrowed(dataclasses.replace(self._shaped(scheme, outputs, inputs), order=order), scheme.bits)

    def _zero_points(self, words: Array, bits: int) -> Array:
        if self._layout == "gptq_v2":
            return integers.unpack(words, bits)
        if self._borrows and bits in ONES:
            return integers.unpack(words.view(np.uint32) + np.uint32(ONES[bits]), bits)
        return integers.unpack(words, bits) + np.uint8(1) & (1 << bits) - 1

    def matrix(self, store: TensorStore, module: str, outputs: int, inputs: int) -> Matrix | None:
        if store.peek(f"{module}.qweight") is None:
            return None
        scheme = self._scheme_of(module) or self._usual
        bits, shaped = scheme.bits, self._shaped(scheme, outputs, inputs)
        if bits == 3 and (inputs % 32 or outputs % 32):
            raise unsupported(f"3-bit GPTQ on a layer of {outputs} by {inputs}")
        weight = store.take(f"{module}.qweight", integers.WORDS, (-(-inputs * bits // 32), outputs))
        zeros = store.take(f"{module}.qzeros", integers.WORDS, (shaped.groups, -(-outputs * bits // 32)))
        scales = store.take(f"{module}.scales", FLOATS, (shaped.groups, outputs))
        store.dismiss_if_zero(f"{module}.bias")  # AutoGPTQ gives every layer one

        def read() -> Codes:
            points = integers.centred(self._zero_points(zeros.read(), bits)[:, :outputs], bits).T
            values = integers.as_values(weight.read().T, bits, inputs)
            return Codes(values, scales.read().astype(np.float32).T, points if scheme.has_zeros else None)

        matrix = integers.sorted_by_group(dataclasses.replace(shaped, read=read), store, f"{module}.g_idx")
        return integers.narrowed(matrix, bits)
