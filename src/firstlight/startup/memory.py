"""Fits weights, activations and the KV cache into the memory that there is, and settles the context length."""

import itertools
from dataclasses import dataclass

from firstlight.backends.backend import Capacity, Footprint, Target
from firstlight.backends.cpu.screen import screen_bytes, screened_layer
from firstlight.config.settings import Settings
from firstlight.console import size_text
from firstlight.errors import Cause, StartError
from firstlight.ir.ops import BLOCK_TOKENS, Experts, Program
from firstlight.models.model import Model
from firstlight.models.sharding import Shard
from firstlight.scheduler.scheduler import blocks_for
from firstlight.startup.devices import Devices, MemoryBudget

CPU_STEP_TOKENS = 512  # enough rows to be bound by arithmetic, few enough to keep other streams flowing
GPU_STEP_TOKENS = 8192
SCORING_ROWS = 64  # logit rows in a step beyond one a sequence, for prompt logprobs
HOST_RESERVE = 128 << 20  # the tokenizer, the server and requests
GPU_RESERVE = 1 << 30  # the CUDA context, libraries' workspaces and graphs
CUDA_CONTEXT = 512 << 20  # the part of that reserve which is gone before anything can be measured
MOST_GRAPH_ROWS = 256
LARGE_CACHE = 8 << 30  # by default a CPU's cache stops here, unless one context needs more


@dataclass(frozen=True)
class Usage:
    """One rank's memory, in bytes."""

    budget: MemoryBudget
    weights: int
    working: int  # activations and everything else
    block: int

    @property
    def left(self) -> int:
        return self.budget.size - self.weights - self.working


@dataclass(frozen=True)
class MemoryPlan:
    context: int
    capacity: Capacity
    fullest: Usage  # of the rank that limits the cache

    @property
    def cache_bytes(self) -> int:
        return self.capacity.blocks * self.fullest.block

    @property
    def cache_tokens(self) -> int:
        return self.capacity.blocks * BLOCK_TOKENS


def _buffer_bytes(program: Program, target: Target, tokens: int, selected: int) -> int:
    scratch = max((op.scratch_per_row for op in program.ops if isinstance(op, Experts)), default=0)
    return tokens * scratch + sum(
        (selected if buffer.selected else tokens) * buffer.width * (4 if buffer.wide else target.float_bytes)
        for buffer in program.buffers
    )


def _usage(model: Model, shard: Shard, target: Target, budget: MemoryBudget, step: Capacity) -> Usage:
    program = model.program_of(shard)
    working = _buffer_bytes(program, target, step.tokens, step.selected)
    working += HOST_RESERVE if target.device == "cpu" else GPU_RESERVE
    working += screen_bytes(screened_layer(program)) if target.backend == "cpu" else 0
    if tower := model.tower_of(shard):
        largest = tower.capacity(step.context)
        working += _buffer_bytes(tower.program, target, largest.tokens, largest.selected)
        working += largest.blocks * target.block_bytes(tower.program)
    weights = sum(item.weight_bytes(target.float_bytes) for item in model.programs_of(shard))
    return Usage(budget, weights, working, target.block_bytes(program))


def _measured(usage: Usage, footprint: Footprint) -> Usage:
    size = min(usage.budget.size, footprint.used + footprint.free + CUDA_CONTEXT)
    working = max(0, footprint.used - usage.weights) + GPU_RESERVE
    return Usage(MemoryBudget(size, usage.budget.source), usage.weights, working, usage.block)


def _more_memory(settings: Settings, target: Target) -> str:
    if target.device == "cpu":
        return "or free some memory, or raise this process's limit"
    higher = "raise --gpu-memory-utilization, or " if settings.gpu_memory_utilization < 0.95 else ""
    return f"or {higher}spread the model over more GPUs with --tensor-parallel-size"


