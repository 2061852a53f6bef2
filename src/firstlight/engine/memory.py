"""Fits weights, activations and the KV cache into the memory that there is, and settles the context length."""

from dataclasses import dataclass

from firstlight.config.settings import Settings
from firstlight.console import size_text
from firstlight.errors import Cause, StartError
from firstlight.kernels.backend import Capacity, Target
from firstlight.kernels.ops import BLOCK_TOKENS
from firstlight.models.model import Model
from firstlight.scheduler.scheduler import blocks_for

CPU_STEP_TOKENS = 512  # enough rows to be bound by arithmetic, few enough to keep other streams flowing
SCORING_ROWS = 64  # logit rows in a step beyond one a sequence, for prompt logprobs
HOST_RESERVE = 192 << 20  # the tokenizer, the server and requests
LARGE_CACHE = 8 << 30  # by default a CPU's cache stops here, unless one context needs more


@dataclass(frozen=True)
class Room:
    """The memory that one device offers."""

    size: int
    source: str  # completes "... are available"


@dataclass(frozen=True)
class MemoryPlan:
    context: int
    capacity: Capacity
    weights: int
    working: int  # activations and everything else
    cache: int
    room: Room


def fit_memory(settings: Settings, model: Model, target: Target, room: Room) -> MemoryPlan:
    program, longest = model.program, model.spec.rotary.max_positions
    context = settings.max_model_len or longest
    if context > longest:
        message = f"--max-model-len is {context:,}, but the model has {longest:,} positions."
        raise StartError(Cause.MAX_MODEL_LEN_TOO_LARGE, message, f"pass --max-model-len {longest}")
    tokens = settings.max_num_batched_tokens or CPU_STEP_TOKENS
    tokens = tokens if settings.enable_chunked_prefill else max(tokens, context)
    selected = min(tokens, settings.max_num_seqs + SCORING_ROWS)
    weights, block = program.weight_bytes(target.float_bytes), target.block_bytes(program)
    working = HOST_RESERVE + sum(
        (selected if item.selected else tokens) * item.width * (4 if item.wide else target.float_bytes)
        for item in program.buffers
    )
    left = room.size - weights - working
    if left < block:
        message = f"The model needs {size_text(weights + working)}, but {size_text(room.size)} are free {room.source}."
        raise StartError(Cause.HOST_OUT_OF_MEMORY, message)
    cache = settings.kv_cache_memory_bytes or min(left, max(blocks_for(context) * block, min(left // 2, LARGE_CACHE)))
    blocks = cache // block
    if blocks * BLOCK_TOKENS < context and (settings.max_model_len or not blocks):
        raise StartError(Cause.KV_CACHE_TOO_SMALL, f"The cache holds only {blocks * BLOCK_TOKENS:,} tokens.")
    context = min(context, blocks * BLOCK_TOKENS)
    return MemoryPlan(context, Capacity(tokens, selected, blocks), weights, working, blocks * block, room)
