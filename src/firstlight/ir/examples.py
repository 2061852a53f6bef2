"""Random weights and inputs, from which ops make the examples that their kernels are probed on."""

from typing import Any

import numpy as np
from numpy.random import Generator

from firstlight.ir.blocks import Number, Scheme, dense_format, dense_rows
from firstlight.ir.floats import BFLOAT16, FLOAT8, Array
from firstlight.ir.weights import Codes, Encoding, Matrix, Vector


def numbers(random: Generator, *shape: int) -> Array:
    """Values that every compute type holds exactly, so that only a kernel's own rounding shows."""
    values: Array = random.integers(-96, 97, shape, np.int8) / np.float32(64)
    return values


def random_vector(random: Generator, length: int) -> Vector:
    values = numbers(random, length)
    return Vector(length, lambda: values)


def _random_grid(random: Generator, number: Number, shape: tuple[int, int]) -> Array:
    if number.size > 1:
        return random.uniform(0.5, 2, shape).astype(f"<f{number.size}")
    least, most = {Number.HALF_E8M0: (126, 131), Number.HALF_E4M3: (0, 127)}.get(number, (0, 256))
    return random.integers(least, most, shape, np.uint8)


def random_blocks(random: Generator, outputs: int, inputs: int, scheme: Scheme) -> Matrix:
    """With weights of about the size that `random_matrix` gives the other encodings."""
    codes = random.integers(0, 256, (outputs, -(-inputs // 32) * 4 * scheme.bits), np.uint8)
    grids = [_random_grid(random, number, (outputs, -(-inputs // group))) for number, group in scheme.grids]
    blocks = dense_format(scheme, inputs)
    excess = max(1, 4 * float(np.abs(blocks.decode(dense_rows(scheme, codes, grids)[:8], inputs)).max()))
    for stored, (number, _) in zip(grids, scheme.grids, strict=True):
        if number.size > 1:
            stored /= np.float32(excess)
        elif number is Number.HALF_E8M0:
            stored -= int(np.log2(excess))
    rows = dense_rows(scheme, codes, grids)
    return Matrix.of_blocks(outputs, inputs, blocks, lambda: rows)


def random_matrix(
    random: Generator,
    outputs: int,
    inputs: int,
    encoding: str | dict[str, Any] = "float",
    group: int = 0,
    zeros: bool = False,
) -> Matrix:
    """A group of 0 gives quantized weights one scale an output. For blocks, `encoding` is their scheme."""
    if isinstance(encoding, dict):
        return random_blocks(random, outputs, inputs, Scheme.from_json(encoding))
    kind = Encoding(encoding)
    if kind is Encoding.FLOAT:
        codes = Codes((numbers(random, outputs, inputs) / 16).astype(BFLOAT16))
        return Matrix(outputs, inputs, lambda: codes)
    matrix = Matrix(outputs, inputs, lambda: codes, kind, group or inputs, zeros and kind is not Encoding.FP8)
    values: Array = random.integers(0, 256, (outputs, matrix.stored_columns(inputs)), np.uint8)
    largest, grid = {Encoding.FP8: 512, Encoding.INT8: 128, Encoding.INT4: 8}[kind], (outputs, matrix.groups)
    if kind is not Encoding.INT4:
        values = (values - (values & 127 == 127)).view(FLOAT8) if kind is Encoding.FP8 else values.view(np.int8)
    points = random.integers(-largest, largest, grid).astype(np.float32) if matrix.has_zeros else None
    codes = Codes(values, random.uniform(0.5, 2, grid).astype(np.float32) / (4 * largest), points)
    return matrix
