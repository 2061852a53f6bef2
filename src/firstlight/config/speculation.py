"""--speculative-config"""

from dataclasses import dataclass
from typing import Any

from firstlight.config.values import Parser, boolean, json_object, quantity, text, whole

NGRAM, DRAFT_MODEL, MTP = "ngram", "draft_model", "mtp"
EXPECTED = """an object such as '{"model": DRAFT, "num_speculative_tokens": 4}', or with "method": "mtp" or "ngram\""""
_NAMED_IN_MODELS = "eagle3", "eagle", "dflash", "dspark", "medusa"  # a draft's name gives these methods away
_OTHER_METHODS = *_NAMED_IN_MODELS, "mlp_speculator", "suffix", "custom_class", "extract_hidden_states"
_OTHER_KINDS = "parallel_drafting", "use_heterogeneous_vocab"  # switches that make a draft model something else
_PARSERS: dict[str, Parser] = {
    **dict.fromkeys(("method", "model", "revision", "quantization"), text),
    **dict.fromkeys(("num_speculative_tokens", "prompt_lookup_max", "prompt_lookup_min"), whole(1, 64)),
    **dict.fromkeys(_OTHER_KINDS, boolean),
    "max_model_len": quantity,
}
_IDLE_KEYS = """
attention_backend code_revision disable_by_batch_size disable_eagle_block_drop disable_logprobs disable_mqa_scorer
disable_padded_drafter_batch draft_load_config draft_model_config draft_parallel_config draft_sample_method
draft_tensor_parallel_size dspark_draft_topk enable_adaptive_verification enforce_eager index_share_for_mtp_iteration
kv_cache_dtype moe_backend num_speculative_tokens_per_batch_size rejection_sample_method speculative_token_tree
suffix_decoding_max_cached_requests suffix_decoding_max_spec_factor suffix_decoding_max_tree_depth
suffix_decoding_min_token_prob synthetic_acceptance_length synthetic_acceptance_rates use_local_argmax_reduction
"""


@dataclass(frozen=True)
class Speculation:
    num_speculative_tokens: int  # the most in one draft
    prompt_lookup_max: int  # the longest run of recent tokens to look for
    prompt_lookup_min: int
    method: str = NGRAM  # any but the three above is one that firstlight lacks
    model: str | None = None  # this and the next three describe a draft model
    revision: str | None = None
    quantization: str | None = None
    max_model_len: int | None = None
    without_effect: tuple[str, ...] = ()  # keys


def _parsed(key: str, value: Any) -> Any:
    try:
        return _PARSERS[key](value)
    except ValueError as error:
        raise ValueError(f"an object in which {key} is {error}") from error


def _method(given: dict[str, Any]) -> str:
    model = given.get("model", "").lower()
    method: str = given.get("method", "")
    if not method and model:
        implied = (name for name in _NAMED_IN_MODELS if name in model.rstrip("/").rpartition("/")[2])
        method = NGRAM if model == NGRAM else next(implied, DRAFT_MODEL)
    if method.endswith("_mtp"):  # vLLM has such a name for each family
        return MTP
    if method == DRAFT_MODEL and model:
        return next((key for key in _OTHER_KINDS if given.get(key)), DRAFT_MODEL)
    if method not in (NGRAM, "ngram_gpu", MTP, *_OTHER_METHODS):
        raise ValueError(EXPECTED)
    return method.removesuffix("_gpu")


def speculation(value: Any) -> Speculation:
    keys = {key: item for key, item in json_object(value).items() if item is not None}
    if unknown := keys.keys() - {*_PARSERS, *_IDLE_KEYS.split()}:
        raise ValueError(f"without {min(unknown)}: its keys are {', '.join(_PARSERS)}")
    for key in ("method", "model"):
        if str(keys.get(key)).strip("[']") == NGRAM:  # once spelled [ngram], which a command line reads as a list
            keys[key] = NGRAM
    given = {key: _parsed(key, item) for key, item in keys.items() if key in _PARSERS}
    method = _method(given)
    if method in (NGRAM, DRAFT_MODEL) and "num_speculative_tokens" not in given:
        raise ValueError(EXPECTED)
    longest = given.get("prompt_lookup_max", max(4, given.get("prompt_lookup_min", 1)))
    shortest = given.get("prompt_lookup_min", min(2, longest))
    if shortest > longest:
        raise ValueError("an object whose prompt_lookup_min is at most its prompt_lookup_max")
    of_a_draft = {key: given[key] for key in ("model", "revision", "quantization", "max_model_len") if key in given}
    idle = keys.keys() - given.keys()
    if method != DRAFT_MODEL:
        idle |= of_a_draft.keys() - ({"model"} if given.get("model") == NGRAM else set())
        of_a_draft = {}
    most = given.get("num_speculative_tokens", 1)
    return Speculation(most, longest, shortest, method, **of_a_draft, without_effect=tuple(sorted(idle)))
