"""The programs that Triton runs: a C compiler and ptxas."""

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from firstlight.hardware.child import run_tool
from firstlight.hardware.compatibility import arch_name, first_cuda, version_numbers
from firstlight.hardware.gpu_catalogue import Capability
from firstlight.hardware.interpreter import Interpreter, Package
from firstlight.hardware.loader import folders_in

PTXAS_VARIABLES = {"ptxas": "TRITON_PTXAS_PATH", "ptxas-blackwell": "TRITON_PTXAS_BLACKWELL_PATH"}


def c_compiler() -> str | None:
    """The one that Triton would run. It tries no other once CC is set."""
    named = os.environ.get("CC")
    return shutil.which(named) if named is not None else shutil.which("gcc") or shutil.which("clang")


def python_header(interpreter: Interpreter) -> Path | None:
    folders = (interpreter.include, *folders_in("CPATH"), *folders_in("C_INCLUDE_PATH"))
    return next((folder / "Python.h" for folder in folders if os.path.isfile(folder / "Python.h")), None)


def triton_target(capability: Capability) -> str:
    return arch_name(capability) + ("a" if capability >= (9, 0) else "")


@dataclass(frozen=True)
class Ptxas:
    path: Path
    release: str
    targets: frozenset[str]  # as its help lists them

    def knows(self, capability: Capability) -> bool:
        if self.targets:
            return triton_target(capability) in self.targets
        return version_numbers(self.release) >= (first_cuda(capability) or ())


def read_ptxas(path: Path) -> Ptxas | None:
    """None if it does not run."""
    release = re.search(r"release (\d+\.\d+)", run_tool([str(path), "--version"])[0])
    if not release:
        return None
    return Ptxas(path, release[1], frozenset(re.findall(r"\bsm_\d+[af]?\b", run_tool([str(path), "--help"])[0])))


def _ptxas_name(triton: Package, capability: Capability) -> str:
    version = version_numbers(triton.version)
    if version < (3, 6) and not triton.file("backends/nvidia/bin/ptxas-blackwell"):
        return "ptxas"
    rule = re.search(r"def get_ptxas\(.*\n.*arch (?:<|>=) (\d+)", triton.source("backends/nvidia/compiler.py"))
    first = int(rule[1]) if rule else 90 if version >= (3, 9) else 100
    return "ptxas-blackwell" if capability >= divmod(first, 10) else "ptxas"


def triton_ptxas(triton: Package, capability: Capability) -> Ptxas | None:
    """The ptxas that Triton would run for this GPU."""
    name = _ptxas_name(triton, capability)
    bundled = triton.file(f"backends/nvidia/bin/{name}") or triton.file("backends/nvidia/bin/ptxas")
    paths = (os.environ.get(PTXAS_VARIABLES[name]), bundled)
    return next(filter(None, (read_ptxas(Path(path)) for path in paths if path)), None)


def every_ptxas(interpreter: Interpreter) -> list[Ptxas]:
    """Those in the environment's wheels, on PATH and in CUDA toolkits, newest first."""
    patterns = ("triton/backends/nvidia/bin/ptxas*", "nvidia/*/bin/ptxas", "torch/bin/ptxas")
    paths = [
        *(path for folder in interpreter.path for pattern in patterns for path in sorted(folder.glob(pattern))),
        *(folder / "bin/ptxas" for folder in (*folders_in("CUDA_HOME"), *folders_in("CUDA_PATH"))),
        *(folder / "ptxas" for folder in folders_in("PATH")),
        *sorted(Path("/usr/local").glob("cuda*/bin/ptxas")),
    ]
    distinct = dict.fromkeys(Path(os.path.realpath(path)) for path in paths if os.path.isfile(path))
    return sorted(filter(None, map(read_ptxas, distinct)), key=lambda each: version_numbers(each.release), reverse=True)
