"""Products and embeddings with adapters, against the NumPy reference."""

import dataclasses
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firstlight.ir import ops
from firstlight.ir.adapters import AdapterOrder, Adapters
from firstlight.probing.compare import TOLERANCE, WrongResultError
from support.kernels import ALL, NATIVE, PRODUCTS, agree, example, load, tiers
from support.strategies import encodings, endings, seeds

threads = st.sampled_from([1, 2, 5])


@pytest.mark.parametrize("kernel", tiers(PRODUCTS))
@settings(max_examples=30)
@given(
    random=seeds,
    threads=threads,
    outputs=st.lists(st.integers(9, 150), min_size=1, max_size=3),
    inputs=st.integers(4, 300) | st.just(1030),
    encoding=encodings,
    rows=st.lists(st.integers(1, 20) | st.sampled_from([70, 400]), min_size=1, max_size=2),
    bias=st.booleans(),
    ending=endings,
)
def test_linear(kernel, random, threads, outputs, inputs, encoding, rows, bias, ending):
    outputs = outputs[:1] * 2 if ending.get("gated") else outputs
    shape = {"inputs": inputs, "outputs": outputs, "encoding": encoding, "bias": bias, "adapted": True}
    agree(example(ops.Linear, rows, random, **shape, **ending), kernel, threads)


@pytest.mark.parametrize("kernel", tiers(ALL))
@pytest.mark.parametrize("width", [1, 64, 150])
def test_embed(kernel, width):
    agree(example(ops.Embed, [1, 40], width=width, adapted=True), kernel)


@pytest.mark.parametrize("kind", [ops.Linear, ops.Embed])
def test_the_comparison_would_notice_a_kernel_that_skips_them(kind):
    with mock.patch.object(Adapters, "reference", return_value=0), pytest.raises(WrongResultError):
        agree(example(kind, [5], adapted=True), NATIVE[0])


@pytest.mark.parametrize("kernel", tiers(PRODUCTS[:-1]))
@pytest.mark.parametrize("encoding", ["float", "fp8", "int4"])
def test_a_row_has_the_same_bits_in_any_company_and_without_an_adapter_those_of_the_plain_op(kernel, encoding):
    shape = {"outputs": [80, 80], "gated": True, "activation": "silu", "encoding": encoding}
    case = example(ops.Linear, [90, 1], adapted=True, **shape)
    (whole, single), executable = case.batches, load(case, kernel, 5)
    expected = executable.run(whole).outputs["out"]
    for row in range(90):
        single.inputs = {name: values[row : row + 1] for name, values in whole.inputs.items()}
        np.testing.assert_array_equal(executable.run(single).outputs["out"][0], expected[row])
    is_plain = np.isin(whole.inputs["slots"][:, 0], [0, 4])
    plain = load(example(ops.Linear, [90], **shape), kernel).run(whole).outputs["out"]
    assert ((plain == expected).all(1) == is_plain).all()


@pytest.mark.parametrize("kernel", [NATIVE[0], "torch.plain"])
def test_a_slot_keeps_nothing_of_its_last_adapter_and_an_overflow_stays_in_its_own_rows(kernel):
    case = example(ops.Linear, [30], outputs=[80, 80], adapted=True)
    batch, executable, (first, second, _) = case.batches[0], load(case, kernel), case.program.ops[0].adapters.preloaded
    batch.inputs["slots"][:] = 2
    expected = executable.run(batch).outputs["out"]
    executable.load_adapter(AdapterOrder(3, second.factors))
    huge = {name: dataclasses.replace(own, scale=float("inf")) for name, own in first.factors.items()}
    executable.load_adapter(AdapterOrder(1, huge))
    batch.inputs["slots"][:10], batch.inputs["slots"][10:] = 1, 3
    found = executable.run(batch).outputs["out"]
    assert not np.isfinite(found[:10]).any()
    np.testing.assert_allclose(found[10:], expected[10:], atol=TOLERANCE["bfloat16"] * (kernel == "torch.plain"))


@pytest.mark.parametrize("encoding", ["float", "fp8"])
def test_the_native_kernel_borrows_no_more_than_the_op_declares(encoding):
    case = example(ops.Linear, [400], outputs=[80] * 3, encoding=encoding, adapted=True)
    case.batches[0].inputs["slots"][:] = np.resize([[3], [1]], (400, 1))
    tape, declared = load(case, NATIVE[0], 1), case.program.scratch(400, 400)
    tape.run(case.batches[0])
    plain = load(example(ops.Linear, [400], outputs=[80] * 3, encoding=encoding), NATIVE[0], 1)
    plain.run(case.batches[0])
    assert plain.scratch_bytes < tape.scratch_bytes <= declared.shared + declared.per_thread
