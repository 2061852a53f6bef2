"""The fields of OpenAI, vLLM, llama.cpp, SGLang and Ollama that the chat and completions bodies do not declare.

Each is another name for a declared field, or is refused, or has no bearing on the answer.
"""

from typing import Any

from firstlight.errors import RequestError
from firstlight.server.replies import Json
from firstlight.server.verdicts import EVERYWHERE, refused, without_bearing

ALIASES = {
    "repeat_penalty": "repetition_penalty",
    **dict.fromkeys(("n_predict", "num_predict", "max_new_tokens"), "max_tokens"),
    "min_new_tokens": "min_tokens",
    "n_cmpl": "n",
    "sampling_seed": "seed",
    "no_stop_trim": "include_stop_str_in_output",
    **dict.fromkeys(("grammar", "ebnf"), "guided_grammar"),
    "regex": "guided_regex",
    **dict.fromkeys(("json_schema", "format"), "guided_json"),
    **dict.fromkeys(("reasoning_budget_tokens", "thinking_budget_tokens", "thinking_budget"), "thinking_token_budget"),
    "extra_key": "cache_salt",
}
SAMPLERS = "firstlight samples by temperature, top_k, top_p and min_p, with penalties"
LLAMA_CPP_SAMPLERS = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]
MARKERS = "the chat template and the server's parser flags decide how a reply is read"

VERDICTS = (
    EVERYWHERE
    # OpenAI
    | refused("functions", "send tools")
    | refused("function_call", "send tool_choice", "none")
    | refused("suffix", "put the model's infilling tokens in the prompt")
    | refused("audio", "this server writes only text")
    | refused("modalities", "this server writes only text", [], ["text"])
    | refused("web_search_options", "this server has no search", None)  # {} switches it on
    | refused("moderation", "this server has no moderation model")
    | refused("verbosity", "ask for a length in the system message", "medium")
    | without_bearing(
        """prediction service_tier safety_identifier store metadata
        prompt_cache_key prompt_cache_options prompt_cache_retention"""
    )
    # vLLM
    | refused("logits_processors vllm_xargs", "firstlight runs no plug-ins")
    | refused("watermarking", "firstlight has no watermark")
    | refused("return_weight_versions", "the weights never change")
    | refused("early_stopping", "beam search ends when no beam can displace one that has ended")
    | refused("structural_tag", "use response_format")
    | without_bearing(
        """spaces_between_special_tokens guided_decoding_backend routed_experts_prompt_start
        return_token_offsets mm_payload return_mm_kwargs"""
    )
    # llama.cpp
    | refused("typical_p tfs_z", SAMPLERS, 1)
    | refused("mirostat mirostat_mode dry_multiplier xtc_probability dynatemp_range top_a", SAMPLERS)
    | refused("top_n_sigma", SAMPLERS, -1, 0)
    | refused("adaptive_target", SAMPLERS, -1)
    | refused("min_keep", SAMPLERS, 0, 1)
    | refused("samplers", f"{SAMPLERS}, in one order", [], LLAMA_CPP_SAMPLERS)
    | refused("n_probs post_sampling_probs", "use logprobs")
    | refused("logit_bias_type", "logit_bias takes token ids", "input_ids")
    | refused("n_indent", "use stop")
    | refused("t_max_predict_ms", "use max_tokens", -1, 0)
    | refused("response_fields", "a reply always has all its fields")
    | refused("grammar_lazy", "use a structural_tag in response_format")
    | refused("lora lora_path", "give an adapter's name as the model")
    | refused("reasoning_format", MARKERS, "auto", "deepseek")
    | refused("parse_tool_calls separate_reasoning stream_reasoning", MARKERS, True)
    | refused("chat_format chat_parser generation_prompt preserved_tokens", MARKERS)
    | refused("reasoning_budget_start_tag reasoning_budget_end_tag reasoning_budget_end_tags", MARKERS)
    | refused("reasoning_budget_message", "a budget ends the reasoning with its marker alone")
    # These only tune what is refused above.
    | without_bearing(
        """mirostat_tau mirostat_eta dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers
        xtc_threshold dynatemp_exponent adaptive_decay grammar_triggers"""
    )
    # These steer the server's own work. A prompt is never cut unasked, so there is nothing for n_keep to keep.
    | without_bearing(
        """n_keep n_discard n_cache_reuse id_slot backend_sampling reasoning_control
        verbose timings_per_token return_progress return_tokens sse_ping_interval"""
    )
    # SGLang
    | refused("stop_regex", "use stop")
    | refused("custom_logit_processor custom_params", "firstlight runs no plug-ins")
    | refused("return_hidden_states return_routed_experts", "a reply holds only tokens and their logprobs")
    | refused("session_params", "send the whole conversation")
    | without_bearing("rid")
    # Ollama
    | refused("raw template system images context", "put it in the prompt or the messages")
    | without_bearing("keep_alive num_ctx num_keep num_batch num_gpu num_thread main_gpu use_mmap")
)
COMPLETION_VERDICTS = (
    VERDICTS
    | refused(
        """tools documents top_logprobs chat_template_kwargs reasoning_effort reasoning thinking think enable_thinking
        add_generation_prompt continue_final_message return_prompt_text""",
        "it belongs to /v1/chat/completions",
    )
    | refused("tool_choice", "it belongs to /v1/chat/completions", "none", "auto")
)


