"""Each field that vLLM 0.33 or an official SDK has on Responses and Messages is honoured, refused or has no bearing."""

import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsBase
from openai.types.responses.response_create_params import ResponseCreateParamsBase

from firstlight.config.resolve import resolve
from firstlight.engine.delta import Delta
from firstlight.errors import RequestError
from firstlight.server.anthropic.reply import Messages
from firstlight.server.responses.reply import Responses
from firstlight.server.service import Service
from firstlight.startup.start import start
from support.chats import HELLO

VLLM_BOTH = """model stream temperature top_p top_k tools tool_choice metadata cache_salt chat_template_kwargs
    watermarking mm_payload return_mm_kwargs vllm_xargs kv_transfer_params ec_transfer_params"""
VLLM = {
    Messages: f"{VLLM_BOTH} messages max_tokens output_config thinking stop_sequences system",
    Responses: f"""{VLLM_BOTH} background include input instructions max_output_tokens max_tool_calls logit_bias
        parallel_tool_calls previous_response_id prompt reasoning include_reasoning service_tier store text top_logprobs
        min_p truncation user skip_special_tokens spaces_between_special_tokens include_stop_str_in_output
        presence_penalty frequency_penalty prompt_cache_key prompt_cache_options prompt_cache_retention
        safety_identifier request_id session_id media_io_kwargs mm_processor_kwargs priority enable_response_messages
        previous_input_messages structured_outputs repetition_penalty seed stop stop_token_ids ignore_eos""",
}
SDK = {Messages: MessageCreateParamsBase, Responses: ResponseCreateParamsBase}
SCHEMA = {"type": "object"}
BASE = {
    Messages: {"messages": HELLO, "max_tokens": 9, "tools": [{"name": "a", "input_schema": SCHEMA}]},
    Responses: {"input": "hi", "tools": [{"type": "function", "name": "a"}]},
}
# With a value that changes the engine's request, or the reply.
HONOURED_BY_BOTH = {
    "stream": True,
    "temperature": 0.25,
    "top_p": 0.25,
    "top_k": 3,
    "min_p": 0.25,
    "seed": 1,
    "presence_penalty": 1,
    "frequency_penalty": 1,
    "repetition_penalty": 1.5,
    "logit_bias": {"5": 1},
    "stop": "x",
    "stop_token_ids": [5],
    "ignore_eos": True,
    "include_stop_str_in_output": True,
    "skip_special_tokens": False,
    "include_reasoning": False,
    "priority": 1,
    "cache_salt": "a",
    "structured_outputs": {"choice": ["a"]},
    "chat_template_kwargs": {"enable_thinking": False},
    "tools": [],
}
HONOURED = {
    Messages: {
        "messages": [{"role": "user", "content": "ho"}],
        "max_tokens": 3,
        "system": "S",
        "stop_sequences": ["x"],
        "thinking": {"type": "disabled"},
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "tool_choice": {"type": "none"},
    },
    Responses: {
        "input": "ho",
        "instructions": "S",
        "max_output_tokens": 3,
        "include": ["message.output_text.logprobs"],
        "top_logprobs": 2,
        "parallel_tool_calls": False,
        "reasoning": {"effort": "none"},
        "text": {"format": {"type": "json_object"}},
        "tool_choice": "none",
        "prompt_cache_options": {"prewarm": True},
    },
}
# These show only with a history or a long prompt, and have tests of their own. Here, each gets a value that is wrong.
CHECKED = {
    Messages: {"model": "other", "context_management": {"edits": [{"type": "x"}]}, "thread": {"type": "continue"}},
    Responses: {"model": "other", "context_management": 1, "previous_response_id": "x", "store": [], "truncation": "x"},
}
REFUSED_BY_BOTH = """watermarking vllm_xargs kv_transfer_params ec_transfer_params media_io_kwargs mm_processor_kwargs
    n best_of echo logprobs prompt_logprobs return_token_ids use_beam_search"""
REFUSED = {
    Messages: "container compaction top_logprobs",
    Responses: "background conversation prompt moderation enable_response_messages previous_input_messages messages",
}
NO_BEARING_ON_BOTH = """metadata service_tier user request_id session_id mm_payload return_mm_kwargs
    spaces_between_special_tokens"""
NO_BEARING = {
    Messages: """cache_control diagnostics inference_geo speed user_profile_id workspace_id betas billing_policy
        fallbacks fallback_credit_token server_timeout_minutes resumption""",
    Responses: """safety_identifier prompt_cache_key prompt_cache_retention max_tool_calls stream_options
        client_metadata access_programs storage_routing background_options image""",
}
LEFT_OUT = {Messages: {"mcp_servers": [{"name": "a"}]}, Responses: {}}

pytestmark = pytest.mark.parametrize("api", [Messages, Responses])


@pytest.fixture(scope="module")
def service(tiny):
    started = start(resolve({"model": tiny, "max_model_len": 512, "scheduling_policy": "priority"}))
    return Service(started.plan.settings, started.intake, None)


@pytest.fixture
def outcome(service, api):
    def of(**fields):
        (request,) = (exchange := api(service, BASE[api] | fields, "id")).requests
        reply = exchange.reply([Delta(request, 0, "<think>a</think>b", [5], finish_reason="stop")])
        kinds = [block["type"] for block in reply.get("content") or reply.get("output", [])]
        own = request.prompt, request.params, request.priority, request.stream, request.grammars is None
        return *own, exchange.parser_config, kinds

    return of


def test_the_lists_cover_vllm_and_the_sdk(api):
    listed = f"{REFUSED_BY_BOTH} {REFUSED[api]} {NO_BEARING_ON_BOTH} {NO_BEARING[api]}".split()
    known = {*listed, *HONOURED_BY_BOTH, *HONOURED[api], *CHECKED[api], *LEFT_OUT[api]}
    assert {*VLLM[api].split(), *SDK[api].__annotations__} - known == set()


def test_honoured_fields_change_the_outcome(api, outcome):
    plain = outcome()
    assert [
        name for name, value in (HONOURED_BY_BOTH | HONOURED[api]).items() if outcome(**{name: value}) == plain
    ] == []


def test_refusals_name_their_field(api, outcome):
    for name, value in (dict.fromkeys(f"{REFUSED_BY_BOTH} {REFUSED[api]}".split(), 2) | CHECKED[api]).items():
        with pytest.raises(RequestError) as caught:
            outcome(**{name: value})
        assert caught.value.param == name
        assert name in CHECKED[api] or str(caught.value).startswith(f"{name} is not supported: ")


def test_the_rest_change_nothing_and_only_the_unknown_are_logged(api, outcome, caplog):
    plain = outcome()
    assert (
        outcome(**dict.fromkeys(f"{NO_BEARING_ON_BOTH} {NO_BEARING[api]}".split(), "a") | {"metadata": {"a": "b"}})
        == plain
    )
    assert outcome(**dict.fromkeys(REFUSED[api].split(), False), n=1, logprobs=False) == plain
    assert caplog.text == ""
    unknown = {f"{api.__name__}_flavour": "mint"} | LEFT_OUT[api]
    assert outcome(**unknown) == outcome(**unknown) == plain
    assert [caplog.text.count(name) for name in unknown] == [1] * len(unknown)
