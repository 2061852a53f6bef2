import pytest

from firstlight import LLM, SamplingParams, StartError
from firstlight.config.speculation import Speculation
from firstlight.runner.proposers.ngram import PromptLookup
from support.same_bits import fingerprint
from support.servers import serving

NGRAM = {"method": "ngram", "num_speculative_tokens": 4}
FEW = {"allowed_token_ids": [70, 71, 72], "max_tokens": 90, "logprobs": 2}  # so that runs of tokens recur
PARAMS = [
    SamplingParams(temperature=0, **FEW),
    SamplingParams(seed=1, temperature=0.7, top_p=0.9, **FEW),
    SamplingParams(seed=2, frequency_penalty=0.1, repetition_penalty=1.1, bad_words=["dde"], **FEW),
    SamplingParams(seed=3, stop=["ddedd", "eee"], min_tokens=20, prompt_logprobs=0, **FEW),
]


@pytest.mark.parametrize(
    "cramped", [{}, {"max_num_batched_tokens": 7, "kv_cache_memory_bytes": "600K", "max_model_len": 128}]
)
def test_drafts_change_no_bit_of_greedy_or_sampled_output(tiny, cramped):
    prompts = ["deed fed", "feed", "a b c", "ddd"]
    plain, drafting = LLM(tiny), LLM(tiny, speculative_config=NGRAM, **cramped)
    results = [
        [fingerprint(item) for item in llm.generate(prompts, PARAMS, use_tqdm=False)] for llm in (plain, drafting)
    ]
    assert results[0] == results[1]
    assert 30 < drafting._engines[0].stats.accepted_tokens < drafting._engines[0].stats.draft_tokens


def test_the_longest_match_supplies_the_drafts():
    def drafts(tokens, most=9):
        return PromptLookup(Speculation(3, 3, 2)).drafts(tokens, most)

    assert drafts([1, 2, 3, 4, 5, 6, 2, 3, 7, 1, 2, 3]) == [4, 5, 6]
    assert drafts([5, 6, 5, 6]) == [5, 6, 5]
    assert (drafts([1, 2, 3, 2]), drafts([5, 6, 5, 6], most=0), drafts([1])) == ([], [], [])


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"method": "guess", "num_speculative_tokens": 2}, "an object such as"),
        ({"model": "draft"}, "num_speculative_tokens"),
        ({"method": "draft_model", "num_speculative_tokens": 2}, "an object such as"),
        ({"method": "mtp", "tokens": 2}, "without tokens"),
        ({"method": "mtp", "num_speculative_tokens": 0}, "in which num_speculative_tokens is"),
    ],
)
def test_mistakes_are_refused(tiny, config, complaint):
    with pytest.raises(StartError, match=complaint):
        LLM(tiny, speculative_config=config)


def test_accepted_tokens_reach_the_metrics(tiny):
    with serving(tiny, "--speculative-model", "[ngram]", "--num-speculative-tokens", "4") as server:
        server.post("/v1/completions", {"prompt": "ddd", "allowed_token_ids": [70], "max_tokens": 21})
        line = next(
            line for line in server.get("/metrics").text.splitlines() if line.startswith("vllm:spec_decode_num_acc")
        )
    assert line.startswith("vllm:spec_decode_num_accepted_tokens_total{")
    assert float(line.split()[-1]) == 16
