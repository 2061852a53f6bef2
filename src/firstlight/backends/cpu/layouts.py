"""The structures that Python and the native library share. csrc/layouts.h is generated from this file.

An op's structure follows from its fields, and the interface's version from all of them, so neither can go stale.
"""

import ctypes
import dataclasses
import zlib
from collections.abc import Iterable
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from firstlight.config.lora import MAX_RANK
from firstlight.ir.activations import Activation, Function
from firstlight.ir.adapters import Adapters
from firstlight.ir.batch import LOGIT_EDIT, SAMPLE_ROW
from firstlight.ir.blocks import Number
from firstlight.ir.ops import KERNEL_OPS, Op
from firstlight.ir.ops.attention import SPLIT_BYTES_PER_THREAD
from firstlight.ir.state import MAX_HEAD_DIM, MAX_LATENT_DIM, KvCache, LatentCache, RecurrentState
from firstlight.ir.values import Value
from firstlight.ir.weights import Encoding, Matrix, Projection, Projections, Vector

REVISION = 4  # raise it when a function or a meaning changes and no layout does, such as the order of packed weights
STRIP, PANEL = 16, 64
SCREENED_ROWS, RANK_UNIT = 4, 8
CONSTANTS = {"STRIP": STRIP, "PANEL_STRIPS": PANEL // STRIP, "SCREENED_ROWS": SCREENED_ROWS}
CONSTANTS |= {"MAX_HEAD_DIM": MAX_HEAD_DIM, "MAX_LATENT_DIM": MAX_LATENT_DIM}
CONSTANTS |= {"SPLIT_BYTES_PER_THREAD": SPLIT_BYTES_PER_THREAD, "MAX_RANK": MAX_RANK, "RANK_UNIT": RANK_UNIT}
NUMBERS: dict[str, Any] = {"int64_t": ctypes.c_int64, "double": ctypes.c_double, "float": ctypes.c_float}
NUMBERS |= {"int32_t": ctypes.c_int32, "uint64_t": ctypes.c_uint64}


class Layout(NamedTuple):
    about: str
    fields: list[tuple[str, str]]  # a name and a C type
    structure: Any


LAYOUTS: dict[str, Layout] = {}


def _structure(name: str, about: str, fields: Iterable[tuple[str, str]]) -> Any:
    own = list(fields)
    members = [
        (field, ctypes.c_void_p if kind.endswith("*") else NUMBERS.get(kind) or LAYOUTS[kind].structure)
        for field, kind in own
    ]
    LAYOUTS[name] = Layout(about, own, type(name, (ctypes.Structure,), {"_fields_": members}))
    return LAYOUTS[name].structure


def _declare(name: str, about: str, *groups: str) -> Any:
    """Each group is a C type, a colon, and the fields that have it."""
    pairs = (group.split(": ") for group in groups)
    return _structure(name, about, ((field, kind) for kind, fields in pairs for field in fields.split()))


def _from_dtype(name: str, dtype: np.dtype[Any]) -> None:
    kinds = {field: dtype[field].name for field in dtype.names or ()}
    fields = ((field, "float" if kind == "float32" else f"{kind}_t") for field, kind in kinds.items())
    _structure(name, "See ir/batch.py.", fields)


FlBuffer = _declare(
    "FlBuffer",
    "Rows of float32 or bfloat16, `stride` bytes apart; null data for an absent value. A strip may be read past any\n"
    "row's end. Bfloat16 rows end in zeros up to a multiple of 8, and what follows a float32 row means nothing.",
    "uint8_t*: data",
    "int64_t: stride width is_float is_selected",
)
FlField = _declare(
    "FlField", "See ir/blocks.py. Absent if it has no bits.", "const int32_t*: starts", "int64_t: bits step"
)
FlPart = _declare(
    "FlPart",
    "See ir/blocks.py. A block has `count` starts.",
    "FlField: low high",
    "int64_t: size count add start",
)
FlGrid = _declare(
    "FlGrid",
    "[panels][count][64] numbers, or null. `source` is only for packing.",
    "uint8_t*: data",
    "int64_t: number size group count",
    "FlPart: source",
)
FlFactor = _declare("FlFactor", "The product of its grids.", "FlGrid: inner outer")
FlBlocks = _declare(
    "FlBlocks",
    "weight = scale * (code - bias) - min, where a code may pass through a table of unsigned bytes first.\n"
    "`run` inputs always share their scale and min. `source` is only for packing.",
    "int64_t: bits bias run adds_mins",
    "const uint8_t*: table",
    "FlFactor: scales mins",
    "FlPart: source",
)
FlMatrix = _declare(
    "FlMatrix",
    "Whole panels of codes. `depth` is the inputs rounded up to 8, or for blocks to 32. All integers come as blocks.\n"
    "FP8 has scales, [panels][groups][64], and `group` inputs share one. So do floats after fl_shorten.",
    "uint8_t*: codes",
    "float*: scales",
    "const FlBlocks*: blocks",
    "int64_t: encoding strips depth group",
)
FlScreen = _declare(
    "FlScreen",
    "Room for the int8 copy of an output layer, which the kernels fill: [panels][depth / 2][64][2], [panels][3][64].",
    "int8_t*: codes",
    "float*: facts",
    "int64_t*: built_panels",
)
FlProjection = _declare(
    "FlProjection",
    "If gated, its strips alternate between gate and up. The screen is all null unless it is screened.\n"
    "`planes` is how many bytes an input takes: 2, or for blocks perhaps 1.",
    "FlMatrix: matrix",
    "const float*: bias",
    "int64_t: gated planes",
    "FlScreen: screen",
)
FlProjections = _declare(
    "FlProjections",
    "One an expert. Where gate and up are stored differently, `each` has the gates and `ups` is not null.",
    "const FlProjection*: each ups",
    "int64_t: count",
)
FlStretch = _declare(
    "FlStretch",
    "Panels of an adapter's second factor, [panels][ranks / 2][64][2], that read the same ranks of a shrunk row.\n"
    "Those start at a unit, which in a gated product is another for odd strips.",
    "const uint8_t*: up",
    "int64_t: first_panel end_panel ranks even_unit odd_unit",
)
FlFactors = _declare(
    "FlFactors",
    "One adapter's part in one op, or all null. `down` is [strips][inputs / 4][16][4], and each rank has a scale.",
    "const uint8_t*: down",
    "const float*: scales",
    "const FlStretch*: stretches",
    "int64_t: strips",
)
FlAdapters = _declare(
    "FlAdapters",
    "`each` is by slot, or null. The rest is zero: a kernel notes there, on its own copy, where it shrinks the rows.",
    "const FlFactors*: each",
    "uint8_t*: shrunk",
    "const void*: runs",
    "int64_t: stride",
)
FlActivation = _declare("FlActivation", "See ir/activations.py.", "int64_t: function", "float: limit alpha")
FlCache = _declare(
    "FlCache",
    "One layer's part of a pool of blocks, which the batch's table number `table` indexes. A window of 0 is none.",
    "uint8_t*: data",
    "int64_t: block_stride heads dim window table is_fp8",
)
FlLatents = _declare(
    "FlLatents",
    "The same for a latent cache, with an entry for every `span` tokens. Null data for an absent one.",
    "uint8_t*: data",
    "int64_t: block_stride dim window table is_fp8 span entry_bytes",
)
FlState = _declare(
    "FlState", "One layer's part of each slot, with its last axis padded to a strip.", "float*: data", "int64_t: stride"
)
_from_dtype("FlSampleRow", SAMPLE_ROW)
_from_dtype("FlLogitEdit", LOGIT_EDIT)
FlBatch = _declare(
    "FlBatch",
    "Batch and Samples of ir/batch.py. `tables` holds every table, each `table_starts[sequence_count]` long.",
    "int64_t: token_count selected_count sequence_count top_width",
    "const int32_t*: tokens selected starts computed table_starts tables state_sources state_slots state_saves",
    "const FlSampleRow*: sample_rows",
    "const FlLogitEdit*: edits",
    "const uint32_t*: masks",
    "int32_t*: out_tokens out_ranks out_top_tokens",
    "float*: out_logprobs out_top_logprobs",
)
FlExchange = _declare(
    "FlExchange",
    "A collective among ranks that all map `file` at `memory`: see csrc/exchange.cpp. A stage has `size` ranks.\n"
    "With `widths` it gathers. Otherwise it sends if it has no `out`, receives if it has no `x`, and else sums.",
    "uint8_t*: memory",
    "int64_t: file mailbox_bytes rank size",
    "FlBuffer: x out",
    "const int64_t*: widths",
)
FlOp = _declare("FlOp", "An entry of a tape.", "int64_t: kind", "const void*: kernels arguments")

C_TYPES: dict[Any, str] = {
    Value: "FlBuffer",
    Value | None: "FlBuffer",
    Vector: "const float*",
    Vector | None: "const float*",
    Matrix: "FlMatrix",
    Projection: "FlProjection",
    Projections: "FlProjections",
    Adapters | None: "FlAdapters",
    Activation: "FlActivation",
    KvCache: "FlCache",
    LatentCache: "FlLatents",
    LatentCache | None: "FlLatents",
    RecurrentState: "FlState",
    int: "int64_t",
    bool: "int64_t",
    float: "double",
}


def _arguments_of(kind: type[Op]) -> Any:
    fields = ((field.name, C_TYPES[field.type]) for field in dataclasses.fields(kind))
    return _structure(f"Fl{kind.__name__}", f"See {kind.__module__.removeprefix('firstlight.')}.", fields)


def _numbered(kind: type[Enum]) -> list[str]:
    return [member.name for member in kind]


ARGUMENTS = {name: _arguments_of(kind) for name, kind in KERNEL_OPS.items()}
OP_KINDS = {name: number for number, name in enumerate(KERNEL_OPS)}
ENCODINGS = {encoding: number for number, encoding in enumerate(Encoding)}
GRID_NUMBERS = {kind: number for number, kind in enumerate(Number)}
ENUMS = {
    "FlEncoding": _numbered(Encoding),
    "FlNumber": [f"GRID_{name}" for name in _numbered(Number)],
    "FlFunction": _numbered(Function),
}
VERSION = zlib.crc32(repr([REVISION, CONSTANTS, ENUMS, [(name, own.fields) for name, own in LAYOUTS.items()]]).encode())
