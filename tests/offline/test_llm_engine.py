import dataclasses
import json
import pickle
import time
from functools import partial

import numpy as np
import pytest
from tqdm import tqdm

from firstlight import LLM, BeamSearchParams, RequestError, RequestOutputKind, SamplingParams, TextPrompt, TokensPrompt
from firstlight.v1.metrics.reader import Counter, Histogram

GREEDY = {"temperature": 0, "ignore_eos": True}
QUESTION = [{"role": "user", "content": "Hi"}]


def generate(llm, prompts="Once", **params):
    return llm.generate(prompts, SamplingParams(**GREEDY | params), use_tqdm=False)


def drain(engine):
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()
    return outputs


def test_requests_join_between_steps(llm):
    engine, prompts, outputs = llm.llm_engine, ["Once", "Twice upon", "Never"], []
    for prompt in prompts:
        engine.add_request(prompt, prompt, SamplingParams(**GREEDY))
        outputs += engine.step()
    assert engine.get_num_unfinished_requests() == 3
    outputs += drain(engine)
    assert [len(item.outputs[0].token_ids) for item in outputs if item.request_id == "Once"] == list(range(1, 17))
    assert [item.outputs for item in outputs if item.finished] == [item.outputs for item in generate(llm, prompts)]


def test_an_aborted_or_failed_request_costs_the_others_nothing(llm):
    engine, final = llm.llm_engine, {"output_kind": RequestOutputKind.FINAL_ONLY}
    engine.add_request("gone", "Once", SamplingParams(**GREEDY, **final))
    engine.add_request("kept", "Once", SamplingParams(**GREEDY, **final))
    assert engine.step() == []
    engine.add_request("stuck", "Once", SamplingParams(allowed_token_ids=[2], min_tokens=3))
    engine.abort_request("gone")
    endings = [(item.request_id, item.outputs[0].finish_reason) for item in drain(engine)]
    assert endings == [("stuck", "error"), ("kept", "length")]


def test_generate_and_a_reset_leave_stepped_requests_whole(llm):
    engine, prompt = llm.llm_engine, "Once upon a time " * 8
    engine.add_request("own", prompt, SamplingParams(**GREEDY, max_tokens=40))
    engine.step()
    assert engine.reset_prefix_cache(reset_running_requests=True)
    assert generate(llm, prompt, max_tokens=3)[0].num_cached_tokens == 0
    assert drain(engine)[-1].outputs == generate(llm, prompt, max_tokens=40)[0].outputs
    llm._engines[0].scheduler.audit()


def test_ctrl_c_in_a_step_aborts_what_was_open(llm, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    engine = llm.llm_engine
    engine.add_request("r", "Once", SamplingParams(**GREEDY))
    with monkeypatch.context() as patch:
        patch.setattr(llm._engines[0], "step", interrupt)
        with pytest.raises(KeyboardInterrupt):
            engine.step()
    assert [item.outputs[0].finish_reason for item in drain(engine)] == ["abort"]


def test_enqueue_and_wait_make_up_generate(llm):
    ids = [*llm.enqueue("Once", SamplingParams(**GREEDY)), *llm.enqueue(["Twice"], SamplingParams(**GREEDY))]
    outputs = llm.wait_for_completion(use_tqdm=False)
    assert [item.request_id for item in outputs] == ids
    assert [item.outputs for item in outputs] == [item.outputs for item in generate(llm, ["Once", "Twice"])]


def test_prompts_come_as_dicts_arrays_and_tensors(llm):
    import torch

    tokens = llm.get_tokenizer().encode("Once")
    forms = [TextPrompt(prompt="Once"), TokensPrompt(prompt_token_ids=tokens), np.array(tokens), torch.tensor([tokens])]
    forms += [np.array(["Once"]), {"prompt": "Once", "prompt_token_ids": None, "mm_processor_kwargs": {}}]
    assert [generate(llm, form)[0].prompt_token_ids for form in forms] == [tokens] * len(forms)
    assert [item.prompt_token_ids for item in llm.generate(prompt_token_ids=[tokens, [5]])] == [tokens, [5]]


@pytest.mark.parametrize("name", ["sampling_params", "priority", "lora_request"])
def test_a_list_needs_an_entry_for_each_prompt(llm, name):
    with pytest.raises(RequestError, match=f"2 prompts but 0 entries in {name}"):
        llm.generate(["a", "b"], **{name: []})


@pytest.mark.parametrize("prompt", [None, 3, b"Once", {"text": "Once"}, {"prompt": "Once", "cache_salt": 1}, [[1.5]]])
def test_a_wrong_prompt_is_a_request_error(llm, prompt):
    with pytest.raises(RequestError):
        generate(llm, prompt)


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [(float("nan"), "not nan"), ("", "empty"), ([5] * 300, "context length"), (QUESTION[0], "LLM.chat")],
)
def test_an_error_says_which_prompt_is_wrong(llm, wrong, cause):
    with pytest.raises(RequestError, match=f"^The prompt at index 2: .*{cause}"):
        generate(llm, ["a", "b", wrong, "d"])


def test_conversations_come_as_arrays_and_a_template_as_text(llm):
    def prompts(messages, **options):
        return [item.prompt for item in llm.chat(messages, SamplingParams(max_tokens=1), use_tqdm=False, **options)]

    assert prompts([np.array(QUESTION)] * 2) == prompts(np.array(QUESTION)) * 2 == prompts(QUESTION) * 2
    assert prompts(QUESTION, chat_template="{{ messages[0].content }}!") == ["Hi!"]
    with pytest.raises(RequestError, match="no Jinja template"):
        prompts(QUESTION, chat_template="template.jinja")


