"""How calls share one engine, step by step."""

import dataclasses
import math

import numpy as np
import pytest

from firstlight import LLM, SamplingParams
from firstlight.engine import core, lineup, pacing
from firstlight.frontend.request import Prompt
from firstlight.scheduler.budget import Costs
from support.pictures import noise, prompt_with


def call(llm, prompts, **params):
    intake, key = llm._intake, object()
    pattern = intake.pattern(SamplingParams(seed=0, ignore_eos=True, **params))
    requests = [dataclasses.replace(intake.request("id", prompt, pattern), call=key, stream=True) for prompt in prompts]
    for request in requests:
        llm._engines[0].add(request)
    return requests


def test_a_call_with_every_slot_lets_a_newcomer_in_and_loses_no_token(tiny):
    llm = LLM(tiny, max_num_seqs=16)
    engine, tokens = llm._engines[0], {}
    many = call(llm, [Prompt([5, 6]), Prompt([7])], n=40, max_tokens=12)

    def step():
        deltas = engine.step()
        for delta in deltas:
            tokens.setdefault((delta.request, delta.index), []).extend(delta.tokens)
        return {delta.request for delta in deltas}

    while len(engine.scheduler.running) < 16:
        step()
    assert (len(engine._generations), engine.waiting) == (16, 64)
    (newcomer,) = call(llm, [Prompt([8])], max_tokens=3)
    assert sum(newcomer in step() for _ in range(4)) == 3
    while engine.busy:
        step()
    params = SamplingParams(seed=0, ignore_eos=True, n=40, max_tokens=12)
    for request, output in zip(many, llm.generate([[5, 6], [7]], params, use_tqdm=False), strict=True):
        assert [tokens[request, index] for index in range(40)] == [choice.token_ids for choice in output.outputs]


@pytest.mark.parametrize(
    ("delay", "length", "choices", "are_rivals"),
    [(0, 99, 8, False), (1, 99, 1, True), (0, 600, 1, True), (0, 9, 9, True)],
)
def test_only_small_calls_that_came_together_are_read_as_one_batch(tiny, delay, length, choices, are_rivals):
    llm = LLM(tiny)
    for arrived, tokens, count in ((0, 9, 1), (delay, length, choices)):
        request = llm._intake.request("id", Prompt([5] * tokens), llm._intake.pattern(SamplingParams(n=count)))
        llm._engines[0].add(dataclasses.replace(request, call=object(), arrived=arrived))
    assert llm._engines[0]._lineup.has_rivals == are_rivals


def test_choices_share_their_rules_and_heavy_rules_run_fewer_at_once(tiny, monkeypatch):
    monkeypatch.setattr(lineup, "STEP_EDITS", 2100)
    llm = LLM(tiny)
    engine = llm._engines[0]
    requests = call(llm, [Prompt([5]), Prompt([6])], n=128, logit_bias=dict.fromkeys(range(200), 1))
    engine.step()
    edits = [generation._rules.edits() for generation in engine._generations.values()]
    assert (len(edits), len(set(map(id, edits)))) == (10, 1)
    for request in requests:
        engine.abort(request)
    engine.step()
    assert (engine.busy, engine.waiting, engine.stats.finished["abort"]) == (False, 0, 256)


@pytest.mark.parametrize(("decode", "per_token"), [(0.015, 0.001), (0.01, 0.00002), (0.06, 0.004)])
def test_the_allowance_settles_at_six_decode_steps(decode, per_token):
    pacer = pacing.Pacer(Costs())
    pacer.observe(0, decode)
    for _ in range(30):
        work = pacer.allowance(has_rivals=True).shared
        pacer.observe(work, seconds := decode + work * per_token)
    assert seconds == pytest.approx(6 * decode, rel=0.05)
    assert pacer.allowance(has_rivals=False).shared >= 512
    assert pacing.Pacer(Costs()).allowance(has_rivals=False).shared == math.inf


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_stream_goes_on_while_a_picture_is_encoded_and_an_abandoned_one_leaves_no_trace(seeing, ranks, monkeypatch):
    options = {"mm_processor_kwargs": {"max_pixels": 1_000_000}, "tensor_parallel_size": ranks}
    prompts = [prompt_with(noise(1000, 1000, seed)) for seed in range(2)]
    llm = LLM(seeing, **options)
    expected = llm.generate(prompts[1], SamplingParams(max_tokens=1, logprobs=0, seed=0), use_tqdm=False)[0]
    llm.reset_prefix_cache()
    monkeypatch.setattr(pacing.Pacer, "shared_seconds", 0.0002)
    monkeypatch.setattr(core, "PICTURE_SECONDS", 0.0002)
    engine = llm._engines[0]
    (stream,), (abandoned,) = call(llm, [Prompt([9])], max_tokens=2000), call(llm, llm._prompts(prompts[0]))
    assert [[delta.request for delta in engine.step()] for _ in range(10)] == [[stream]] * 10
    engine.abort(abandoned)
    engine.abort(stream)
    call(llm, llm._prompts(prompts[1]), max_tokens=1, logprobs=0)
    while not (deltas := engine.step()):
        pass
    np.testing.assert_equal(deltas[0].logprobs[0].logprob, expected.outputs[0].cumulative_logprob)


def test_more_pictures_than_the_ranks_hold(seeing):
    prompts = [prompt_with(*(noise(64, 64, seed * place) for place in range(7))) for seed in range(6)]
    params = SamplingParams(max_tokens=2, logprobs=0, seed=0)
    alone, together = LLM(seeing, max_num_seqs=1), LLM(seeing, max_num_batched_tokens=9)
    scores = [
        [output.outputs[0].cumulative_logprob for output in llm.generate(prompts, params, use_tqdm=False)]
        for llm in (alone, together)
    ]
    assert scores[0] == scores[1]
    assert together._engines[0].workers.runner._encoder._ready == {}
