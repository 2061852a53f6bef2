"""Why a compiled module would not load."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from firstlight.doctor.machine.modules import TORCH_LIBRARY, Module
from firstlight.errors import Cause
from firstlight.hardware.elf import Elf, symbols
from firstlight.hardware.loader import Unmet
from firstlight.hardware.pytorch import CUDA_LIBRARY

_DRIVER_LIBRARY = re.compile(r"lib(cuda\.so|nvidia-)")
_SYSTEM_VERSION = re.compile(r"(GLIBC|GLIBCXX|CXXABI|GCC|G?OMP)_")
_TORCH_SYMBOL = re.compile(rb"_Z(T[VISH]|GV)?Z?N[KR]*(3c10|2at|5torch|6caffe2)|aoti_torch_")
_CUDA_SYMBOL = re.compile(rb"nccl[A-Z]|_*nvJitLink")


@dataclass(frozen=True)
class Fault:
    cause: Cause
    subject: str  # the library, the symbol or its version
    seen: str


def _unmet_fault(need: Unmet) -> Fault:
    if need.version:
        cause = Cause.CUDA_LIBRARY_CONFLICT if CUDA_LIBRARY.match(need.library) else Cause.PACKAGE_VERSION_CONFLICT
        cause = Cause.SYSTEM_LIBRARY_TOO_OLD if _SYSTEM_VERSION.match(need.version) else cause
        return Fault(cause, need.version, f"{need.user} needs version {need.version}, which {need.provider} lacks")
    if _DRIVER_LIBRARY.match(need.library):
        cause = Cause.DRIVER_NOT_VISIBLE
    elif CUDA_LIBRARY.match(need.library):
        cause = Cause.CUDA_RUNTIME_MISSING
    else:
        cause = Cause.TORCH_ABI_MISMATCH if TORCH_LIBRARY.match(need.library) else Cause.PACKAGE_VERSION_CONFLICT
    return Fault(cause, need.library, f"{need.user} needs {need.library}, which the loader cannot find")


def _disguised_runtimes(module: Module) -> Iterator[Fault]:
    for name, library in module.linkage.libraries.items():
        wanted, found = (re.match(r"libcudart\.so\.(\d+)", each or "") for each in (name, library.soname))
        if wanted and found and wanted[1] != found[1]:
            yield Fault(Cause.CUDA_LIBRARY_CONFLICT, name, f"{library.path} is really {library.soname}")


class FaultFinder:
    """Keeps the libraries' symbols between modules: PyTorch has tens of thousands."""

    def __init__(self, modules: list[Module]) -> None:
        self._files = {elf.path: elf for each in modules for elf in (each.elf, *each.linkage.libraries.values())}
        self._torch = [elf for elf in self._files.values() if TORCH_LIBRARY.match(elf.path.name)]
        self._exports = functools.cache(lambda path: symbols(self._files[path], defined=True))

    def _lacking(self, module: Module, pattern: re.Pattern[bytes], providers: list[Elf]) -> list[str]:
        wanted = {name for name in symbols(module.elf, defined=False) if pattern.match(name)}
        for library in (*providers, *module.linkage.libraries.values()):
            if wanted:
                wanted -= self._exports(library.path)
        return sorted(name.decode(errors="replace") for name in wanted)

    def _undefined_symbols(self, module: Module) -> Iterator[Fault]:
        cuda = [elf for name, elf in module.linkage.libraries.items() if CUDA_LIBRARY.match(name)]
        for cause, pattern, providers in (
            (Cause.TORCH_ABI_MISMATCH, _TORCH_SYMBOL, self._torch),
            (Cause.CUDA_LIBRARY_CONFLICT, _CUDA_SYMBOL, cuda),
        ):
            for name in self._lacking(module, pattern, providers)[:2] if providers else ():
                yield Fault(cause, name, f"{module.elf.path}: undefined symbol {name}")

    def faults(self, module: Module) -> list[Fault]:
        """A missing library explains missing symbols, so those are sought only when all are there."""
        faults = [*_disguised_runtimes(module), *map(_unmet_fault, module.linkage.unmet)]
        return faults or list(self._undefined_symbols(module))
