"""The request fields that other servers know, each with a value to try, and what must come of it here."""

import uuid

from support.chats import HELLO, WEATHER

_VLLM = """model frequency_penalty logit_bias logprobs max_tokens n presence_penalty response_format seed stop
    stream stream_options temperature top_p user thinking_token_budget use_beam_search top_k min_p
    repetition_penalty watermarking length_penalty stop_token_ids include_stop_str_in_output ignore_eos
    min_tokens skip_special_tokens spaces_between_special_tokens truncate_prompt_tokens truncation_side
    prompt_logprobs logprob_token_ids allowed_token_ids bad_words echo add_special_tokens structured_outputs
    priority request_id session_id return_tokens_as_token_ids return_token_ids return_weight_versions
    routed_experts_prompt_start return_token_offsets mm_payload return_mm_kwargs cache_salt kv_transfer_params
    ec_transfer_params vllm_xargs repetition_detection stream_interval best_of guided_json guided_regex
    guided_choice guided_grammar guided_whitespace_pattern guided_decoding_backend logits_processors
    early_stopping"""  # 0.33's, and then those of earlier releases
_LLAMA_CPP = """verbose timings_per_token cache_prompt return_tokens return_progress sse_ping_interval n_predict
    max_completion_tokens n_indent n_keep n_discard n_cmpl n_cache_reuse t_max_predict_ms response_fields
    top_n_sigma xtc_probability xtc_threshold typical_p dynatemp_range dynatemp_exponent repeat_last_n
    repeat_penalty dry_multiplier dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers mirostat
    mirostat_mode mirostat_tau mirostat_eta adaptive_target adaptive_decay n_probs min_keep backend_sampling
    post_sampling_probs lora json_schema grammar grammar_lazy grammar_triggers chat_format reasoning_format
    generation_prompt parse_tool_calls chat_parser preserved_tokens reasoning_control reasoning_budget_tokens
    thinking_budget_tokens reasoning_budget_start_tag reasoning_budget_end_tag reasoning_budget_end_tags
    reasoning_budget_message samplers id_slot logit_bias_type tfs_z"""
_SGLANG = """regex ebnf no_stop_trim stop_regex lora_path session_params separate_reasoning stream_reasoning rid
    extra_key custom_logit_processor custom_params return_hidden_states return_routed_experts max_new_tokens
    min_new_tokens sampling_seed watermark input_ids task images_config video_config max_dynamic_patch
    min_dynamic_patch use_audio_in_video return_meta_info return_sampling_mask sampling_logprobs_mode
    return_flat_raw_output_top_logprobs return_flat_raw_top_logprobs_b64 return_cached_tokens_details
    return_spec_tokens_details return_prompt_token_ids return_input_ids_in_sglext return_output_ids_in_sglext
    routed_experts_start_len custom_labels bootstrap_host bootstrap_port bootstrap_room data_parallel_rank
    routed_dp_rank disagg_prefill_dp_rank disagg_local_prefill"""
_OLLAMA = """options format num_predict keep_alive raw template system images context truncate shift
    _debug_render_only num_keep num_ctx num_batch num_gpu main_gpu use_mmap num_thread draft_num_predict"""
_CHAT = """messages top_logprobs tools tool_choice reasoning_effort include_reasoning parallel_tool_calls
    documents add_generation_prompt continue_final_message chat_template chat_template_kwargs media_io_kwargs
    mm_processor_kwargs return_prompt_text think thinking reasoning enable_thinking thinking_budget"""
_SHARED = f"{_VLLM} {_LLAMA_CPP} {_SGLANG} {_OLLAMA}".split()
CHAT_FIELDS = {*_SHARED, *_CHAT.split()}
COMPLETION_FIELDS = {*_SHARED, "prompt", "suffix", "prompt_embeds"}
SAMPLING_KEYWORDS = """n presence_penalty frequency_penalty repetition_penalty temperature watermarking top_p
    top_k min_p seed stop stop_token_ids ignore_eos max_tokens min_tokens logprobs prompt_logprobs
    prompt_logprob_token_ids prompt_logprob_start logprob_token_ids flat_logprobs detokenize skip_special_tokens
    spaces_between_special_tokens include_stop_str_in_output output_kind stream_interval skip_clone
    output_text_buffer_length structured_outputs logit_bias allowed_token_ids extra_args bad_words
    skip_reading_prefix_cache thinking_token_budget repetition_detection routed_experts_prompt_start
    trace_decode_token_ids""".split()  # noqa: SIM905