def _out_of_memory(settings: Settings, target: Target, usage: Usage, cache: int, fix: str) -> StartError:
    parts = {"weights": usage.weights, "working memory": usage.working, "the KV cache": cache}
    needs = ", ".join(f"{size_text(size)} for {name}" for name, size in parts.items())
    message = f"The model needs {needs}, but only {size_text(usage.budget.size)} are available {usage.budget.source}."
    cause = Cause.HOST_OUT_OF_MEMORY if target.device == "cpu" else Cause.GPU_OUT_OF_MEMORY
    return StartError(cause, message, fix, _more_memory(settings, target))


def _blocks(settings: Settings, target: Target, usage: Usage, context: int) -> int:
    asked = settings.kv_cache_memory_bytes or (settings.cpu_kv_cache_gib << 30 if target.device == "cpu" else 0)
    if usage.left < usage.block:
        fix = "choose a smaller or a quantized checkpoint"
        if usage.working > usage.weights:
            fix = "lower --max-num-batched-tokens, --max-num-seqs or any max_pixels, and keep chunked prefill on"
        raise _out_of_memory(settings, target, usage, usage.block, fix)
    if asked > usage.left:
        raise _out_of_memory(
            settings, target, usage, asked, f"pass --kv-cache-memory-bytes {usage.left >> 20}M or less"
        )
    if asked or target.device != "cpu":
        return (asked or usage.left) // usage.block
    return min(usage.left, max(blocks_for(context) * usage.block, min(usage.left // 2, LARGE_CACHE))) // usage.block


def _cache_too_small(settings: Settings, target: Target, plan: MemoryPlan, context: int) -> StartError:
    needed, usage = blocks_for(context) * plan.fullest.block, plan.fullest
    sized = settings.kv_cache_memory_bytes or settings.cpu_kv_cache_gib
    limit = "was given" if sized else f"has, beside {size_text(usage.weights)} of weights {usage.budget.source},"
    message = (
        f"A context of {context:,} tokens needs a KV cache of {size_text(needed)}, but the cache {limit} "
        f"{size_text(plan.cache_bytes)}: enough for {plan.cache_tokens:,} tokens."
    )
    shorter = [f"pass --max-model-len {plan.cache_tokens}, or drop the flag"] if plan.cache_tokens else []
    larger = f"{'or ' * len(shorter)}pass --kv-cache-memory-bytes {-(-needed >> 20)}M"
    return StartError(Cause.KV_CACHE_TOO_SMALL, message, *shorter, larger if sized else _more_memory(settings, target))


def fit_memory(
    settings: Settings,
    model: Model,
    shards: list[Shard],
    devices: Devices,
    measured: list[Footprint] | None = None,
) -> MemoryPlan:
    """All ranks get the number of blocks that the fullest one can hold."""
    target, context = devices.target, settings.max_model_len or model.spec.rotary.max_positions
    tokens = settings.max_num_batched_tokens or (CPU_STEP_TOKENS if target.device == "cpu" else GPU_STEP_TOKENS)
    tokens = tokens if settings.enable_chunked_prefill else max(tokens, context)
    drafts = settings.speculative_config.num_speculative_tokens if settings.speculative_config else 0
    selected = min(tokens, settings.max_num_seqs * (1 + drafts) + SCORING_ROWS)
    step = Capacity(tokens, selected, 0, context)
    usages = [
        _usage(model, shard, target, budget, step) for shard, budget in zip(itertools.cycle(shards), devices.budgets)
    ]
    usages = list(map(_measured, usages, measured)) if measured else usages
    blocks, _, rank = min(
        (_blocks(settings, target, item, context), item.left, rank) for rank, item in enumerate(usages)
    )
    context, replays = min(context, blocks * BLOCK_TOKENS), target.device != "cpu" and not settings.enforce_eager
    graph_rows = min(settings.max_num_seqs, selected, MOST_GRAPH_ROWS) * replays
    plan = MemoryPlan(context, Capacity(tokens, selected, blocks, context, graph_rows), usages[rank])
    if blocks == 0 or plan.context < (settings.max_model_len or 0):
        raise _cache_too_small(settings, target, plan, settings.max_model_len or BLOCK_TOKENS)
    return plan
