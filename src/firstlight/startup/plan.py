"""The start plan: everything that is decided before a weight is read."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import Any

from firstlight.backends.backend import Footprint
from firstlight.backends.chains import slots_of
from firstlight.config.settings import Settings
from firstlight.console import listing
from firstlight.ir.ops import Program
from firstlight.ir.weights import Encoding, Matrix
from firstlight.models.model import Model, Source
from firstlight.models.sharding import Shard, all_shards
from firstlight.models.spec import read_spec
from firstlight.probing import selection
from firstlight.scheduler.scheduler import Limits
from firstlight.startup.context import check_context
from firstlight.startup.devices import Devices, choose_devices, preferred_attention, rank_count
from firstlight.startup.gpu_checks import FoundGpu
from firstlight.startup.memory import MemoryPlan, fit_memory

QUICK_PIXELS = 2_000_000


@dataclass(frozen=True)
class StartPlan:
    settings: Settings
    source: Source
    model: Model
    devices: Devices
    shards: list[Shard]
    memory: MemoryPlan
    notices: list[str]
    verdicts: list[selection.Verdict]  # none until the kernels are selected

    @property
    def kernels(self) -> dict[str, str]:
        return selection.chosen(self.verdicts, self.devices.target)

    @property
    def slots(self) -> list[str]:
        programs = self.model.programs_of(Shard())
        return list(dict.fromkeys(slot for program in programs for slot in slots_of(program, self.devices.target)))

    def weight_bytes(self, shard: Shard) -> int:
        return sum(item.weight_bytes(self.devices.target.float_bytes) for item in self.model.programs_of(shard))

    @property
    def limits(self) -> Limits:
        capacity, settings = self.memory.capacity, self.settings
        return Limits(
            capacity.tokens,
            settings.max_num_seqs,
            capacity.selected,
            capacity.blocks,
            settings.enable_prefix_caching,
            settings.enable_chunked_prefill,
        )


def _notices(settings: Settings, model: Model, devices: Devices, memory: MemoryPlan) -> list[str]:
    target, positions = devices.target, model.spec.rotary.max_positions
    notices = [
        f"The checkpoint's {name} weights are converted to {target.dtype}."
        for name in model.float_types - {target.dtype}
    ]
    if settings.without_effect:
        notices.append(f"Accepted, with no effect in firstlight: {', '.join(settings.without_effect)}.")
    if target.backend != "cpu" and target.device == "cpu" and settings.kernels == "auto":
        notices.append(
            f"{target.dtype} runs on PyTorch, which is slower than the native kernels. Drop --dtype for those."
        )
    if settings.attention_backend and (target.device == "cpu" or not preferred_attention(settings)):
        notices.append(
            f"There is no attention back end {settings.attention_backend} here; the table names the one in use."
        )
    if model.tower and target.device == "cpu" and (pixels := model.tower.vision.max_pixels) > QUICK_PIXELS:
        notices.append(
            f"Pictures keep up to {pixels:,} pixels, and a large one holds a CPU for minutes. "
            f"""To shrink them, pass --mm-processor-kwargs '{{"max_pixels": {QUICK_PIXELS // 2}}}'."""
        )
    if devices.crowded:
        notices.append("There are more ranks than cores, so they share cores, which is slow.")
    if model.widened:
        notices.append(
            f"Kept as floats, because a layer fused with them is stored otherwise: {listing(model.widened, 2)}."
        )
    if not settings.max_model_len and memory.context < positions:
        notices.append(f"The context is {memory.context:,} tokens, the longest that fits; the model has {positions:,}.")
    return notices


def weight_traits(programs: list[Program]) -> dict[str, Any]:
    """The fields of a Target that describe the model."""
    matrices = [item for program in programs for item in program.parts(Matrix) if item.encoding is Encoding.FP8]
    return {
        "grouped_scales": any(matrix.groups > 1 for matrix in matrices),
        "odd_heads": any(item.dim not in (64, 128, 256) for item in programs[0].cache_layers.values()),
        "ragged": any(matrix.outputs % 16 or matrix.inputs % 16 for matrix in matrices),
    }


def check_flags(settings: Settings, source: Source) -> tuple[list[Shard], list[str]]:
    """Check them against the config, before any other file. Returns one replica's shards, and notices."""
    spec = read_spec(source.config)
    notices = check_context(settings, source.config.text, spec)
    return all_shards(spec, settings.tensor_parallel_size, settings.pipeline_parallel_size), notices


def draft_plan(
    settings: Settings, source: Source, gpus: list[FoundGpu] | None = None, devices: Devices | None = None
) -> StartPlan:
    """All but the kernels. The devices are this machine's, unless `gpus` describes others or they are known already."""
    shards, notices = check_flags(settings, source)
    model = Model(source)
    programs = [program for shard in shards for program in model.programs_of(shard)]
    devices = devices or choose_devices(settings, rank_count(settings), model.float_types, gpus)
    devices = devices.with_fields(**weight_traits(programs))
    memory = fit_memory(settings, model, shards, devices)
    notices += _notices(settings, model, devices, memory)
    return StartPlan(settings, source, model, devices, shards, memory, notices, [])


def _judge_here(plan: StartPlan, ruled_out: list[selection.Verdict]) -> list[list[selection.Verdict]]:
    kinds = {target.kind: target for target in reversed(plan.devices.targets)}
    return [selection.judge(plan.slots, item, ruled_out, elsewhere=plan.devices.elsewhere) for item in kinds.values()]


def select_kernels(plan: StartPlan, judge: selection.JudgeEverywhere | None = None) -> StartPlan:
    verdicts = selection.agree(judge or partial(_judge_here, plan))
    selection.chosen(verdicts, plan.devices.target)
    return dataclasses.replace(plan, verdicts=verdicts)


def refit(plan: StartPlan, measured: list[Footprint]) -> StartPlan:
    """The plan, with what each rank really used in place of the estimate."""
    memory = fit_memory(plan.settings, plan.model, plan.shards, plan.devices, measured)
    return dataclasses.replace(plan, memory=memory)
