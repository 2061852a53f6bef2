"""vLLM's flags whose treatment depends on their value, or on one another. Each rule rewrites the named values."""

import re
from collections.abc import Iterator
from typing import Any

from firstlight.config import values
from firstlight.config.pooler_config import TASKS
from firstlight.errors import Cause, StartError

Named = dict[str, Any]
OTHER_LOADERS = ["mistral", "runai_streamer_sharded", "sharded_state", "tensorizer", "npcache", "pt", "ipc_cache"]
OTHER_LOADERS += ["model_share", "modelexpress"]
SMALL_CACHES = re.compile(r"fp8_e5m2|(nv|mx)?fp4\w*|int4\w*|turboquant\w*")  # none is finer than E4M3
SCALED_CACHES = re.compile(r"(int8|fp8)_per_token_head")  # these are
# For docs/vllm-compatibility.md.
DESCRIPTIONS = {
    "--load-format": f"With {', '.join(OTHER_LOADERS)}, the checkpoint's usual safetensors files are read.",
    "--data-parallel-rank, --data-parallel-external-lb": "This server runs one replica, for your own load balancer.",
    "--data-parallel-size-local": "Without Ray, this server runs that many replicas.",
    "--data-parallel-backend": "ray is read as `--distributed-executor-backend ray`.",
    "--kv-cache-dtype": "`fp8_e5m2`, the 4-bit types and TurboQuant's get the FP8 cache, in E4M3. "
    "The 8-bit types with a scale for each token and head get the 16-bit one.",
    "--kv-cache-dtype-skip-layers": "Every layer's cache stays in 16 bits.",
    "--quantization-config": "Harmless for activations, which stay in 16 bits. Refused if it names weights.",
    "--kv-transfer-config": "Each server computes its own cache, so `kv_transfer_params` gets an error. "
    "Refused if it exports hidden states.",
    "--structured-outputs-config, --reasoning-config": "`reasoning_parser` is honoured. `enable_in_reasoning` and "
    "`disable_additional_properties` are refused, and the other keys are harmless.",
}
JSON_FLAGS = ("structured-outputs-config", "reasoning-config", "quantization-config", "kv-transfer-config")


def _refused(flag: str, reason: str) -> StartError:
    return StartError(Cause.BAD_ARGUMENT, f"--{flag} is not supported. {reason}", f"drop --{flag}")


def _is_on(value: Any) -> bool:
    return values.BOOLEANS.get(str(value).lower(), value is not None)


def _loading(named: Named) -> Iterator[str]:
    if (loader := str(named.get("load-format")).lower()) in OTHER_LOADERS:
        del named["load-format"]
        yield f"There is no loader {loader} here, so the checkpoint's usual safetensors files are read."


def _replicas(named: Named) -> Iterator[str]:
    """vLLM's replicas may share experts across servers. firstlight's are whole, so each server can run just its own."""
    if str(named.get("data-parallel-backend")).lower() == "ray":
        named["distributed-executor-backend"] = named.pop("data-parallel-backend")
    is_one = "data-parallel-rank" in named or _is_on(named.get("data-parallel-external-lb"))
    local = "1" if is_one else str(named.get("data-parallel-size-local", ""))
    total = str(named.get("data-parallel-size", 1))
    if str(named.get("distributed-executor-backend")).lower() == "ray" or not (local.isdigit() and total.isdigit()):
        return
    if 0 < int(local) < int(total):
        named["data-parallel-size"] = local
        yield f"This server runs {local} of the {total} replicas, and sends no requests to the others."


def _cache(named: Named) -> Iterator[str]:
    kind, skipped = str(named.get("kv-cache-dtype")).lower(), named.pop("kv-cache-dtype-skip-layers", None)
    if SCALED_CACHES.fullmatch(kind):
        del named["kv-cache-dtype"]
        yield f"There is no {kind} cache here, so it stays in 16 bits. --kv-cache-dtype fp8 halves it."
    elif skipped and ("fp8" in kind or SMALL_CACHES.fullmatch(kind)):
        del named["kv-cache-dtype"]
        yield "--kv-cache-dtype-skip-layers cannot single out layers here, so the whole cache stays in 16 bits."
    elif SMALL_CACHES.fullmatch(kind):
        named["kv-cache-dtype"] = "fp8"
        yield f"There is no {kind} cache here, so it is in FP8 (E4M3), the smallest that there is."
    if "HiddenStates" in str(named.get("kv-transfer-config", {}).get("kv_connector")):
        raise _refused("kv-transfer-config", "firstlight does not export hidden states.")


def _names_weights(key: str, value: Any) -> bool:
    if key in ("linear", "moe") and isinstance(value, dict):
        return any(item is not None for name, item in value.items() if name != "activation")
    return bool(value)


def _rounding(named: Named) -> None:
    if any(_names_weights(*item) for item in named.get("quantization-config", {}).items()):
        raise _refused("quantization-config", "While loading, firstlight can only apply --quantization fp8.")


def _replies(named: Named) -> None:
    for flag in ("structured-outputs-config", "reasoning-config"):
        keys = named.get(flag, {})
        for key in ("enable_in_reasoning", "disable_additional_properties"):
            if _is_on(keys.get(key)):
                raise _refused(f"{flag}.{key}", "It would change replies in a way that firstlight does not offer.")
        if parser := keys.pop("reasoning_parser", None):
            named.setdefault("reasoning-parser", parser)
            if not any(keys.values()):
                del named[flag]


def _task(named: Named) -> None:
    if (task := str(named.get("runner")).lower()) in TASKS:
        named["runner"] = "pooling"
        named.setdefault("convert", TASKS[task])


def adapt(named: Named) -> list[str]:
    """Returns notices. The values of JSON_FLAGS must be objects already."""
    _task(named)
    _rounding(named)
    _replies(named)
    return [*_loading(named), *_replicas(named), *_cache(named)]
