"""Each GGML type against the `gguf` package: in NumPy, in PyTorch, and after the native repacking."""

import gguf
import numpy as np
import pytest

from firstlight.backends.cpu.memory import Arena
from firstlight.checkpoint.gguf.types import TYPES
from firstlight.ir import ops
from firstlight.ir.values import Value
from firstlight.ir.weights import Matrix
from firstlight.probing.cases import case_of
from support.gguf_files import random_rows
from support.kernels import ALL, load

QUANTIZED = pytest.mark.parametrize(
    "number", [pytest.param(number, id=kind.name) for number, kind in TYPES.items() if kind.blocks]
)
ROWS, INPUTS = 128, 768


def matrix_and_values(number):
    kind, rows = TYPES[number], random_rows(np.random.default_rng(number), number, ROWS, INPUTS)
    matrix = Matrix.of_blocks(ROWS, INPUTS, kind.blocks, lambda: kind.widen(rows) if kind.widen else rows)
    return matrix, gguf.dequantize(rows, gguf.GGMLQuantizationType(number))


def rows_through(kernel, matrix):
    case = case_of([ops.Embed(matrix, 0, ROWS, Value(matrix.inputs))], [[ROWS]], np.random.default_rng(0))
    case.batches[0].tokens[:] = np.arange(ROWS)
    return load(case, kernel).run(case.batches[0]).outputs["out"]


def test_names_and_sizes_are_ggmls():
    for number, kind in TYPES.items():
        theirs = gguf.GGMLQuantizationType(number)
        assert (kind.name, kind.length, kind.size) == (theirs.name, *gguf.GGML_QUANT_SIZES[theirs])


@QUANTIZED
def test_decoded_weights_are_exact(number):
    matrix, expected = matrix_and_values(number)
    np.testing.assert_array_equal(matrix.dequantize(), expected)
    for kernel in ALL:
        np.testing.assert_array_equal(rows_through(kernel, matrix), expected)


@QUANTIZED
@pytest.mark.parametrize("own", [range(256, 768), range(96, 384), range(8, 51)])
def test_a_shard_keeps_its_weights(number, own):
    matrix, expected = matrix_and_values(number)
    for kernel in (ALL[0], "torch.plain"):
        np.testing.assert_array_equal(rows_through(kernel, matrix.columns(own)), expected[:, own])


@QUANTIZED
def test_repacking_costs_little_memory(number, monkeypatch):
    kind, (matrix, _), shapes, zeros = TYPES[number], matrix_and_values(number), [], Arena.zeros
    monkeypatch.setattr(Arena, "zeros", lambda *given: shapes.append(given[1]) or zeros(*given))
    rows_through(ALL[0], matrix)
    assert sum(np.prod(shape) for shape in shapes if len(shape) == 3) == matrix.size(2)
    assert kind.widen or matrix.size(2) <= 1.15 * ROWS * INPUTS // kind.length * kind.size
