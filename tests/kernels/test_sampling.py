import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firstlight.ir import ops
from firstlight.ir.batch import NO_TOKEN
from firstlight.ir.ops.sample import distribution
from firstlight.ir.values import Value
from firstlight.ir.weights import Codes, Matrix, Projection
from firstlight.probing.cases import case_of
from support.kernels import ALL, NATIVE, agree, every_kernel, example, load, tiers

PLAIN = {"temperature": 1, "top_p": 1, "min_p": 0, "top_k": 0, "logprobs": -1, "target": -1, "mask": -1, "edits": 0}


def draws(kernel, logits, count=1, **settings):
    case = example(ops.Sample, [count], vocabulary=len(logits))
    batch = case.batches[0]
    batch.inputs["logits"][:] = logits
    for name, value in (PLAIN | settings).items():
        batch.sampling.rows[name] = value
    return load(case, kernel).run(batch).samples.tokens, batch.sampling


@pytest.mark.parametrize("kernel", ALL)
@pytest.mark.parametrize("vocabulary", [5, 33, 257, 3001])
def test_tokens_are_possible_and_logprobs_match(kernel, vocabulary):
    agree(example(ops.Sample, [150], np.random.default_rng(vocabulary), vocabulary=vocabulary), kernel)


@every_kernel
@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 0.6, "top_p": 0.8}, {"top_p": 0.3}, {"top_k": 7, "top_p": 0.9}, {"min_p": 0.1, "top_k": 40}],
)
def test_draws_follow_the_distribution(kernel, settings):
    logits, count = np.random.default_rng(3).normal(0, 1.5, 600).astype(np.float32), 20_000
    tokens, sampling = draws(kernel, logits, count, **settings)
    expected, seen = distribution(logits, sampling, 0) * count, np.bincount(tokens, minlength=600)
    common = expected >= 5
    chi_square = np.sum((seen - expected)[common] ** 2 / expected[common])
    assert not seen[expected == 0].any()
    assert chi_square < common.sum() + 5 * np.sqrt(2 * common.sum())


def test_the_reference_distribution_is_transformers():
    import torch
    import transformers as hf

    logits = np.random.default_rng(0).normal(0, 2, 300).astype(np.float32)
    _, sampling = draws("cpu.plain", logits, temperature=0.7, top_k=30, top_p=0.8, min_p=0.02)
    scores = torch.tensor(logits)[None]
    for warp in (
        hf.TemperatureLogitsWarper(0.7),
        hf.MinPLogitsWarper(0.02),
        hf.TopKLogitsWarper(30),
        hf.TopPLogitsWarper(0.8),
    ):
        scores = warp(None, scores)
    np.testing.assert_allclose(distribution(logits, sampling, 0), scores.softmax(1)[0], atol=1e-6)


@pytest.mark.parametrize("kernel", ALL)
@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("logits", [[1, np.nan, 2], [1, np.inf, 2], [-np.inf] * 3])
def test_logits_that_are_not_finite_give_no_token(kernel, temperature, logits):
    assert draws(kernel, logits, temperature=temperature, top_p=0.5)[0] == [NO_TOKEN]


@pytest.mark.parametrize("kernel", ALL)
def test_extreme_settings_end_at_the_best_token(kernel):
    logits = np.r_[np.zeros(400), 3, 3, np.zeros(99)]
    assert draws(kernel, logits, temperature=0)[0] == [400]
    assert set(draws(kernel, logits, 50, temperature=1e-5)[0]) == {400, 401}
    assert set(draws(kernel, logits, 50, top_p=1e-30)[0]) == {400, 401}


@pytest.mark.parametrize("kernel", tiers(NATIVE))
@settings(max_examples=40)
@given(
    seed=st.integers(0, 2**32),
    vocabulary=st.sampled_from([1, 63, 700, 5000]),
    width=st.sampled_from([5, 64, 1100]),
    top_k=st.sampled_from([1, 3, 64]),
    temperature=st.sampled_from([0, 50]),
    kind=st.sampled_from(["usual", "near ties", "outliers", "tiny", "huge", "negative", "zero", "nan"]),
)
def test_screening_the_output_layer_changes_no_draw(kernel, seed, vocabulary, width, top_k, temperature, kind):
    random = np.random.default_rng(seed)
    weights, inputs = random.normal(0, 1, (vocabulary, width)), random.normal(0, 1, (11, 4, width))
    if kind == "near ties":  # closer than the int8 copy can tell apart
        weights = weights[:1] + weights * 0.004
    elif kind == "outliers":
        weights[::3, 0], inputs[..., 1] = 300, 9000
    elif kind == "negative":
        weights, inputs = np.abs(weights), -np.abs(inputs)
    elif kind == "nan":
        weights[-1, -1] = np.nan
    weights *= {"tiny": 1e-25, "huge": 1e25, "zero": 0}.get(kind, 1)
    head = Matrix(vocabulary, width, lambda: Codes(weights.astype(np.float32)))
    x, logits = Value(width, False, selected=True), Value(vocabulary, selected=True)
    steps = [[1]] * 8 + [[2], [3], [4]]
    case = case_of([ops.Linear(x, Projection((head,), screened=True), logits), ops.Sample(logits)], steps, random)
    screened, whole = load(case, kernel), load(case, kernel)
    for batch, rows in zip(case.batches, inputs, strict=True):
        batch.inputs["x"] = rows[: len(batch.tokens)].astype(np.float32)
        batch.sampling.rows["temperature"], batch.sampling.rows["top_k"] = temperature, top_k
        drawn = screened.run(batch).samples.tokens.tolist()
        batch.sampling.rows["logprobs"] = 0  # which needs every logit
        assert drawn == whole.run(batch).samples.tokens.tolist()


@pytest.mark.parametrize("kernel", ALL)
def test_listed_tokens_take_the_place_of_the_likeliest(kernel):
    random = np.random.default_rng(0)
    case = example(ops.Sample, [150], random, vocabulary=257)
    sampling = case.batches[0].sampling
    rows = np.flatnonzero(sampling.rows["logprobs"] == 4)[::2].tolist()
    sampling.listed = {row: random.choice(257, 4, replace=False) for row in rows}
    agree(case, kernel)
    found = load(case, kernel).run(case.batches[0]).samples.top_tokens
    assert np.array_equal(found[rows], np.stack(list(sampling.listed.values())))
