"""Finds an environment's compiled modules, and links each on paper."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from firstlight.hardware.compatibility import version_numbers
from firstlight.hardware.elf import Elf
from firstlight.hardware.interpreter import Interpreter
from firstlight.hardware.loader import Linkage, Loader
from firstlight.hardware.pytorch import CUDA_LIBRARY, TorchBuild

ENGINES = ("vllm", "sglang")
KERNEL_PACKAGES = ("sgl_kernel", "flash_attn", "flashinfer", "xformers", "torchvision")
TORCH_LIBRARY = re.compile(r"lib(torch|c10)(_\w+)?\.so")
# PyTorch's other libraries are loaded on demand, and may need what a healthy machine lacks.
_TORCH_ROOTS = ("lib/libtorch_global_deps.so", "lib/libtorch_cuda.so", "lib/libtorch_cpu.so", "lib/libtorch.so")
_WHEEL_LIBRARIES = ("nvidia/*/lib/*.so*", "cusparselt/lib/*.so*")


@dataclass(frozen=True)
class Module:
    package: str
    elf: Elf
    linkage: Linkage
    essential: bool  # an engine's start imports its package


def _importable(name: str, interpreter: Interpreter) -> bool:
    """Whether this Python could import the file. A name such as libfoo.so is a plain library."""
    stem, dot, suffix = name.partition(".")
    return dot + suffix in interpreter.extension_suffixes and not (suffix == "so" and stem.startswith("lib"))


def _modules_under(folder: Path, interpreter: Interpreter) -> Iterator[Path]:
    for parent, children, names in os.walk(folder):
        children[:] = sorted(child for child in children if child.isidentifier() and child != "__pycache__")
        yield from (Path(parent, name) for name in sorted(names) if _importable(name, interpreter))


def _essential_files(interpreter: Interpreter) -> Iterator[tuple[str, Path]]:
    if torch := interpreter.packages.get("torch"):
        names = (*(f"_C{suffix}" for suffix in interpreter.extension_suffixes), *_TORCH_ROOTS)
        yield from (("torch", path) for path in map(torch.file, names) if path)
    for name in (*ENGINES, *KERNEL_PACKAGES):
        for folder in interpreter.packages[name].folders if name in interpreter.packages else ():
            yield from ((name, path) for path in _modules_under(folder, interpreter))


def _other_files(interpreter: Interpreter) -> Iterator[tuple[str, Path]]:
    torch = interpreter.packages.get("torch")
    for site in interpreter.path:
        if site.name in ("site-packages", "dist-packages") or (torch and site == torch.folders[0].parent):
            for entry in sorted(site.glob("*")):
                if _importable(entry.name, interpreter):
                    yield entry.name.partition(".")[0], entry
                elif entry.name.isidentifier() and entry.name not in interpreter.packages:
                    yield from ((entry.name, path) for path in _modules_under(entry, interpreter))


def wheel_libraries(interpreter: Interpreter) -> list[Path]:
    return [path for site in interpreter.path for pattern in _WHEEL_LIBRARIES for path in sorted(site.glob(pattern))]


def _preloadable(interpreter: Interpreter, torch: TorchBuild | None) -> list[Path]:
    """What importing PyTorch brings in: its own libraries, and NVIDIA's wheels but for another CUDA's runtime."""
    folders = interpreter.packages["torch"].folders if torch else ()
    own = [path for folder in folders for path in folder.glob("lib/*.so*")]
    major = version_numbers(torch.cuda)[:1] if torch else ()
    foreign = re.compile(rf"libcudart\.so\.(?!{major[0]}\b)") if major else None
    return own + [path for path in wheel_libraries(interpreter) if not (foreign and foreign.match(path.name))]


def compiled_modules(interpreter: Interpreter, torch: TorchBuild | None) -> list[Module]:
    """Those of the packages that a start imports, and then the rest."""
    loader = Loader(Path(interpreter.executable), torch.loaded if torch else (), _preloadable(interpreter, torch))
    modules = []
    for essential, files in ((True, _essential_files(interpreter)), (False, _other_files(interpreter))):
        for package, path in files:
            elf = loader.read(path)
            if elf is None:
                continue
            linkage = loader.link(elf)
            if not essential and not any(TORCH_LIBRARY.match(n) or CUDA_LIBRARY.match(n) for n in elf.needed):
                # Such a package may preload libraries in its own way, so only a wrong version is sure.
                linkage.unmet = [need for need in linkage.unmet if need.version]
            modules.append(Module(package, elf, linkage, essential))
    return modules