# In the tiny model's tokenizer:
END, START, LETTER_A, LETTER_B, SPACE = 2, 1, 67, 68, 223
SAYS_A, ENDS = {"allowed_token_ids": [LETTER_A]}, {"logit_bias": {END: 100}}
HOT, STREAM, BEAMS = {"temperature": 2, "seed": 5}, {"stream": True}, {"use_beam_search": True, "n": 2}
WANDERS = HOT | {"max_tokens": 30, "allowed_token_ids": list(range(60, 80))}
THINKS = {"prompt": "<think>", "messages": [*HELLO, {"role": "assistant", "content": "<think>a"}]}
THINKS_ON = THINKS | {"continue_final_message": True}
OPEN_ENDED, ARRAY = (
    {"max_tokens": None, "repetition_detection": {"max_pattern_size": 1, "min_count": 20}},
    {"type": "array"},
)
TEXT, TOKENS = {"return_prompt_text": True}, {"return_token_ids": True}
LOGPROBS = {"logprobs": 1}
CALLS = {
    "tools": [
        {"type": "function", "function": {"name": "a", "parameters": {"type": "object", "additionalProperties": False}}}
    ]
}
CALLS_ON = CALLS | {"tool_choice": "required", "max_tokens": 80, "logit_bias": {14: 100, 93: 50}}  # for more commas

