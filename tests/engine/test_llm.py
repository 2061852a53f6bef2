import subprocess
import sys
from collections import Counter

import pytest

import firstlight
from firstlight import LLM, RequestError, SamplingParams
from support import checkpoints

GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny, max_model_len=256)


def choice(llm, prompt="Once", **params):
    return llm.generate(prompt, SamplingParams(**params), use_tqdm=False)[0].outputs[0]


def test_every_public_name_exists():
    assert all(getattr(firstlight, name) for name in firstlight.__all__)


def test_prompt_forms_and_output_fields(llm):
    tokens = llm.get_tokenizer().encode("Once")
    prompts = ["Once", tokens, {"prompt_token_ids": tokens}, {"prompt": "Once"}]
    outputs = llm.generate(prompts, SamplingParams(**GREEDY, logprobs=2), use_tqdm=False)
    assert [output.prompt for output in outputs] == ["Once", None, None, "Once"]
    assert len({tuple(output.outputs[0].token_ids) for output in outputs}) == 1
    first = outputs[0].outputs[0]
    assert (len(first.token_ids), first.finish_reason, first.stop_reason) == (16, "length", None)
    assert first.text == llm.get_tokenizer().decode(first.token_ids, skip_special_tokens=True)
    entries = [entry[token] for token, entry in zip(first.token_ids, first.logprobs, strict=True)]
    assert {entry.rank for entry in entries} == {1}
    assert first.cumulative_logprob == sum(entry.logprob for entry in entries)
    assert llm.generate([], use_tqdm=False) == []


def test_choice_i_is_the_single_request_with_seed_plus_i(llm):
    choices = llm.generate("Once", SamplingParams(n=3, seed=5), use_tqdm=False)[0].outputs
    assert [item.token_ids for item in choices] == [choice(llm, seed=5 + index).token_ids for index in range(3)]
    assert len({tuple(item.token_ids) for item in choices}) == 3


def test_penalties_match_transformers(llm, tiny):
    import torch
    from transformers import AutoModelForCausalLM

    prompt, model = (
        llm.get_tokenizer().encode("Once upon"),
        AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32),
    )
    ours = choice(LLM(tiny, dtype="float32"), prompt, **GREEDY, max_tokens=60, repetition_penalty=0.7).token_ids
    theirs = model.generate(torch.tensor([prompt]), max_new_tokens=60, repetition_penalty=0.7, eos_token_id=None)
    assert ours == theirs[0, len(prompt) :].tolist()


def test_presence_and_frequency_penalties_count_generated_tokens(llm):
    output = choice(llm, **GREEDY, max_tokens=60, logprobs=20, presence_penalty=-0.3, frequency_penalty=0.25)
    counts = Counter()
    for token, entry in zip(output.token_ids, output.logprobs, strict=True):
        assert token == max(
            entry, key=lambda item: entry[item].logprob + 0.3 * bool(counts[item]) - 0.25 * counts[item]
        )
        counts[token] += 1
    assert max(counts.values()) > 1


def test_stop_tokens_min_tokens_and_ignore_eos(llm):
    eager = {"temperature": 0, "logit_bias": {2: 100}}
    assert (choice(llm, **eager).token_ids, choice(llm, **eager).stop_reason) == ([2], None)
    assert choice(llm, **eager, min_tokens=5).token_ids.index(2) == 5
    assert choice(llm, **eager, ignore_eos=True).token_ids == [2] * 16
    stopped = choice(llm, **GREEDY, logit_bias={70: 100}, stop_token_ids=[70])
    assert (stopped.text, stopped.finish_reason, stopped.stop_reason) == ("", "stop", 70)


def test_allowed_tokens_and_bad_words(llm):
    letters = llm.get_tokenizer().encode("ab")
    text = choice(llm, seed=0, temperature=5, max_tokens=80, allowed_token_ids=letters, bad_words=["aa", "bbb"]).text
    assert set(text) == {"a", "b"}
    assert "aa" not in text
    assert "bbb" not in text


def test_generation_config_supplies_defaults_and_end_tokens(tiny_copy):
    checkpoints.edit_json(tiny_copy / "generation_config.json", top_k=1, max_new_tokens=7, eos_token_id=[2, 70])
    llm = LLM(tiny_copy)
    assert llm.get_default_sampling_params() == SamplingParams(top_k=1, max_tokens=7)
    assert choice(llm, logit_bias={70: 100}).stop_reason == 70
    assert LLM(tiny_copy, generation_config="vllm").get_default_sampling_params() == SamplingParams()


def test_a_reply_is_clipped_to_the_context_and_a_long_prompt_is_refused(llm):
    assert len(choice(llm, [5] * 250, **GREEDY, max_tokens=100).token_ids) == 6
    with pytest.raises(RequestError, match=r"maximum context length is 256 tokens.* 300 tokens"):
        llm.generate(["fine", [5] * 300])
    assert not llm._engines[0].busy


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": float("nan")},
        {"temperature": "hot"},
        {"top_p": 0},
        {"n": 2, "temperature": 0},
        {"max_tokens": 0},
        {"max_tokens": 1.5},
        {"min_tokens": 17},
        {"stop": [""]},
        {"logprobs": 21},
        {"logit_bias": {999: 1}},
        {"stop_token_ids": [-1]},
        {"allowed_token_ids": []},
    ],
)
def test_a_wrong_parameter_is_named(llm, params):
    with pytest.raises(RequestError) as caught:
        choice(llm, **params)
    assert caught.value.param == next(iter(params))


def test_a_plain_script_chats_without_torch(smol, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys\nfrom firstlight import LLM, SamplingParams\n"
        f"llm = LLM({str(smol)!r})\n"
        "question = [{'role': 'user', 'content': 'What is the capital of France?'}]\n"
        "print(llm.chat(question, SamplingParams(temperature=0))[0].outputs[0].text)\n"
        "print({'torch', 'transformers'} & set(sys.modules))\n"
    )
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert "Paris" in result.stdout
    assert result.stdout.endswith("set()\n")
    assert "Processed prompts" in result.stderr


def test_the_terminal_chat_remembers_the_conversation(smol):
    command = [sys.executable, "-m", "firstlight", "chat", smol, "--override-generation-config"]
    lines = "What is the capital of Italy?\nAnd of Spain?\n"
    result = subprocess.run(
        [*command, '{"temperature": 0, "max_new_tokens": 20}'], input=lines, capture_output=True, text=True
    )
    first, second = result.stdout.split("\n", 1)
    assert (result.returncode, "Rome" in first, "Madrid" in second) == (0, True, True)
