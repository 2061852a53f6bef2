"""The official build of PyTorch that suits a machine."""

import platform
from collections.abc import Collection
from dataclasses import dataclass

from firstlight.hardware.compatibility import MINIMUM_DRIVER, driver_runs, runs_on, version_numbers
from firstlight.hardware.gpu_catalogue import Capability

# Best first: CUDA, the first PyTorch to ask for, and the compiled capabilities on x86-64 and on aarch64.
_BUILDS = (
    ("13.0", "2.9", (75, 80, 86, 90, 100, 120), (80, 90, 100, 110, 120)),
    ("12.6", "2.7", (50, 60, 70, 75, 80, 86, 90), (80, 90)),
    ("12.8", "2.7", (75, 80, 86, 90, 100, 120), (80, 90, 100, 120)),
    ("11.8", "2.7", (50, 60, 70, 75, 80, 86, 90), ()),
)
_THOR = (11, 0)


@dataclass(frozen=True)
class TorchWheel:
    cuda: str
    command: str
    driver_needed: int | None  # the driver branch to install first, if the present one is too old


def suitable_wheel(
    capabilities: Collection[Capability], driver_cuda_major: int | None, pip: str = "pip", machine: str | None = None
) -> TorchWheel | None:
    """A build with code for every GPU, and for the present driver if there is one. None for the likes of Orin."""
    is_arm = (machine or platform.machine()) == "aarch64" or _THOR in capabilities
    wheels = []
    for cuda, torch, on_x86, on_arm in _BUILDS:
        archs = [f"sm_{arch}" for arch in (on_arm if is_arm else on_x86)]
        if archs and all(runs_on(archs, capability) for capability in capabilities):
            index = f"https://download.pytorch.org/whl/cu{cuda.replace('.', '')}"
            # Without --force-reinstall, pip is content with another CUDA's build of the same version.
            command = f'{pip} install --force-reinstall "torch>={torch}" --index-url {index}'
            needed = None if driver_runs(driver_cuda_major, cuda) else MINIMUM_DRIVER[version_numbers(cuda)[0]]
            wheels.append(TorchWheel(cuda, command, needed))
    return min(wheels, key=lambda wheel: wheel.driver_needed is not None, default=None)
