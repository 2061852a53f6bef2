"""Text, stops and stream shapes. `answer` and `completion` also check that the stream equals the whole reply."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import checkpoints
from support.chats import ARGUMENTS, CHAT, CLOCK, COMPLETE, HELLO, WEATHER, answer, completion, hermes
from support.scripted import scripted

FRAGMENTS = [
    *["<think>", "</think>", "<tool_call>", "</tool_call>"],
    *["<tool", "<", "\n", " ", "{", "}", '"', "\\", "龘🙂", "a b"],
    *[hermes(), hermes("clock", "{}"), hermes()[:30], hermes(arguments='"{}"'), '{"name": "weather"'],
]


@settings(max_examples=60)
@given(
    fragments=st.lists(st.sampled_from(FRAGMENTS), max_size=6),
    cuts=st.sets(st.integers(1, 120)),
    options=st.fixed_dictionaries(
        {},
        optional={
            "max_tokens": st.integers(1, 90),
            "stop": st.sampled_from(["🙂a", " b<", "days"]),
            "parallel_tool_calls": st.booleans(),
            "tools": st.just([WEATHER, CLOCK]),
        },
    ),
)
def test_streamed_equals_whole_for_any_grouping(actor, fragments, cuts, options):
    actor.say("".join(fragments), cuts)
    assert answer(actor, **options)["finish"] in ("stop", "length", "tool_calls")


def test_a_character_split_over_tokens(actor):
    actor.say("龘🙂")
    assert completion(actor) == ("龘🙂", "stop")
    assert completion(actor, max_tokens=5) == ("龘\ufffd", "length")


def test_a_prompt_that_ends_inside_a_character_is_not_repeated(actor):
    actor.say("ok")
    assert completion(actor, prompt=actor.encode("word 龘")[:-2]) == ("ok", "stop")


@pytest.mark.parametrize(
    ("script", "options", "expected"),
    [
        ("one two three", {}, ("one ", "stop")),
        ("one two three", {"include_stop_str_in_output": True}, ("one two thr", "stop")),
        ("one two tho", {}, ("one two tho", "stop")),
        ("one two th", {}, ("one two th", "stop")),
        ("one two three", {"max_tokens": 9}, ("one two t", "length")),
    ],
)
def test_the_start_of_a_stop_string_is_held_back(actor, script, options, expected):
    actor.say(script)
    assert completion(actor, stop=["two thr"], **options) == expected


def test_every_end_token_counts_and_ignore_eos_spares_the_callers(tiny_copy):
    checkpoints.edit_json(tiny_copy / "generation_config.json", eos_token_id=[2, 0])
    with scripted(tiny_copy) as server:
        server.say("a<|endoftext|>b<|im_end|>cd")
        assert completion(server) == ("a", "stop")
        assert completion(server, ignore_eos=True, stop_token_ids=server.encode("d")) == ("abc", "stop")


def test_a_token_with_no_spelling_breaks_nothing(actor):
    actor.say([*actor.encode("a"), 330, *actor.encode("b"), 2])
    assert completion(actor, logprobs=1) == ("ab", "stop")


def test_usage_comes_last_and_only_when_asked(actor):
    actor.say("hello")
    assert all(chunk["choices"] and "usage" not in chunk for chunk in actor.events(CHAT, {"messages": HELLO}))
    *chunks, last = actor.events(CHAT, {"messages": HELLO, "stream_options": {"include_usage": True}})
    assert all(chunk["choices"] and chunk["usage"] is None for chunk in chunks)
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 6)


def test_choices_are_independent_repeatable_and_each_end(actor):
    actor.say([])

    def choices():
        chunks = actor.events(COMPLETE, {"prompt": "x", "n": 3, "seed": 1, "return_token_ids": True})
        pieces = [chunk["choices"][0] for chunk in chunks]
        assert sorted(piece["index"] for piece in pieces if piece["finish_reason"]) == [0, 1, 2]
        return [tuple(t for piece in pieces if piece["index"] == i for t in piece["token_ids"]) for i in range(3)]

    assert len(set(first := choices())) == 3
    assert choices() == first


def test_logprobs_stay_strict_json(actor):
    body = {"prompt": "a b c", "echo": True, "logprobs": 5, "top_k": 1, "max_tokens": 1, "guided_choice": ["y"]}
    (chunk,) = actor.events(COMPLETE, body | {"return_tokens_as_token_ids": True})
    last = chunk["choices"][0]["logprobs"]["top_logprobs"][-1]
    assert sorted(last.values()) == [-9999] * 4 + [0]
    assert all(name.startswith("token_id:") for name in last)


def test_logit_bias_allowed_tokens_and_bad_words(actor):
    actor.say([])
    a, b = actor.encode("ab")
    assert completion(actor, logit_bias={str(a): 100}, max_tokens=3) == ("aaa", "length")
    assert completion(actor, allowed_token_ids=[a, b], bad_words=["a"], max_tokens=3) == ("bbb", "length")


def test_tokenize_and_detokenize(actor):
    found = actor.post("/tokenize", {"prompt": "é!", "return_token_strs": True}).json()
    assert (found["count"], found["max_model_len"], found["token_strs"][-1]) == (3, 1024, "!")
    assert actor.post("/detokenize", {"tokens": found["tokens"]}).json() == {"prompt": "é!"}


def prompt_of(server, **body):
    return server.started.intake.tokenizer.decode(server.post("/tokenize", body).json()["tokens"])


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_parts_give_the_prompt_that_a_string_gives(actor, role):
    def prompt(*texts):
        return prompt_of(actor, messages=[{"role": role, "content": [{"type": "text", "text": t} for t in texts]}])

    assert prompt("hi") == prompt_of(actor, messages=[{"role": role, "content": "hi"}])
    assert "\none\ntwo<|im_end|>" in prompt("one", "two")
    assert f"{role}\n<|im_end|>" in prompt("")


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_earlier_reasoning_reaches_the_template(actor, name):
    assert "<think>r</think>a" in prompt_of(actor, messages=[*HELLO, {"role": "assistant", "content": "a", name: "r"}])


def test_the_servers_own_nulls_are_accepted(actor):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
    messages = [*HELLO, {"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "9"}]
    actor.say("ok")
    assert answer(actor, messages=messages, stop=None, seed=None, tools=None, n=None)["content"] == "ok"
    assert ARGUMENTS in prompt_of(actor, messages=messages)


def test_a_template_that_writes_bos_gets_no_second_one(tiny_copy):
    from tokenizers import Tokenizer, processors

    from firstlight import LLM

    checkpoints.write_tokenizer(tiny_copy, template="{{ bos_token }}" + checkpoints.TEMPLATE)
    tokenizer = Tokenizer.from_file(str(tiny_copy / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)])
    tokenizer.save(str(tiny_copy / "tokenizer.json"))
    offline = LLM(tiny_copy).chat(HELLO, use_tqdm=False)[0].prompt_token_ids
    with scripted(tiny_copy) as server:
        online = server.post(CHAT, {"messages": HELLO, "max_tokens": 1, "return_token_ids": True}).json()
        assert server.post("/tokenize", {"prompt": "a"}).json()["tokens"][0] == 0
    assert offline == online["prompt_token_ids"]
    assert offline.count(0) == 1


def test_a_cache_salt_separates_cached_prompts(actor):
    def cached(**salt):
        usage = actor.post(COMPLETE, {"prompt": "salted " * 9, "max_tokens": 1, **salt}).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(), cached(cache_salt="a"), cached(cache_salt="a"), cached()] == [0, 0, 48, 48]
