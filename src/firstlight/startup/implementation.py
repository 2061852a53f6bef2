"""Chooses between a family of ours and transformers, and sets aside the settings that transformers cannot honour."""

import dataclasses
from typing import NamedTuple

from firstlight.checkpoint.adapters import MERGE
from firstlight.config.settings import Settings
from firstlight.config.speculation import MTP
from firstlight.errors import Cause, StartError
from firstlight.fallback import library
from firstlight.fallback.model import FallbackModel, check_generates
from firstlight.fallback.recipe import Recipe
from firstlight.hardware import host
from firstlight.models.families import architecture_title, check_pools, has_family
from firstlight.models.model import Model, Source
from firstlight.models.served import ServedModel
from firstlight.startup.devices import Devices
from firstlight.startup.speculation import asks_for

BFLOAT16_INSTRUCTIONS = {"avx512_bf16", "amx_bf16", "bf16"}
COSTS = "it is slower, computes one sequence at a time and reuses no prefix"


class Choice(NamedTuple):
    settings: Settings  # those that hold
    model: ServedModel
    notices: list[str]


def _native(settings: Settings, source: Source) -> Model:
    return Model(dataclasses.replace(source, predicts=asks_for(settings, MTP)))


def _within_reach(settings: Settings) -> tuple[Settings, list[str]]:
    """These only affect speed and memory, so the start goes on without them."""
    if settings.batch_invariant:
        message = "Batch invariance was asked for, and a model that runs through transformers does not have it."
        raise StartError(Cause.BAD_ARGUMENT, message, "unset VLLM_BATCH_INVARIANT")
    if settings.enable_lora:
        message = "A model that runs through transformers takes no adapters."
        raise StartError(Cause.BAD_ARGUMENT, message, f"drop the LoRA flags, and for each adapter, {MERGE}")
    asked = {
        "tensor parallelism": settings.tensor_parallel_size > 1,
        "pipeline parallelism": settings.pipeline_parallel_size > 1,
        "speculation": settings.speculative_config is not None,
        "an FP8 cache": settings.kv_cache_dtype == "fp8",
        "a choice of attention back end": settings.attention_backend is not None,
    }
    within = dataclasses.replace(
        settings,
        model_impl="transformers",
        tensor_parallel_size=1,
        pipeline_parallel_size=1,
        speculative_config=None,
        kv_cache_dtype="auto" if settings.kv_cache_dtype == "fp8" else settings.kv_cache_dtype,
        attention_backend=None,
        enable_prefix_caching=False,
        enable_chunked_prefill=True,
    )
    lost = " or ".join(name for name, is_asked in asked.items() if is_asked)
    return within, [f"Through transformers, a model runs on one device and without {lost}."] if lost else []


def _fallback(settings: Settings, source: Source) -> Choice:
    check_generates(source.config)
    if not library.is_installed():
        what = architecture_title(source.config)
        message = f"firstlight has no file for this model's architecture ({what}), and transformers is not installed."
        raise StartError(Cause.ARCHITECTURE_UNSUPPORTED, message, library.INSTALL)
    within, notices = _within_reach(settings)
    library.title()
    from firstlight.fallback.survey import survey

    is_asked = settings.model_impl == "transformers"
    model = survey(Recipe(source, settings.trust_remote_code, by_type=is_asked), settings.max_model_len)
    reason = "as --model-impl asks" if is_asked else "since firstlight has no file for it"
    return Choice(
        within, model, [f"{model.network.architecture} runs through {model.library}, {reason}: {COSTS}.", *notices]
    )


def with_way_out(error: StartError, source: Source) -> StartError:
    """For a config key that a family refuses. transformers ignores some such keys, so this is the user's decision."""
    has_way_out = not (source.pooler or source.path.is_file()) and has_family(source.config)
    if error.cause is not Cause.ARCHITECTURE_UNSUPPORTED or not has_way_out:
        return error
    install = "" if library.is_installed() else f", after {library.INSTALL}"
    fix = f"or pass --model-impl transformers{install}, which is slower and ignores a setting that it does not know"
    return StartError(error.cause, error.message, *error.fixes, fix)


def _pooling(settings: Settings, source: Source) -> Choice:
    """Settings that are about generating are set aside."""
    check_pools(source.config)
    model, notices = Model(source), list[str]()
    assert model.head
    if settings.speculative_config or settings.model_impl == "transformers":
        notices.append("A model that pools runs natively, and without speculation.")
    if "AutoModel" in source.config.section("auto_map").values:
        notices.append(f"The checkpoint's own code is not run: it is served as a plain {model.network.architecture}.")
    if model.network.is_multimodal:
        notices.append("This model embeds and scores text only: a request with a picture gets a 400.")
    within = dataclasses.replace(settings, model_impl="native", speculative_config=None, enforce_eager=True)
    if model.head.needs_whole_prompts:
        within = dataclasses.replace(within, enable_prefix_caching=False, enable_chunked_prefill=False)
    return Choice(within, model, notices)


def choose_model(settings: Settings, source: Source) -> Choice:
    if source.pooler:
        return _pooling(settings, source)
    is_ours, notices = source.path.is_file() or has_family(source.config), list[str]()
    if not is_ours and settings.model_impl != "native":
        return _fallback(settings, source)
    obstacle = None
    if settings.model_impl == "transformers":  # published commands have this flag for models that we run
        try:
            if not source.path.is_file() and library.is_installed():
                return _fallback(settings, source)
            reason = "It reads no GGUF file here." if source.path.is_file() else f"It needs {library.INSTALL}."
        except StartError as error:
            obstacle, reason = error, error.message
        notices.append(f"The model runs natively, in spite of --model-impl transformers. {reason}")
    try:
        return Choice(dataclasses.replace(settings, model_impl="native"), _native(settings, source), notices)
    except StartError as error:
        raise obstacle or with_way_out(error, source) from None


def with_compute_type(settings: Settings, model: ServedModel, devices: Devices) -> Devices:
    """On a CPU with no instructions for bfloat16, PyTorch multiplies float32 several times faster."""
    if not isinstance(model, FallbackModel) or settings.dtype != "auto" or devices.target.device != "cpu":
        return devices
    facts = host.cpu_facts()
    is_quick = BFLOAT16_INSTRUCTIONS & set((facts.get("flags") or facts.get("Features", "")).split())
    has_room = 4 * model.sizes.parameters <= min(budget.size for budget in devices.budgets) // 2
    in_float32 = has_room and (model.float_types == {"float32"} or not is_quick)
    return devices.with_fields(dtype="float32" if in_float32 else "bfloat16")