# By field: a value, and the other fields beside which that value must change the reply.
HONOURED = {
    "prompt": ("other", {}),
    "messages": ([{"role": "user", "content": "other"}], {}),
    **dict.fromkeys(
        ("max_tokens", "max_completion_tokens", "n_predict", "num_predict", "max_new_tokens"), (2, OPEN_ENDED | SAYS_A)
    ),
    **dict.fromkeys(("min_tokens", "min_new_tokens"), (2, ENDS)),
    **dict.fromkeys(("n", "n_cmpl"), (2, HOT)),
    "seed": (6, HOT),
    **dict.fromkeys(("repetition_penalty", "repeat_penalty", "presence_penalty", "frequency_penalty"), (2, WANDERS)),
    **dict.fromkeys(("include_stop_str_in_output", "no_stop_trim"), (True, SAYS_A | {"stop": "aa"})),
    **dict.fromkeys(("guided_regex", "regex"), ("x+", {})),
    **dict.fromkeys(("guided_grammar", "grammar", "ebnf"), ('root ::= "x" [0-9]+', {})),
    **dict.fromkeys(("guided_json", "json_schema", "format"), (ARRAY, {})),
    **dict.fromkeys(
        ("thinking_token_budget", "reasoning_budget_tokens", "thinking_budget_tokens", "thinking_budget"),
        (1, THINKS_ON),
    ),
    **dict.fromkeys(("cache_salt", "extra_key"), (lambda: uuid.uuid4().hex, {})),
    **dict.fromkeys(("enable_thinking", "think"), (False, TEXT)),
    "add_special_tokens": (True, {"add_special_tokens": False}),
    "cache_prompt": (False, {}),
    "temperature": (2, {"seed": 5}),
    "top_p": (0.01, HOT),
    "top_k": (1, HOT),
    "min_p": (0.99, HOT),
    "best_of": (8, HOT),
    "options": ({"num_predict": 2, "num_ctx": 4096}, OPEN_ENDED | SAYS_A),
    "repeat_last_n": (1, WANDERS | {"frequency_penalty": 2}),
    "logit_bias": ({LETTER_A: 100}, {}),
    "allowed_token_ids": ([LETTER_A], {}),
    "bad_words": (["a"], {"logit_bias": {LETTER_A: 100}}),
    "stop": ("aa", SAYS_A),
    "stop_token_ids": ([LETTER_A], SAYS_A),
    "ignore_eos": (True, ENDS),
    "skip_special_tokens": (False, {"allowed_token_ids": [START]}),
    "repetition_detection": ({"max_pattern_size": 1, "min_count": 2}, SAYS_A),
    "stream": (True, {}),
    "stream_options": ({"include_usage": True}, STREAM),
    "echo": (True, THINKS_ON),
    "truncate_prompt_tokens": (3, {}),
    "truncation_side": ("right", TOKENS | {"truncate_prompt_tokens": 3}),
    "logprobs": (1, {}),
    "top_logprobs": (2, LOGPROBS),
    "prompt_logprobs": (1, {}),
    "logprob_token_ids": ([100, 200], LOGPROBS),
    "return_tokens_as_token_ids": (True, LOGPROBS),
    "return_token_ids": (True, {}),
    "return_prompt_text": (True, {}),
    "request_id": ("mine", {}),
    "use_beam_search": (True, HOT | {"n": 2}),
    "length_penalty": (-20, BEAMS | {"stop": "ab", "allowed_token_ids": [LETTER_A, LETTER_B]}),
    "response_format": ({"type": "json_object"}, {}),
    "structured_outputs": ({"choice": ["yes"]}, {}),
    "guided_choice": (["yes"], {}),
    "guided_whitespace_pattern": (
        "\t",
        {"guided_json": ARRAY | {"items": {"type": "integer"}}, "logit_bias": {SPACE: 100}, "think": False},
    ),
    "tools": ([WEATHER], {}),
    "tool_choice": ("required", CALLS),
    "parallel_tool_calls": (False, CALLS_ON),
    "reasoning_effort": ("none", TEXT),
    "reasoning": ({"effort": "none"}, TEXT),
    "thinking": ({"type": "disabled"}, TEXT),
    "chat_template_kwargs": ({"enable_thinking": False}, TEXT),
    "documents": ([{"text": "The sky is blue."}], TEXT),
    "include_reasoning": (False, THINKS_ON | SAYS_A),
    "add_generation_prompt": (False, TEXT),
    "continue_final_message": (True, THINKS | TEXT),
}
# By field: a value that is refused, and one that asks for nothing.
REFUSED = {
    **dict.fromkeys(("watermarking", "return_weight_versions", "early_stopping", "post_sampling_probs"), (True, False)),
    **dict.fromkeys(("grammar_lazy", "return_hidden_states", "return_routed_experts", "raw"), (True, False)),
    **dict.fromkeys(("parse_tool_calls", "separate_reasoning", "stream_reasoning"), (False, True)),
    **dict.fromkeys(("kv_transfer_params", "ec_transfer_params", "vllm_xargs", "media_io_kwargs"), ({"a": 1}, {})),
    **dict.fromkeys(("mm_processor_kwargs", "custom_params", "session_params", "audio", "moderation"), ({"a": 1}, {})),
    **dict.fromkeys(("logits_processors", "response_fields", "lora", "preserved_tokens", "functions"), (["a"], [])),
    **dict.fromkeys(("reasoning_budget_end_tags", "images", "context", "samplers"), (["a"], [])),
    **dict.fromkeys(
        ("suffix", "prompt_embeds", "generation_prompt", "chat_parser", "stop_regex", "lora_path"), ("a", "")
    ),
    **dict.fromkeys(("reasoning_budget_start_tag", "reasoning_budget_end_tag", "reasoning_budget_message"), ("a", "")),
    **dict.fromkeys(("custom_logit_processor", "template", "system"), ("a", "")),
    **dict.fromkeys(("n_indent", "mirostat", "mirostat_mode", "n_probs", "chat_format", "priority"), (2, 0)),
    **dict.fromkeys(("xtc_probability", "dynatemp_range", "dry_multiplier"), (0.5, 0.0)),
    **dict.fromkeys(("typical_p", "tfs_z"), (0.5, 1.0)),
    **dict.fromkeys(("top_n_sigma", "adaptive_target", "t_max_predict_ms"), (1, -1)),
    **dict.fromkeys(("return_meta_info", "return_sampling_mask", "return_flat_raw_output_top_logprobs"), (True, False)),
    **dict.fromkeys(("return_cached_tokens_details", "return_spec_tokens_details"), (True, False)),
    **dict.fromkeys(("return_prompt_token_ids", "use_audio_in_video", "_debug_render_only"), (True, False)),
    **dict.fromkeys(("return_input_ids_in_sglext", "return_output_ids_in_sglext"), (True, False)),
    **dict.fromkeys(("images_config", "video_config"), ({"a": 1}, {})),
    **dict.fromkeys(("max_dynamic_patch", "min_dynamic_patch", "bootstrap_port", "bootstrap_room"), (2, None)),
    **dict.fromkeys(("task", "sampling_logprobs_mode", "bootstrap_host"), ("a", None)),
    "input_ids": ([LETTER_A], None),
    "watermark": ({"key": 1}, {"enabled": False}),
    "model": ("other", "m"),
    "chat_template": ("{{ messages }}", None),
    "min_keep": (5, 1),
    "reasoning_format": ("none", "auto"),
    "logit_bias_type": ("tokens", "input_ids"),
    "function_call": ("auto", "none"),
    "modalities": (["text", "audio"], ["text"]),
    "verbosity": ("low", "medium"),
    "web_search_options": ({}, None),
}
NO_BEARING = {
    **dict.fromkeys(("user", "session_id", "rid", "safety_identifier", "prompt_cache_key"), "someone"),
    **dict.fromkeys(("store", "return_token_offsets", "verbose", "timings_per_token", "return_tokens"), True),
    **dict.fromkeys(("return_progress", "backend_sampling", "reasoning_control"), True),
    **dict.fromkeys(("spaces_between_special_tokens", "return_mm_kwargs"), False),
    **dict.fromkeys(("routed_experts_prompt_start", "sse_ping_interval", "n_keep", "n_discard", "n_cache_reuse"), 3),
    **dict.fromkeys(("id_slot", "num_ctx", "keep_alive", "dry_allowed_length", "dry_penalty_last_n"), 3),
    **dict.fromkeys(("xtc_threshold", "dynatemp_exponent", "mirostat_tau", "mirostat_eta", "adaptive_decay"), 0.3),
    **dict.fromkeys(("truncate", "shift", "use_mmap", "return_flat_raw_top_logprobs_b64"), True),
    **dict.fromkeys(("num_keep", "num_batch", "num_gpu", "main_gpu", "num_thread", "draft_num_predict"), 3),
    **dict.fromkeys(("routed_experts_start_len", "data_parallel_rank", "routed_dp_rank", "disagg_prefill_dp_rank"), 1),
    "disagg_local_prefill": True,
    "custom_labels": {"a": "b"},
    "dry_base": 2,
    "dry_sequence_breakers": ["\n"],
    "grammar_triggers": [{"type": 1, "value": "a"}],
    "mm_payload": "none",
    "guided_decoding_backend": "outlines",
    "metadata": {"a": "b"},
    "prediction": {"type": "content", "content": "a"},
    "prompt_cache_options": {"mode": "implicit"},
    "prompt_cache_retention": "24h",
    "service_tier": "flex",
}
