"""An engine's gauges and counters, under vLLM's names."""

from collections.abc import Mapping

from firstlight.engine.core import Engine


def gauges(engine: Engine) -> dict[str, float]:
    scheduler = engine.scheduler
    used = scheduler.usage
    return {
        "num_requests_running": len(scheduler.running),
        "num_requests_waiting": engine.waiting,
        "kv_cache_usage_perc": used,
        "gpu_cache_usage_perc": used,  # its name in older dashboards
    }


def counters(engine: Engine) -> dict[str, float]:
    scheduler, stats = engine.scheduler, engine.stats
    return {
        "prompt_tokens": stats.prompt_tokens,
        "prompt_tokens_cached": stats.cached_tokens,
        "generation_tokens": stats.generation_tokens,
        "prefix_cache_queries": scheduler.prefix_queries,
        "prefix_cache_hits": scheduler.prefix_hits,
        **dict.fromkeys(("external_prefix_cache_queries", "external_prefix_cache_hits"), 0),  # there is no such cache
        "num_preemptions": scheduler.preemptions,
        "spec_decode_num_drafts": stats.drafts,
        "spec_decode_num_draft_tokens": stats.draft_tokens,
        "spec_decode_num_accepted_tokens": stats.accepted_tokens,
    }


def split_gauges(engine: Engine) -> dict[tuple[str, str], Mapping[str, float]]:
    """By name and label: the value for each of the label's values."""
    deferred = engine.adapters.waiting
    return {
        ("num_requests_waiting_by_reason", "reason"): {
            "capacity": max(0, engine.waiting - deferred),
            "deferred": deferred,
        },
        ("engine_sleep_state", "sleep_state"): {"awake": 1, "weights_offloaded": 0, "discard_all": 0},
    }


def split_counters(engine: Engine) -> dict[tuple[str, str], Mapping[str, float]]:
    stats = engine.stats
    return {
        ("request_success", "finished_reason"): stats.finished,
        ("prompt_tokens_by_source", "source"): {
            "local_compute": stats.prompt_tokens - stats.cached_tokens,
            "local_cache_hit": stats.cached_tokens,
            "external_kv_transfer": 0,
        },
        ("spec_decode_num_accepted_tokens_per_pos", "position"): {
            str(place): count for place, count in enumerate(stats.accepted_by_place)
        },
    }
