"""The start plan: everything that is decided before a weight is read."""

import dataclasses
from dataclasses import dataclass

from firstlight.config.settings import Settings
from firstlight.console import listing
from firstlight.engine.context import check_context
from firstlight.engine.devices import Devices, choose_devices
from firstlight.engine.memory import MemoryPlan, fit_memory
from firstlight.hardware.gpu_catalogue import GpuModel
from firstlight.kernels import selection
from firstlight.kernels.weights import Matrix
from firstlight.models.model import Model, Source
from firstlight.models.sharding import Shard, all_shards
from firstlight.models.spec import read_spec
from firstlight.scheduler.scheduler import Limits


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
    if model.widened:
        notices.append(
            f"Kept as floats, because a layer fused with them is stored otherwise: {listing(model.widened, 2)}."
        )
    if not settings.max_model_len and memory.context < positions:
        notices.append(f"The context is {memory.context:,} tokens, the longest that fits; the model has {positions:,}.")
    return notices


def draft_plan(settings: Settings, source: Source, gpus: list[GpuModel] | None = None) -> StartPlan:
    """All but the kernels: the part that takes no time. Flags are checked against the config before any other file."""
    spec = read_spec(source.config)
    notices = check_context(settings, source.config, spec)
    shards = all_shards(spec, settings.tensor_parallel_size, settings.pipeline_parallel_size)
    model = Model(source)
    grouped_scales = any(matrix.groups > 1 for matrix in model.program.parts(Matrix))
    devices = choose_devices(settings, model.float_types, grouped_scales, gpus)
    memory = fit_memory(settings, [model.program_of(shard) for shard in shards], devices, spec.rotary.max_positions)
    notices += _notices(settings, model, devices, memory)
    return StartPlan(settings, source, model, devices, shards, memory, notices, [])


def select_kernels(plan: StartPlan) -> StartPlan:
    verdicts = selection.judge(plan.model.program.slots, plan.devices.target, elsewhere=plan.devices.elsewhere)
    selection.chosen(verdicts, plan.devices.target)
    return dataclasses.replace(plan, verdicts=verdicts)
