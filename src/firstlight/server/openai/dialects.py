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
    # These steer that server's own work. No prompt is cut unasked here, so n_keep has nothing to keep.
    | without_bearing(
        """n_keep n_discard n_cache_reuse id_slot backend_sampling reasoning_control
        verbose timings_per_token return_progress return_tokens sse_ping_interval"""
    )
    # SGLang
    | refused("stop_regex", "use stop")
    | refused("custom_logit_processor custom_params", "firstlight runs no plug-ins")
    | refused(
        """return_hidden_states return_routed_experts return_meta_info return_sampling_mask sampling_logprobs_mode
        return_flat_raw_output_top_logprobs return_cached_tokens_details return_spec_tokens_details""",
        "a reply holds only tokens, their logprobs and their usage",
    )
    | refused("return_prompt_token_ids return_input_ids_in_sglext return_output_ids_in_sglext", "use return_token_ids")
    | refused("session_params", "send the whole conversation")
    | refused("input_ids", "send token ids as the prompt of /v1/completions")
    | refused("task", "give the template its variables in chat_template_kwargs")
    | refused("watermark", "firstlight has no watermark", {}, {"enabled": False})
    | refused("images_config max_dynamic_patch min_dynamic_patch", "the server's --mm-processor-kwargs sizes pictures")
    | refused("video_config use_audio_in_video", "this server takes no video")
    | refused("bootstrap_host bootstrap_port bootstrap_room", "firstlight does not transfer caches")
    | without_bearing(
        """rid custom_labels routed_experts_start_len return_flat_raw_top_logprobs_b64
        data_parallel_rank routed_dp_rank disagg_prefill_dp_rank disagg_local_prefill"""
    )
    # Ollama
    | refused("raw template system images context", "put it in the prompt or the messages")
    | refused("_debug_render_only", "use /tokenize, or return_prompt_text")
    # A prompt that is too long gets a 400 whatever truncate and shift say, so no answer hides a cut.
    | without_bearing(
        "keep_alive truncate shift num_ctx num_keep num_batch num_gpu num_thread main_gpu use_mmap draft_num_predict"
    )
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
    """Sets a field to what the request said under the name `source`, unless it says otherwise elsewhere."""
    if value is None:
        return
    if fields.get(name) not in (None, value):
        raise RequestError(f"{source} sets {name}, to which the request gives another value. Keep one.", source)
    fields[name] = value


def _pop_object(fields: Json, name: str) -> Json:
    if not isinstance(found := fields.pop(name, None), (dict, type(None))):
        raise RequestError(f"{name} must be an object.", name)
    return dict(found or {})


def _switch(value: Any, source: str) -> bool | None:
    if not isinstance(value, (bool, type(None))):
        raise RequestError(f"{source} must be true or false.", source.partition(".")[0])
    return value


def respelled(given: Json) -> Json:
    """The same request, with vLLM's names for other servers' fields."""
    fields = dict(given)
    for name, value in _pop_object(fields, "options").items():  # Ollama's
        _put(fields, name, value, "options")
    for alias, name in ALIASES.items():
        value = fields.pop(alias, None)
        if alias in ("n_predict", "num_predict") and value in (-1, -2):
            fields["n_predict"] = -1
        elif name == "guided_json" and value in ("json", {}):
            _put(fields, name, {"type": "object"}, alias)
        elif value != "":
            _put(fields, name, value, alias)
    if (caches := _switch(fields.pop("cache_prompt", None), "cache_prompt")) is not None:
        _put(fields, "skip_reading_prefix_cache", not caches, "cache_prompt")
    return fields


def respelled_chat(given: Json) -> Json:
    """Also gathers each server's own way to set reasoning."""
    fields = respelled(given)
    reasoning, thinking = _pop_object(fields, "reasoning"), _pop_object(fields, "thinking")
    think, variables = fields.pop("think", None), _pop_object(fields, "chat_template_kwargs")
    if isinstance(think, str):  # Ollama's is an effort or a switch
        _put(fields, "reasoning_effort", think, "think")
        think = None
    if (kind := thinking.pop("type", None)) not in (None, "enabled", "adaptive", "disabled"):
        raise RequestError("The type of thinking must be enabled, adaptive or disabled.", "thinking")
    for key in ("effort", "reasoning_effort"):
        _put(fields, "reasoning_effort", reasoning.pop(key, None), "reasoning")
    _put(fields, "thinking_token_budget", reasoning.pop("max_tokens", None), "reasoning")
    _put(fields, "thinking_token_budget", thinking.pop("budget_tokens", None), "thinking")
    if _switch(reasoning.pop("exclude", None), "reasoning.exclude") or thinking.pop("display", None) == "omitted":
        _put(fields, "include_reasoning", False, "reasoning")
    for source, switch in {
        "enable_thinking": fields.pop("enable_thinking", None),
        "think": think,
        "reasoning.enabled": reasoning.pop("enabled", None),
        "reasoning.enable": reasoning.pop("enable", None),
        "thinking": kind and kind != "disabled",
    }.items():
        _put(variables, "enable_thinking", _switch(switch, source), source.partition(".")[0])
    # What is left of the two objects is logged, like any unknown field.
    fields |= {f"reasoning.{key}": value for key, value in reasoning.items()}
    fields |= {f"thinking.{key}": value for key, value in thinking.items()}
    return fields | {"chat_template_kwargs": variables or None}
