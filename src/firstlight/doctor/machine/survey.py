"""The facts that the checks share, gathered once."""

import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

from firstlight.console import size_text
from firstlight.doctor.machine.modules import ENGINES, KERNEL_PACKAGES, Module, compiled_modules
from firstlight.hardware.compatibility import arch_name, version_numbers
from firstlight.hardware.gpu_catalogue import Capability
from firstlight.hardware.gpus import Driver, Gpu, find_driver, nvidia_devices, visible_gpus
from firstlight.hardware.interpreter import Interpreter, Package, find_interpreter
from firstlight.hardware.libcuda import Libcuda, find_libcuda
from firstlight.hardware.pytorch import TorchBuild, find_torch
from firstlight.hardware.toolchain import c_compiler

PATIENCE_SECONDS = 20  # for `import torch`; far less than a start allows, since a hang is itself a finding
SHARED_MEMORY = Path("/dev/shm")


@dataclass(frozen=True)
class Machine:
    interpreter: Interpreter
    driver: Driver
    devices: list[Path]
    gpus: tuple[Gpu, ...]  # those to judge the software against
    libcuda: Libcuda
    torch: TorchBuild | None
    modules: list[Module]
    compiler: str | None
    shared_memory: int | None  # free bytes

    @property
    def capabilities(self) -> dict[Capability, str]:
        """Each kind of GPU, and what to call it."""
        return {gpu.capability: f"{gpu.name} ({arch_name(gpu.capability)})" for gpu in self.gpus if gpu.capability}

    @property
    def engine(self) -> Package | None:
        """The installed engine whose binaries are tied to one build of PyTorch."""
        return next(filter(None, map(self.interpreter.packages.get, ENGINES)), None)

    @property
    def torch_cuda_major(self) -> int | None:
        return next(iter(version_numbers(self.torch.cuda)), None) if self.torch else None

    @property
    def python(self) -> str:
        return shlex.quote(self.interpreter.executable)

    @property
    def pip(self) -> str:
        if "pip" not in self.interpreter.packages and shutil.which("uv"):
            return f"UV_PYTHON={self.python} uv pip"
        return f"{self.python} -m pip"

    def facts(self) -> dict[str, str]:
        torch, packages = self.torch, self.interpreter.packages
        gpus = {f"gpu {gpu.index}": _gpu_text(gpu) for gpu in self.driver.gpus or self.gpus}
        facts = {
            "python": f"{self.interpreter.version} ({self.interpreter.executable})",
            **(gpus or {"gpu": "none"}),
            "driver": self.driver.version,
            "libcuda": self.libcuda.loaded,
            **{name: package.version for name, package in packages.items() if name != "pip"},
            "torch": torch.version if torch else "not installed",
            "torch cuda": torch and torch.cuda,
            "torch archs": torch and " ".join(torch.archs),
            "compiled modules": len(self.modules),
            "c compiler": self.compiler or "none",
            "/dev/shm": "none" if self.shared_memory is None else f"{size_text(self.shared_memory)} free",
        }
        return {key: str(value) for key, value in facts.items() if value}


def _gpu_text(gpu: Gpu) -> str:
    memory = gpu.total_memory and size_text(gpu.total_memory)
    return ", ".join(str(part) for part in (gpu.name, gpu.capability and arch_name(gpu.capability), memory) if part)


def _free_shared_memory() -> int | None:
    try:
        return shutil.disk_usage(SHARED_MEMORY).free
    except OSError:
        return None


def survey(python: str | None) -> Machine:
    interpreter = find_interpreter(python, ("torch", "triton", "firstlight", "pip", *ENGINES, *KERNEL_PACKAGES))
    driver = find_driver(start_cuda=True)
    gpus = visible_gpus(driver.gpus) or driver.gpus
    known = bool(gpus) and all(gpu.capability for gpu in gpus)
    torch = find_torch(interpreter, ask_gpus=not known, seconds=PATIENCE_SECONDS)
    if torch and torch.gpus and not torch.hip:
        gpus = torch.gpus
    modules = compiled_modules(interpreter, torch)
    return Machine(
        interpreter, driver, nvidia_devices(), gpus, find_libcuda(), torch, modules, c_compiler(), _free_shared_memory()
    )