def test_params_and_outputs_can_be_saved(llm):
    params = SamplingParams(stop="x", logprobs=1, output_kind=RequestOutputKind.DELTA)
    saved = SamplingParams(**json.loads(json.dumps(dataclasses.asdict(params))))
    assert (saved, saved.output_kind.name) == (params, "DELTA")
    (output,) = llm.generate("Once", params, use_tqdm=False)
    assert pickle.loads(pickle.dumps((output, params))) == (output, params)
    assert json.loads(json.dumps(dataclasses.asdict(output)))["outputs"][0]["text"] == output.outputs[0].text


@pytest.mark.parametrize(
    ("keywords", "kept"),
    [
        ({"truncate_prompt_tokens": 3}, [12, 13, 14]),
        ({"truncation": True, "max_length": 3, "truncation_side": "right"}, [10, 11, 12]),
        ({"truncation": False, "max_length": 3}, [10, 11, 12, 13, 14]),
    ],
)
def test_tokenization_kwargs_truncate(llm, keywords, kept):
    (output,) = llm.generate([10, 11, 12, 13, 14], use_tqdm=False, tokenization_kwargs=keywords)
    assert output.prompt_token_ids == kept


def test_max_tokens_past_the_context_is_cut(llm):
    (output,) = generate(llm, [5] * 200, max_tokens=1000)
    assert (len(output.outputs[0].token_ids), output.outputs[0].finish_reason) == (56, "length")


@pytest.mark.parametrize(("policy", "first"), [("fcfs", 0), ("priority", 1)])
def test_priority_is_accepted_and_counts_under_its_policy(tiny, policy, first):
    llm = LLM(tiny, max_model_len=256, max_num_seqs=1, scheduling_policy=policy)
    for outputs in (llm.generate(["a", "b"], priority=[5, 1]), llm.chat([QUESTION] * 2, priority=[5, 1])):
        assert np.argmin([item.metrics.first_token_ts for item in outputs]) == first
    assert llm.generate("a", priority=1)[0].finished
    with pytest.raises(RequestError, match="priority"):
        llm.generate("a", priority="high")


def test_without_detokenizing_no_token_has_text(llm):
    (output,) = generate(llm, detokenize=False, logprobs=3, prompt_logprobs=3)
    entries = [*output.outputs[0].logprobs, *output.prompt_logprobs[1:]]
    assert {item.decoded_token for entry in entries for item in entry.values()} == {None}


def test_a_request_has_its_times_and_the_engine_its_counts(llm):
    def readings():
        metrics = llm.get_metrics()
        (tokens,) = (item for item in metrics if item.name == "vllm:generation_tokens" and isinstance(item, Counter))
        (sizes,) = (item for item in metrics if "request_generation" in item.name and isinstance(item, Histogram))
        return np.array([tokens.value, sizes.count, sizes.sum, sizes.buckets["5.0"], sizes.buckets["10.0"]])

    before, began = readings(), time.monotonic()
    times = generate(llm, max_tokens=7)[0].metrics
    assert began <= times.queued_ts <= times.scheduled_ts < times.first_token_ts < times.last_token_ts
    assert times.first_token_time - times.arrival_time == pytest.approx(times.first_token_latency, abs=1e-5)
    assert (times.num_generation_tokens, times.finished_time) == (7, pytest.approx(time.time(), abs=60))
    assert (readings() - before).tolist() == [7, 1, 7, 0, 1]


def test_the_configs_say_what_the_start_decided(llm, tiny):
    from transformers import AutoConfig

    engine, reference = llm.llm_engine, AutoConfig.from_pretrained(tiny)
    model = engine.vllm_config.model_config
    assert (model.model, model.max_model_len, model.get_vocab_size()) == (str(tiny), 256, reference.vocab_size)
    assert (model.hf_config.model_type, model.get_hidden_size()) == ("qwen3", reference.hidden_size)
    assert engine.cache_config.num_gpu_blocks == max(llm._engines[0].scheduler.limits.blocks.values())
    assert (engine.scheduler_config.max_num_seqs, llm.get_world_size()) == (256, 1)


def test_a_script_may_bring_its_own_bar(llm, capsys):
    llm.generate(["a", "b"], use_tqdm=partial(tqdm, unit="story"))
    assert "2/2" in (shown := capsys.readouterr().err)
    assert "story" in shown


def test_beams_hold_the_prompt_and_the_models_own_logprobs(llm):
    params, prompts = BeamSearchParams(beam_width=3, max_tokens=5, ignore_eos=True), ["Once", {"prompt": "Twice"}]
    searches = llm.beam_search(prompts, params)
    assert searches == llm.beam_search(prompts, params, concurrency_limit=1)
    for text, search in zip(["Once", "Twice"], searches, strict=True):
        assert len({tuple(beam.tokens) for beam in search.sequences}) == 3
        sums = [beam.cum_logprob for beam in search.sequences]
        assert sums == sorted(sums, reverse=True)
        for beam in search.sequences:
            scores = generate(llm, beam.tokens, prompt_logprobs=0)[0].prompt_logprobs[-5:]
            own = sum(entry[token].logprob for token, entry in zip(beam.tokens[-5:], scores, strict=True))
            assert (beam.text[: len(text)], beam.cum_logprob) == (text, pytest.approx(own))
    assert llm.beam_search([], params) == []
