"""The start plan: everything that is decided before a weight is read."""

from dataclasses import dataclass
from importlib.util import find_spec

from firstlight.config.settings import Settings
from firstlight.engine.memory import MemoryPlan, Room, fit_memory
from firstlight.errors import Cause, StartError
from firstlight.hardware import host
from firstlight.kernels.backend import Target
from firstlight.kernels.cpu import abi
from firstlight.models.model import Model, Source, describe
from firstlight.scheduler.scheduler import Limits


@dataclass(frozen=True)
class StartPlan:
    settings: Settings
    source: Source
    model: Model
    target: Target
    kernels: dict[str, str]
    memory: MemoryPlan
    notices: list[str]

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


def make_plan(settings: Settings, source: Source) -> StartPlan:
    model = describe(source)
    dtype = "bfloat16" if settings.dtype == "auto" else settings.dtype
    backend = "torch" if dtype != "bfloat16" or settings.kernels.startswith("torch") else "cpu"
    if backend == "torch" and (not find_spec("torch") or settings.kernels.startswith("cpu")):
        raise StartError(
            Cause.DTYPE_UNSUPPORTED, f"{dtype} needs the PyTorch back end.", "pip install 'firstlight[torch]'"
        )
    target = Target(backend, "cpu", dtype, settings.threads or host.usable_cores())
    kernel = "torch.plain" if backend == "torch" else settings.kernels
    if kernel in ("auto", "cpu"):
        kernel = next(f"cpu.{name}" for name in abi.INSTRUCTION_SETS if abi.kernel_set(name))
    notices = [f"The checkpoint's {name} weights are converted to {dtype}." for name in model.float_types - {dtype}]
    memory = fit_memory(settings, model, target, Room(*host.available_memory()))
    return StartPlan(settings, source, model, target, dict.fromkeys(model.program.slots, kernel), memory, notices)
