"""Makes Triton work on a machine where it would fail, without root, or says why it cannot."""

import contextlib
import hashlib
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from firstlight.hardware import toolchain
from firstlight.hardware.compatibility import arch_name
from firstlight.hardware.gpu_catalogue import Capability
from firstlight.hardware.host import cache_folder
from firstlight.hardware.interpreter import Interpreter
from firstlight.hardware.libcuda import DRIVER_NAME, LINK_NAME, find_libcuda, triton_can_link


@dataclass(frozen=True)
class TritonSetup:
    obstacle: str = ""
    variables: tuple[tuple[str, str], ...] = ()


def _link_folder(driver: Path) -> Path:
    """A private folder in which the driver's library has both of its names."""
    folder = cache_folder() / "libcuda" / hashlib.sha256(bytes(driver)).hexdigest()[:16]
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    folder = folder if os.access(folder, os.W_OK) else Path(tempfile.mkdtemp(prefix="firstlight-libcuda-"))
    for name in (DRIVER_NAME, LINK_NAME):
        with contextlib.suppress(FileExistsError):
            (folder / name).symlink_to(driver)
    return folder


def prepare_triton(interpreter: Interpreter, capability: Capability) -> TritonSetup:
    triton, compiler, variables = interpreter.packages.get("triton"), toolchain.c_compiler(), {}
    if triton is None:
        return TritonSetup("Triton is not installed (pip install 'firstlight[gpu]')")
    if compiler is None:
        return TritonSetup("Triton needs a C compiler, and there is none (apt install gcc)")
    if toolchain.python_header(interpreter) is None:
        return TritonSetup("Triton needs Python.h, which is missing (apt install python3-dev)")
    if not triton_can_link(libcuda := find_libcuda(), triton, compiler):
        if libcuda.real is None:
            return TritonSetup(f"Triton needs the driver's {DRIVER_NAME}, which is not on the loader's path")
        variables["TRITON_LIBCUDA_PATH"] = str(_link_folder(libcuda.real))
    own = toolchain.triton_ptxas(triton, capability)
    if own and not own.knows(capability):
        newer = next((ptxas for ptxas in toolchain.every_ptxas(interpreter) if ptxas.knows(capability)), None)
        if newer is None:
            return TritonSetup(
                f"Triton's ptxas {own.release} is too old for {arch_name(capability)}, as is any other here"
            )
        variables |= dict.fromkeys(toolchain.PTXAS_VARIABLES.values(), str(newer.path))
    return TritonSetup(variables=tuple(variables.items()))
