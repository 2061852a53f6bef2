"""Chooses the devices, the back end and the compute type."""

import os
import re
from dataclasses import dataclass
from importlib.util import find_spec

from firstlight.config.settings import Settings
from firstlight.console import size_text
from firstlight.errors import Cause, StartError
from firstlight.hardware import host
from firstlight.hardware.gpu_catalogue import GPU_MODELS, GpuModel, find_gpu_model
from firstlight.kernels.backend import Target
from firstlight.kernels.chains import KERNEL_NAMES

BFLOAT16_GPUS = (8, 0)


@dataclass(frozen=True)
class Room:
    """The memory that one rank may use."""

    size: int
    source: str  # completes "... are available"


@dataclass(frozen=True)
class Devices:
    target: Target
    rooms: list[Room]  # one a rank
    title: str
    elsewhere: bool = False  # described by --gpus, so nothing can be run on it


def parse_gpus(description: str) -> list[GpuModel]:
    """GPUs from a description such as 8xH800."""
    counted = re.fullmatch(r"\s*(\d{1,4})\s*[x×*]\s*(.+)", description, re.IGNORECASE)
    count, name = (int(counted[1]), counted[2]) if counted else (1, description)
    if (model := find_gpu_model(name)) is None:
        known = ", ".join(item.name for item in GPU_MODELS)
        raise StartError(
            Cause.BAD_ARGUMENT, f"--gpus names no known GPU: {name!r}.", f"write COUNTxNAME with one of {known}"
        )
    return [model] * count


def rank_count(settings: Settings) -> int:
    return settings.tensor_parallel_size * settings.pipeline_parallel_size


def _forced(settings: Settings) -> tuple[str | None, str | None]:
    """The back end and the one kernel set that --kernels demands."""
    backends = list(dict.fromkeys(name.partition(".")[0] for name in KERNEL_NAMES))
    if settings.kernels not in ("auto", *backends, *KERNEL_NAMES):
        choices = ", ".join([*backends, *KERNEL_NAMES])
        raise StartError(
            Cause.BAD_ARGUMENT, f"--kernels cannot be {settings.kernels!r}.", f"use one of: auto, {choices}"
        )
    backend, dot, _ = settings.kernels.partition(".")
    return None if backend == "auto" else backend, settings.kernels if dot else None


def _threads(settings: Settings) -> int:
    if missing := sorted(set(settings.cpu_cores) - set(host.allowed_cpus())):
        message = (
            f"This process may not run on core {missing[0]}, which --cpu-cores or VLLM_CPU_OMP_THREADS_BIND names."
        )
        raise StartError(Cause.BAD_ARGUMENT, message, "drop the setting: firstlight finds its cores itself")
    return settings.threads or max(1, (len(settings.cpu_cores) or host.usable_cores()) // rank_count(settings))


def _cpu(settings: Settings, grouped_scales: bool) -> Devices:
    forced, only = _forced(settings)
    dtype = "bfloat16" if settings.dtype == "auto" else settings.dtype
    backend = forced or ("cpu" if dtype == "bfloat16" else "torch")
    has_torch, install = find_spec("torch") is not None, "pip install 'firstlight[torch]'"
    if dtype != "bfloat16" and (backend == "cpu" or not has_torch):
        message = f"The native CPU kernels compute in bfloat16 with float32 sums. {dtype} needs the PyTorch back end."
        raise StartError(
            Cause.DTYPE_UNSUPPORTED, message, "drop --dtype", f"or {'drop --kernels' if has_torch else install}"
        )
    if backend != "cpu" and not has_torch:
        raise StartError(
            Cause.PACKAGE_VERSION_CONFLICT, f"--kernels {backend} needs PyTorch, which is missing.", install
        )
    ranks, threads = rank_count(settings), _threads(settings)
    size, source = host.available_memory()
    room = Room(size // ranks, source if ranks == 1 else f"to each of {ranks} ranks {source}")
    target = Target(backend, "cpu", dtype, threads, only, grouped_scales=grouped_scales)
    title = f"{host.cpu_name()}, {f'{ranks} ranks of ' * (ranks > 1)}{threads} thread{'s' * (threads > 1)}"
    return Devices(target, [room] * ranks, title)


def _gpu_dtype(settings: Settings, gpu: GpuModel, stored: set[str]) -> str:
    has_bfloat16 = gpu.capability >= BFLOAT16_GPUS
    if settings.dtype == "bfloat16" and not has_bfloat16:
        raise StartError(Cause.DTYPE_UNSUPPORTED, f"The {gpu.name} has no bfloat16 arithmetic.", "drop --dtype")
    automatic = "bfloat16" if has_bfloat16 and stored != {"float16"} else "float16"
    return automatic if settings.dtype == "auto" else settings.dtype


def _gpus(settings: Settings, gpus: list[GpuModel], stored: set[str], grouped_scales: bool) -> Devices:
    ranks, share = rank_count(settings), settings.gpu_memory_utilization
    if ranks > len(gpus):
        visible = (
            f" (CUDA_VISIBLE_DEVICES is {os.environ['CUDA_VISIBLE_DEVICES']})"
            if "CUDA_VISIBLE_DEVICES" in os.environ
            else ""
        )
        message = f"The parallel sizes need {ranks} GPUs, but there are {len(gpus)}{visible}."
        raise StartError(Cause.NOT_ENOUGH_GPUS, message, "lower --tensor-parallel-size or --pipeline-parallel-size")
    gpu, (forced, only) = gpus[0], _forced(settings)
    dtype = _gpu_dtype(settings, gpu, stored)
    target = Target(forced or "triton", "cuda", dtype, 1, only, gpu.capability, gpu.name, grouped_scales)
    rooms = [
        Room(int(item.memory * share), f"on each {item.name} ({share:g} of {size_text(item.memory)})")
        for item in gpus[:ranks]
    ]
    return Devices(target, rooms, f"{ranks} x {gpu.name} (sm_{gpu.capability[0]}{gpu.capability[1]})", elsewhere=True)


def choose_devices(settings: Settings, stored: set[str], grouped_scales: bool, gpus: list[GpuModel] | None) -> Devices:
    """`stored` holds the checkpoint's float types. `gpus` describes hardware that is elsewhere."""
    devices = _cpu(settings, grouped_scales) if gpus is None else _gpus(settings, gpus, stored, grouped_scales)
    if settings.batch_invariant and devices.target.backend != "cpu":
        message = "Batch invariance was asked for, and only the native CPU kernels give it."
        raise StartError(
            Cause.BAD_ARGUMENT, message, "unset VLLM_BATCH_INVARIANT", "or pass --device cpu --kernels cpu"
        )
    return devices
