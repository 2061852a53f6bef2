"""Which GPU code runs on which GPU, and which CUDA runs on which driver."""

import re
from collections.abc import Iterable

from firstlight.hardware.gpu_catalogue import Capability

MINIMUM_DRIVER = {11: 450, 12: 525, 13: 580}  # the driver branch, by CUDA's major version
_JETSONS = {(5, 3), (6, 2), (7, 2), (8, 7), (10, 1)}
_FIRST_CUDA = {
    (8, 0): (11, 0),
    (8, 6): (11, 1),
    (8, 7): (11, 4),
    (8, 9): (11, 8),
    (9, 0): (12, 0),  # for sm_90a
    (10, 0): (12, 8),
    (10, 3): (12, 9),
    (11, 0): (13, 0),
    (12, 0): (12, 8),
    (12, 1): (12, 9),
}


def version_numbers(version: str | None) -> tuple[int, ...]:
    """The leading numbers: (2, 8, 0) for 2.8.0+cu129, and () where there are none."""
    found = re.match(r"\d+(\.\d+)*", version or "")
    return tuple(map(int, found[0].split("."))) if found else ()


def arch_name(capability: Capability) -> str:
    return f"sm_{capability[0]}{capability[1]}"


def first_cuda(capability: Capability) -> tuple[int, int] | None:
    """The oldest CUDA that can target the GPU."""
    return _FIRST_CUDA.get(capability)


def cuda_major_of_driver(version: str | None) -> int | None:
    """The newest CUDA that a driver version is known to run."""
    branch = version_numbers(version)[:1]
    return max((major for major, least in MINIMUM_DRIVER.items() if branch >= (least,)), default=None)


def driver_runs(driver_cuda_major: int | None, build_cuda: str) -> bool:
    """Within a major version, any driver runs any build. What is not known counts as yes."""
    major = version_numbers(build_cuda)[:1]
    return driver_cuda_major is None or not major or min(major[0], max(MINIMUM_DRIVER)) <= driver_cuda_major


def _arch_runs_on(arch: str, gpu: Capability, jetson_rule: bool) -> bool:
    parts = re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", arch)
    if not parts:
        return False
    code, suffix = (int(parts[2]), int(parts[3])), parts[4]
    if (code, gpu) == ((10, 1), (11, 0)):  # CUDA 13 renamed Thor
        return True
    if suffix == "a":
        return code == gpu
    if parts[1] == "compute" and not suffix:
        return code <= gpu
    if jetson_rule and _JETSONS & {code, gpu}:
        return code == gpu
    return code[0] == gpu[0] and code[1] <= gpu[1]


def runs_on(archs: Iterable[str], capability: Capability, jetson_rule: bool = True) -> bool:
    """Whether any of `archs`, such as sm_86, sm_120f or compute_90 (PTX), runs on the GPU.

    `jetson_rule` is PyTorch's: cubins for Jetsons and for other GPUs do not stand in for each other.
    """
    return any(_arch_runs_on(arch, capability, jetson_rule) for arch in archs)
