"""GGML's tensor types: where each keeps its bits."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from firstlight.checkpoint.gguf import codebooks
from firstlight.ir.blocks import MXFP4, BlockFormat, Field, Grid, Number, Part, Scheme
from firstlight.ir.floats import Array

NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True)
class TensorType:
    name: str
    length: int  # weights in a block
    size: int  # its bytes
    blocks: BlockFormat | None = None  # None for floats
    widen: Callable[[Array], Array] | None = None  # from stored rows to those that `blocks` describes


def _codes(bits: int, start: int, length: int, side: int) -> Field:
    """Each `side` bytes hold that many codes in their lowest bits, then as many above those, and so on."""
    stretches = (divmod(first, side * 8 // bits) for first in range(0, length, 16))
    starts = (8 * (start + group * side + within % side) + within // side * bits for group, within in stretches)
    return Field(bits, tuple(starts), 8)


def _values(bits: int, starts: Iterable[int]) -> Field:
    return Field(bits, tuple(starts))


def _half(size: int, at: int) -> Part:
    return Part(size, (Field(16, (8 * at,)),))


def _bytes(size: int, at: int) -> Part:
    return Part(size, (_values(8, range(8 * at, 8 * (at + 16), 8)),))


def _type(name: str, length: int, size: int, scheme: Scheme, codes: Iterable[Field], *grids: Part) -> TensorType:
    is_signed = scheme.bits == 8
    return TensorType(name, length, size, BlockFormat(scheme, Part(size, tuple(codes), 128 * is_signed), grids))


def _simple(name: str, bits: int, has_mins: bool = False, table: tuple[int, ...] = ()) -> TensorType:
    """Blocks of 32: a scale, perhaps a min, perhaps the fifth bits, and the codes."""
    grid, first = Grid(Number.FLOAT16, 32), 2 + 2 * has_mins
    size, bias = first + 4 * bits, 0 if has_mins or table else 1 << bits - 1
    fields = [_codes(bits, first, 32, 16)] if bits != 5 else []
    fields = fields or [_codes(4, first + 4, 32, 16), Field(1, (8 * first, 8 * first + 16), 1)]
    scheme = Scheme(bits, (grid,), bias, table, (grid,) * has_mins, adds_mins=has_mins)
    return _type(name, 32, size, scheme, fields, *(_half(size, at) for at in range(0, first, 2)))


def _nested(group: int, number: Number = Number.INT8) -> tuple[Grid, Grid]:
    return Grid(number, group), Grid(Number.FLOAT16, 256)


def _with_six_bit_pairs(name: str, bits: int, *codes: Field) -> TensorType:
    """Four scales and four mins lie whole in eight bytes. The others are split, with their tops above those."""
    size = 16 + 32 * bits

    def six_bits(first: int, nibble: int) -> Part:
        whole = range(8 * first, 8 * (first + 4), 8)
        low = _values(4, [*whole, *range(96 + nibble, 128, 8)])
        return Part(size, (low, _values(2, [at + shift for shift in (4, 6) for at in whole])))

    grids = six_bits(4, 0), _half(size, 0), six_bits(8, 4), _half(size, 2)
    return _type(name, 256, size, Scheme(bits, _nested(32), mins=_nested(32)), codes, *grids)


def _q2_k() -> TensorType:
    scheme = Scheme(2, _nested(16, Number.LOW_NIBBLE), mins=_nested(16, Number.HIGH_NIBBLE))
    grids = _bytes(84, 0), _half(84, 80), _bytes(84, 0), _half(84, 82)
    return _type("Q2_K", 256, 84, scheme, [_codes(2, 16, 256, 32)], *grids)


def _q3_k() -> TensorType:
    low = _values(4, (8 * (96 + at % 8) + at // 8 * 4 for at in range(16)))
    high = _values(2, (8 * (104 + at % 4) + at // 4 * 2 for at in range(16)))
    codes = _codes(2, 32, 256, 32), _codes(1, 0, 256, 32)
    return _type("Q3_K", 256, 110, Scheme(3, _nested(16), 4), codes, Part(110, (low, high), -32), _half(110, 108))


def _q6_k() -> TensorType:
    codes = _codes(4, 0, 256, 64), _codes(2, 128, 256, 32)
    return _type("Q6_K", 256, 210, Scheme(6, _nested(16), 32), codes, _bytes(210, 192), _half(210, 208))


def _iq4_xs() -> TensorType:
    scales = Part(136, (_values(4, range(32, 64, 4)), _values(2, range(16, 32, 2))), -32)
    scheme = Scheme(4, _nested(32), table=NONLINEAR)
    return _type("IQ4_XS", 256, 136, scheme, [_codes(4, 8, 256, 16)], scales, _half(136, 0))


def _widened(name: str) -> TensorType:
    book = codebooks.CODEBOOKS[name]
    return TensorType(name, 256, book.size, book.blocks, partial(codebooks.widen, name))


TYPES: dict[int, TensorType] = {
    0: TensorType("F32", 1, 4),
    1: TensorType("F16", 1, 2),
    30: TensorType("BF16", 1, 2),
    2: _simple("Q4_0", 4),
    3: _simple("Q4_1", 4, has_mins=True),
    6: _simple("Q5_0", 5),
    7: _simple("Q5_1", 5, has_mins=True),
    8: _simple("Q8_0", 8),
    20: _simple("IQ4_NL", 4, table=NONLINEAR),
    10: _q2_k(),
    11: _q3_k(),
    12: _with_six_bit_pairs("Q4_K", 4, _codes(4, 16, 256, 32)),
    13: _with_six_bit_pairs("Q5_K", 5, _codes(4, 48, 256, 32), _codes(1, 16, 256, 32)),
    14: _q6_k(),
    23: _iq4_xs(),
    35: _type("TQ2_0", 256, 66, Scheme(2, (Grid(Number.FLOAT16, 256),), 1), [_codes(2, 0, 256, 32)], _half(66, 64)),
    39: _type("MXFP4", 32, 17, MXFP4, [_codes(4, 1, 32, 16)], Part(17, (Field(8, (0,)),))),
    **{number: _widened(name) for number, name in {16: "IQ2_XXS", 17: "IQ2_XS", 22: "IQ2_S", 18: "IQ3_XXS"}.items()},
    **{number: _widened(name) for number, name in {21: "IQ3_S", 19: "IQ1_S", 29: "IQ1_M"}.items()},
}
OTHER_TYPES = {9: "Q8_1", 15: "Q8_K", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 34: "TQ1_0", 40: "NVFP4"}
OTHER_TYPES |= {41: "Q1_0", 31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8"}
