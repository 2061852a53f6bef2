"""The keywords of SamplingParams that act inside the engine."""

import random

import pytest

from firstlight import LLM, SamplingParams
from firstlight.config.sampling import RepetitionDetectionParams
from firstlight.engine.repetition import RepetitionWatch


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny, max_model_len=128, max_logprobs=-1)


def choices(llm, *params, prompt="some words"):
    return [item.outputs[0] for item in llm.generate([prompt] * len(params), list(params), use_tqdm=False)]


def test_listed_tokens_have_the_logprobs_of_the_whole_vocabulary(llm):
    shared = {"max_tokens": 4, "seed": 3, "logit_bias": {100: 2}, "ignore_eos": True}
    asked = {"logprobs": -1}, {"logprob_token_ids": [300, 100, 7, 100]}, {"logprobs": 2}
    whole, listed, beside = choices(llm, *(SamplingParams(**shared, **own) for own in asked))
    assert whole.token_ids == listed.token_ids == beside.token_ids
    for token, every, few, top in zip(whole.token_ids, whole.logprobs, listed.logprobs, beside.logprobs, strict=True):
        assert (len(every), set(few)) == (331, {token, 300, 100, 7})
        assert [item.logprob for item in few.values()] == pytest.approx([every[own].logprob for own in few], abs=1e-5)
        assert top == {own: item for own, item in every.items() if own == token or item.rank <= 2}


def test_a_trace_is_emitted_with_the_models_own_logprobs(llm):
    trace = [70, 80, 90]
    (traced,) = choices(llm, SamplingParams(trace_decode_token_ids=trace, logprobs=0), prompt=[5, 6])
    (scored,) = llm.generate([[5, 6, *trace]], SamplingParams(prompt_logprobs=0), use_tqdm=False)
    assert (traced.token_ids, traced.logprobs) == (trace, scored.prompt_logprobs[2:])


def test_max_tokens_is_cut_to_the_context_and_a_priority_is_accepted(llm):
    (output,) = llm.generate("x" * 120, SamplingParams(max_tokens=500, ignore_eos=True), priority=[1], use_tqdm=False)
    assert (len(output.outputs[0].token_ids), output.outputs[0].finish_reason) == (8, "length")


@pytest.mark.parametrize("seed", range(20))
def test_a_repetition_is_noticed_exactly_when_the_tail_repeats(seed):
    dice = random.Random(seed)
    least, count = dice.randrange(3), dice.randint(2, 3)
    most, tokens = least + dice.randint(1, 3), []
    watch = RepetitionWatch(RepetitionDetectionParams(most, least, count))
    for token in dice.choices([0, 1], k=60):
        tokens.append(token)
        sizes = [size for size in range(max(1, least), most + 1) if size * count <= len(tokens)]
        assert watch.completes_a_repetition(token) == any(
            tokens[-size * count :] == tokens[-size:] * count for size in sizes
        )


def test_a_repetition_ends_a_choice_but_not_before_min_tokens(llm):
    shared = {"allowed_token_ids": [70], "repetition_detection": RepetitionDetectionParams(2, 2, 3)}
    found = choices(llm, SamplingParams(**shared), SamplingParams(**shared, min_tokens=9))
    assert [(len(item.token_ids), item.finish_reason) for item in found] == [(6, "repetition"), (9, "repetition")]


def test_drafts_do_not_run_past_a_thinking_budget(tiny, llm):
    drafting = LLM(tiny, speculative_config={"method": "ngram", "num_speculative_tokens": 4})
    params = [SamplingParams(allowed_token_ids=[70], thinking_token_budget=most, max_tokens=24) for most in range(12)]
    for engine in (llm, drafting):
        texts = [item.text for item in choices(engine, *params, prompt="<think>\n")]
        assert texts == ["d" * most + "</think>" + "d" * (23 - most) for most in range(12)]
    assert drafting._engines[0].stats.accepted_tokens > 50