def _put(fields: Json, name: str, value: Any, source: str) -> None:
    if value is None:
        return
    if fields.get(name) not in (None, value):
        raise RequestError(f"{source} sets {name}, to which the request gives another value. Keep one.", source)
    fields[name] = value


def _object(fields: Json, name: str) -> Json:
    """Takes it out of the fields."""
    if not isinstance(found := fields.pop(name, None), (dict, type(None))):
        raise RequestError(f"{name} must be an object.", name)
    return dict(found or {})


def respelled(given: Json) -> Json:
    fields = dict(given)
    for name, value in _object(fields, "options").items():  # Ollama's
        _put(fields, name, value, "options")
    for alias, name in ALIASES.items():
        value = fields.pop(alias, None)
        if alias in ("n_predict", "num_predict") and value in (-1, -2):
            fields["n_predict"] = -1
        elif name == "guided_json" and value in ("json", {}):
            _put(fields, name, {"type": "object"}, alias)
        elif value != "":
            _put(fields, name, value, alias)
    if (caches := fields.pop("cache_prompt", None)) is not None:
        _put(fields, "skip_reading_prefix_cache", not caches, "cache_prompt")
    return fields


def respelled_chat(given: Json) -> Json:
    """Every server has its own switch for reasoning."""
    fields = respelled(given)
    reasoning, thinking, think = _object(fields, "reasoning"), _object(fields, "thinking"), fields.pop("think", None)
    if (kind := thinking.get("type")) not in (None, "enabled", "adaptive", "disabled"):
        raise RequestError("The type of thinking must be enabled, adaptive or disabled.", "thinking")
    _put(fields, "reasoning_effort", reasoning.get("effort"), "reasoning")
    _put(fields, "reasoning_effort", think if isinstance(think, str) else None, "think")
    _put(fields, "thinking_token_budget", reasoning.get("max_tokens"), "reasoning")
    _put(fields, "thinking_token_budget", thinking.get("budget_tokens"), "thinking")
    _put(fields, "include_reasoning", False if reasoning.get("exclude") else None, "reasoning")
    variables = _object(fields, "chat_template_kwargs")
    for source, switch in {
        "enable_thinking": fields.pop("enable_thinking", None),
        "think": None if isinstance(think, str) else think,
        "reasoning": reasoning.get("enabled"),
        "thinking": kind and kind != "disabled",
    }.items():
        if not isinstance(switch, (bool, type(None))):
            raise RequestError(f"{source} must switch reasoning with true or false.", source)
        _put(variables, "enable_thinking", switch, source)
    return fields | {"chat_template_kwargs": variables or None}
