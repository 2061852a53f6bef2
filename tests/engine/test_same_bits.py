"""The promise: on one kernel set, tokens and logprobs do not depend on company, chunking, caching or threads."""

import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firstlight import LLM, SamplingParams
from support import checkpoints
from support.accuracy import random_prompts
from support.kernels import NATIVE
from support.quantizers import write_gptq
from support.same_bits import fingerprint

LONG = random_prompts([530])[0]
PROMPTS = [LONG, LONG[:300], LONG[:47], *random_prompts([1, 17, 250])]
PARAMS = [
    SamplingParams(temperature=0, max_tokens=30, logprobs=3, ignore_eos=True),
    SamplingParams(seed=1, top_p=0.9, max_tokens=40, logprobs=1, prompt_logprobs=1, ignore_eos=True),
    SamplingParams(seed=2, top_k=9, repetition_penalty=1.2, max_tokens=60, logprobs=0, ignore_eos=True),
]
# With no logprobs, a sequence that runs alone has its output layer screened.
PARAMS += [SamplingParams(temperature=0, max_tokens=30), PARAMS[1], SamplingParams(seed=3, top_k=2, max_tokens=40)]


@pytest.fixture(scope="module", params=["bf16", "fp8", "int4", "experts", "windowed"])
def folder(request, tiny, tmp_path_factory):
    if request.param == "experts":
        return checkpoints.write_sparse(tmp_path_factory.mktemp("experts"))
    if request.param == "int4":
        return write_gptq(tiny, tmp_path_factory.mktemp("int4"), group_size=16, sym=False, desc_act=True)[0]
    if request.param == "windowed":
        return checkpoints.write_random(tmp_path_factory.mktemp("windowed"), "mistral", sliding_window=100)
    return tiny if request.param == "bf16" else checkpoints.write_fp8(tiny, tmp_path_factory.mktemp("fp8"), "block")[0]


@functools.cache
def alone(folder, kernel):
    llm = LLM(folder, kernels=kernel, threads=1, enable_prefix_caching=False, max_num_batched_tokens=1024)
    return [fingerprint(llm.generate(*pair, use_tqdm=False)[0]) for pair in zip(PROMPTS, PARAMS, strict=True)]


@pytest.mark.parametrize("kernel", NATIVE)
@settings(max_examples=3)
@given(
    order=st.permutations(range(len(PROMPTS))),
    threads=st.integers(1, 7),
    budget=st.sampled_from([3, 16, 45, 200, 2048]),
    users=st.integers(2, 6),
)
def test_any_batch_chunking_thread_count_and_warm_cache(folder, kernel, order, threads, budget, users):
    llm = LLM(folder, kernels=kernel, threads=threads, max_num_batched_tokens=budget, max_num_seqs=users)
    for _ in ("cold", "warm"):
        outputs = llm.generate([PROMPTS[i] for i in order], [PARAMS[i] for i in order], use_tqdm=False)
        assert [fingerprint(output) for output in outputs] == [alone(folder, kernel)[i] for i in order]
    assert max(output.num_cached_tokens for output in outputs) == 528


@pytest.mark.parametrize("kernel", NATIVE)
@pytest.mark.parametrize("caching", [True, False])
def test_preemption(tiny, kernel, caching):
    prompts = random_prompts([20, 21, 22, 23])
    params = [SamplingParams(temperature=0, max_tokens=100, logprobs=1, prompt_logprobs=0, ignore_eos=True)] * 4
    cramped = LLM(tiny, kernels=kernel, max_model_len=128, kv_cache_memory_bytes="600K", enable_prefix_caching=caching)
    roomy = LLM(tiny, kernels=kernel, max_num_seqs=1)
    results = [
        [fingerprint(item) for item in llm.generate(prompts, params, use_tqdm=False)] for llm in (cramped, roomy)
    ]
    assert cramped._engines[0].scheduler.preemptions > 0
    assert results[0] == results[1]


def test_a_second_turn_that_reuses_generated_tokens(tiny):
    llm, params = LLM(tiny), PARAMS[0]
    second = PROMPTS[2] + llm.generate(PROMPTS[2], params, use_tqdm=False)[0].outputs[0].token_ids + [9]
    warm = llm.generate(second, params, use_tqdm=False)[0]
    llm.reset_prefix_cache()
    cold = llm.generate(second, params, use_tqdm=False)[0]
    assert (warm.num_cached_tokens, cold.num_cached_tokens) == (64, 0)
    assert fingerprint(warm) == fingerprint(cold)
