"""What is particular to the products that round their inputs to integers."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firstlight.checkpoint.gguf.types import TYPES
from firstlight.ir import ops
from firstlight.ir.blocks import dense_format, dense_rows
from firstlight.ir.examples import random_matrix
from firstlight.ir.floats import BFLOAT16
from firstlight.ir.weights import Codes, Matrix
from support.kernels import PRODUCTS, example, linear_of, load, tiers
from support.strategies import encodings, seeds

pytestmark = pytest.mark.parametrize("kernel", tiers(PRODUCTS[:-1]))


def product(matrix, x, kernel, **settings):
    case = linear_of(matrix, len(x))
    case.batches[0].inputs["x"] = np.float32(x)
    return load(case, kernel, **settings).run(case.batches[0]).outputs["out"]


def floats(weights):
    return Matrix(*weights.shape, lambda: Codes(weights.astype(BFLOAT16)))


@settings(max_examples=40)
@given(random=seeds, encoding=encodings, inputs=st.sampled_from([40, 256, 700]), int8=st.booleans())
def test_a_row_has_the_same_bits_alone_and_in_any_tile(kernel, random, encoding, inputs, int8):
    case = example(ops.Linear, [37, 1, 2, 5, 17], random, inputs=inputs, outputs=[100], encoding=encoding, group=32)
    x, results = case.batches[0].inputs["x"], []
    tapes = [load(case, kernel, threads, int8_inputs=int8) for threads in (1, 7)]
    for turn, batch in enumerate(case.batches):
        batch.inputs["x"] = x[-len(batch.tokens) :]
        results.append(tapes[turn % 2].run(batch).outputs["out"])
    for result in results[1:]:
        np.testing.assert_array_equal(result, results[0][-len(result) :])


@pytest.mark.parametrize("rows", [1, 20])
def test_int8_inputs_are_rounded_in_runs_of_32(kernel, rows):
    random = np.random.default_rng(0)
    matrix, x = (
        random_matrix(random, 48, 320, "int8"),
        random.normal(size=(rows, 10, 32)).astype(BFLOAT16).astype(float),
    )
    x[:, 3] *= 64  # which must cost the other runs nothing
    sums = x[..., ::2] + x[..., 1::2] if kernel in ("cpu.avx2", "cpu.avx512") else x  # without VNNI, pairs must fit too
    steps, weights = np.abs(np.dstack([x, sums])).max(-1, keepdims=True) / 127, matrix.dequantize().T
    x = np.where(np.abs(np.abs(x / steps) % 1 - 0.5) < 1e-3, 0, x)  # a tie may go either way
    exact, rounded = (item.reshape(rows, -1) @ weights for item in (x, np.round(x / steps) * steps))
    found, gap = product(matrix, x.reshape(rows, -1), kernel, int8_inputs=True), np.abs(exact - rounded).mean()
    assert np.abs(found - rounded).max() < gap / 100
    assert np.abs(product(matrix, x.reshape(rows, -1), kernel) - exact).mean() < gap / 20


@pytest.mark.parametrize("size", [2.0**-50, 1.0, 2.0**50])
@pytest.mark.parametrize("count", [1, 2, 3, 256, 600])
def test_equal_values_do_not_overflow_a_sum(kernel, size, count):
    x = np.zeros((7, 600))
    x[:, :count] = size
    found = product(floats(np.stack([x[0], -x[0], 0 * x[0]])), x, kernel)
    np.testing.assert_allclose(found, [np.array([1, -1, 0]) * count * size**2] * 7, rtol=1e-3)


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("name", ["Q8_0", "Q4_0", "Q6_K", "IQ4_NL", "MXFP4"])
def test_the_largest_codes_times_the_largest_inputs_do_not_saturate(kernel, name, rows, int8):
    kind = next(item for item in TYPES.values() if item.name == name)
    scheme = kind.blocks.scheme
    top = np.full((16, 32 * scheme.bits), 0x77 if name == "MXFP4" else 0xFF, np.uint8)
    ones = {1: np.uint8(127), 2: np.float16(1)}
    stored = dense_rows(scheme, top, [np.full((16, 256 // group), ones[number.size]) for number, group in scheme.grids])
    matrix = Matrix.of_blocks(16, 256, dense_format(scheme, 256), lambda: stored)
    for value in (255 / 128, -255 / 128):
        x = np.full((rows, 256), value)
        np.testing.assert_allclose(product(matrix, x, kernel, int8_inputs=int8), x @ matrix.dequantize().T, rtol=0.01)


def test_float_weights_lose_far_less_than_bf16s_own_rounding(kernel):
    random = np.random.default_rng(0)
    weights, x = (random.standard_t(3, (rows, 1000)).astype(BFLOAT16).astype(float) for rows in (64, 9))
    exact = x @ weights.T
    assert (
        np.abs(product(floats(weights), x, kernel) - exact).mean() < np.abs(exact.astype(BFLOAT16) - exact).mean() / 3
    )


@pytest.mark.parametrize("encoding", ["float", "int4"])
@pytest.mark.parametrize("int8", [False, True])
def test_a_value_that_is_not_finite_spoils_its_own_row_and_no_other(kernel, encoding, int8):
    x = np.ones((4, 300))
    x[0, 7], x[2, 290], x[3] = np.nan, np.inf, 0
    found = product(random_matrix(np.random.default_rng(0), 20, 300, encoding), x, kernel, int8_inputs=int8)
    assert np.isfinite(found).sum(1).tolist() == [0, 20, 0, 20]
    assert not found[3].any()
