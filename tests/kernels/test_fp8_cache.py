"""The native kernels with keys and values in E4M3."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firstlight import LLM, SamplingParams
from firstlight.ir import ops
from firstlight.ir.floats import FLOAT8, to_float8
from support.accuracy import random_prompts
from support.kernels import NATIVE, agree, example, load, tiers
from support.same_bits import fingerprint
from support.strategies import seeds

every_kernel = pytest.mark.parametrize("kernel", tiers(NATIVE))


@every_kernel
@settings(max_examples=12)
@given(random=seeds, group=st.sampled_from([1, 2, 7]), dim=st.sampled_from([8, 24, 72, 128]), flag=st.booleans())
def test_against_the_reference(kernel, random, group, dim, flag):
    shape, steps = {"group": group, "dim": dim, "window": 21 * flag}, [[37, 2], [1, 1], [3, 20]]
    agree(example(ops.Rope, steps, random, **shape, norms=flag), kernel, fp8_cache=True)
    agree(example(ops.Attention, steps, random, **shape, sinks=flag), kernel, fp8_cache=True)


@every_kernel
def test_values_round_to_the_nearest_code_and_saturate(kernel):
    """A sequence's first token attends only to itself, so its output is what was cached."""
    codes = np.arange(127, dtype=np.uint8).view(FLOAT8).astype(np.float32)
    ties = (codes[1:] + codes[:-1]) / 2
    sizes = np.r_[codes, ties, np.nextafter(ties, 0), np.nextafter(ties, 999), 449, 464, 465, 480, 1e9, np.inf, 1e-30]
    values = np.r_[sizes, -sizes].astype(np.float32).reshape(8, 128)
    case = example(ops.Attention, [[1] * 8], key_heads=1, group=1)
    case.batches[0].inputs["values"][:], case.batches[0].inputs["keys"][:] = values, 0
    found = load(case, kernel, fp8_cache=True).run(case.batches[0]).outputs["out"]
    np.testing.assert_array_equal(found, to_float8(values).astype(np.float32))


def test_the_same_bits_in_any_batch_and_twice_the_tokens(tiny):
    prompts, params = random_prompts([530, 47, 1]), SamplingParams(seed=1, max_tokens=8, logprobs=2)
    common = {"kv_cache_memory_bytes": "8M", "enable_prefix_caching": False}
    whole = LLM(tiny, **common)
    alone = LLM(tiny, kv_cache_dtype="fp8", threads=1, max_num_seqs=1, **common)
    chunked = LLM(tiny, kv_cache_dtype="fp8", threads=5, max_num_batched_tokens=3, **common)
    found = [list(map(fingerprint, llm.generate(prompts, params, use_tqdm=False))) for llm in (whole, alone, chunked)]
    assert found[0] != found[1] == found[2]
    blocks = [llm._engines[0].workers.runner._capacity.blocks[0] for llm in (whole, alone)]
    assert blocks[1] // 2 == blocks[0]
