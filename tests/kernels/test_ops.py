"""Every kernel against the NumPy reference, on ragged shapes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firstlight.backends.backend import Target
from firstlight.ir.floats import FLOAT8
from firstlight.ir.ops import Activation, Heads
from firstlight.ir.weights import Codes, Encoding, Matrix
from firstlight.probing import cases
from firstlight.probing.compare import WrongResultError, check
from support.kernels import ALL, NATIVE, agree, load

seeds = st.integers(0, 2**32).map(np.random.default_rng)
threads = st.sampled_from([1, 2, 5])


@pytest.mark.parametrize("kernel", ALL)
@settings(max_examples=120)
@given(
    random=seeds,
    threads=threads,
    outputs=st.lists(st.integers(1, 150), min_size=1, max_size=3),
    inputs=st.integers(1, 300) | st.sampled_from([1030, 2200]),
    encoding=st.sampled_from(Encoding),
    group=st.sampled_from([0, 8, 24, 128, 2048]),
    rows=st.lists(st.integers(1, 20) | st.sampled_from([49, 400]), min_size=1, max_size=3),
    bias=st.booleans(),
    zeros=st.booleans(),
    ending=st.sampled_from([*Activation, "accumulate"]),
)
def test_linear(kernel, random, threads, outputs, inputs, encoding, group, rows, bias, zeros, ending):
    outputs = outputs[:1] * 2 if ending is Activation.GATE else outputs
    matrices = [cases.random_matrix(random, count, inputs, encoding, group, zeros) for count in outputs]
    flags = {"bias": bias} | ({"accumulate": True} if ending == "accumulate" else {"activation": ending})
    if kernel in NATIVE or outputs[0] > 8:  # PyTorch's extra rounding needs a few outputs to set the scale
        agree(cases.linear_case(random, matrices, rows, **flags), kernel, threads)


@pytest.mark.parametrize("kernel", ALL)
@pytest.mark.parametrize("rows", [1, 9])  # decoded inside the tile, and widened first
def test_all_256_fp8_codes_are_exact(kernel, rows):
    codes = np.zeros((256, 8), np.uint8)
    codes[np.arange(256), np.arange(256) % 8] = np.arange(256)
    stored = Codes(codes.view(FLOAT8), np.ones((256, 1), np.float32))
    case = cases.linear_case(np.random.default_rng(0), [Matrix(256, 8, lambda: stored, Encoding.FP8, 8)], [rows])
    case.batches[0].inputs["x"][:] = 1
    sign, exponent, mantissa = 1 - 2 * (np.arange(256) >> 7), np.arange(256) >> 3 & 15, np.arange(256) & 7
    expected = sign * np.where(exponent, (8 + mantissa) * 2.0 ** (exponent - 10), mantissa * 2.0**-9)
    expected[[127, 255]] = np.nan
    np.testing.assert_array_equal(load(case, kernel).run(case.batches[0]).outputs["out"], [expected] * rows)


@pytest.mark.parametrize("kernel", ALL)
@settings(max_examples=25)
@given(
    random=seeds,
    threads=threads,
    keys=st.integers(1, 3),
    group=st.sampled_from([1, 2, 3, 7]),
    dim=st.sampled_from([8, 24, 64, 72, 128]),
    steps=st.lists(st.tuples(st.integers(1, 20), st.sampled_from([0, 1, 2, 33, 150])), min_size=1, max_size=4),
    window=st.sampled_from([0, 0, 1, 21, 270]),
    norms=st.booleans(),
)
def test_rope_and_attention(kernel, random, threads, keys, group, dim, steps, window, norms):
    case = cases.attention_case(random, Heads(keys * group, keys, dim), steps, window=window, norms=norms)
    agree(case, kernel, threads)


@pytest.mark.parametrize("kernel", ALL)
@pytest.mark.parametrize("window", [0, 300])
def test_attention_over_several_spans(kernel, window):
    agree(
        cases.attention_case(np.random.default_rng(0), Heads(2, 1, 32), [[1023], [1], [1], [5]], window=window), kernel
    )


@pytest.mark.parametrize("kernel", ALL)
def test_a_nan_left_in_a_block_does_not_reach_its_next_owner(kernel):
    case = cases.attention_case(np.random.default_rng(0), Heads(2, 1, 32), [[16]])
    short = cases.attention_case(np.random.default_rng(0), Heads(2, 1, 32), [[3]]).batches[0]
    case.batches[0].inputs["qkv"][:] = np.nan
    executable = load(case, kernel)
    executable.run(case.batches[0])
    assert np.isfinite(executable.run(short).outputs["out"]).all()


@pytest.mark.parametrize("kernel", ALL)
@settings(max_examples=15)
@given(
    random=seeds, threads=threads, width=st.integers(1, 200), rows=st.lists(st.integers(1, 30), min_size=1, max_size=2)
)
def test_row_ops(kernel, random, threads, width, rows):
    agree(cases.embed_case(random, 77, width, rows), kernel, threads)
    agree(cases.norm_case(random, width, rows, bias=width % 3 == 0), kernel, threads)
    agree(cases.select_case(random, width, rows, wide=width % 2 == 0, span=1 + width % 5), kernel, threads)
    agree(cases.reorder_case(random, width, rows), kernel, threads)


def test_the_comparison_can_fail():
    random = np.random.default_rng(0)
    reads = iter([cases.random_matrix(random, 20, 16, Encoding.FLOAT).read() for _ in range(2)])
    case = cases.linear_case(random, [Matrix(20, 16, lambda: next(reads))], [2])
    with pytest.raises(WrongResultError, match="where the reference has"):
        check(case, Target(), {"linear": "cpu.plain"})


@pytest.mark.parametrize("kernel", ALL)
@settings(max_examples=25)
@given(
    random=seeds,
    threads=threads,
    encoding=st.sampled_from(Encoding),
    sizes=st.tuples(st.integers(30, 150), st.integers(30, 100), st.sampled_from([3, 7]), st.integers(1, 3)),
    rows=st.sampled_from([1, 5, 70]),
    normalize=st.booleans(),
)
def test_experts(kernel, random, threads, encoding, sizes, rows, normalize):
    def matrix(outputs, inputs):
        return cases.random_matrix(random, outputs, inputs, encoding, 32, zeros=True)

    case = cases.experts_case(random, matrix, sizes, [rows], normalize)
    agree(case, kernel, threads)


@pytest.mark.parametrize("kernel", ALL)
@pytest.mark.parametrize("count", [1, 37, 600])
def test_attention_in_both_directions(kernel, count):
    agree(cases.attention_case(np.random.default_rng(0), Heads(2, 2, 36), [[count, 5]], causal=False), kernel)


@pytest.mark.parametrize("kernel", NATIVE)
def test_an_expert_that_no_row_chose_is_never_read(kernel):
    random, broken = np.random.default_rng(0), Matrix(32, 32, lambda: Codes(np.full((32, 32), np.nan, np.float32)))
    matrices = iter([item for _ in range(3) for item in (cases.random_matrix(random, 32, 32, Encoding.FLOAT), broken)])
    case = cases.experts_case(random, lambda *_: next(matrices), (32, 32, 2, 1), [4])
    case.batches[0].inputs["logits"][:] = [[1, 0], [1, 0], [np.nan, np.nan], [0, 1]]
    finite = np.isfinite(load(case, kernel).run(case.batches[0]).outputs["out"]).all(1)
    assert finite.tolist() == [True, True, False, False]
