"""The driver's libcuda: which file is loaded, and whether Triton can link against it."""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from firstlight.hardware.child import run_tool
from firstlight.hardware.compatibility import version_numbers
from firstlight.hardware.elf import read_elf
from firstlight.hardware.interpreter import Package
from firstlight.hardware.loader import SYSTEM_FOLDERS, folders_in, loader_cache

DRIVER_NAME, LINK_NAME = "libcuda.so.1", "libcuda.so"
_LARGEST_STUB = 2**20


@dataclass(frozen=True)
class Libcuda:
    loaded: Path | None  # the libcuda.so.1 that the loader would take, which may be a stub
    real: Path | None  # the first that is not a stub
    triton_folders: tuple[Path, ...]  # where Triton would tell the linker to look


def is_stub(path: Path) -> bool:
    """The toolkit's stand-in for the linker, which holds no driver. A copy is known by its message."""
    target = Path(os.path.realpath(path))
    if "stubs" in (path.parent.name, target.parent.name):
        return True
    try:
        return target.stat().st_size < _LARGEST_STUB and b"stub version of" in target.read_bytes()
    except OSError:
        return False


def find_libcuda() -> Libcuda:
    cached = loader_cache().get(DRIVER_NAME, [])
    on_path = [folder / DRIVER_NAME for folder in folders_in("LD_LIBRARY_PATH") if os.path.exists(folder / DRIVER_NAME)]
    python = read_elf(Path(sys.executable))
    candidates = map(read_elf, (*on_path, *cached, *(folder / DRIVER_NAME for folder in SYSTEM_FOLDERS)))
    files = [elf.path.absolute() for elf in candidates if elf and (not python or elf.machine == python.machine)]
    # Triton's order is not the loader's: its own variable, else the cache, and only then LD_LIBRARY_PATH.
    override = os.environ.get("TRITON_LIBCUDA_PATH")
    folders = (Path(override),) if override else tuple(path.parent for path in cached or on_path)
    return Libcuda(next(iter(files), None), next((path for path in files if not is_stub(path)), None), folders)


def triton_link_name(triton: Package) -> str:
    """The file that Triton asks the linker for: `-lcuda` before 3.6, and `-l:libcuda.so.1` since."""
    if found := re.search(r"^libraries = \[(.*)\]", triton.source("backends/nvidia/driver.py"), re.MULTILINE):
        return DRIVER_NAME if DRIVER_NAME in found[1] else LINK_NAME
    return DRIVER_NAME if version_numbers(triton.version) >= (3, 6) else LINK_NAME


def triton_can_link(libcuda: Libcuda, triton: Package, compiler: str | None) -> bool:
    """Whether the linker would find its file. A stub will do for that, as long as it is never loaded."""
    if not libcuda.triton_folders:
        return False
    name = triton_link_name(triton)
    folders = [
        *(folder / "backends/nvidia/lib" for folder in triton.folders),
        *libcuda.triton_folders,
        *folders_in("LIBRARY_PATH"),
        *SYSTEM_FOLDERS,
        Path("/usr/local/lib"),
    ]
    if any(os.path.isfile(folder / name) for folder in folders):
        return True
    answer = run_tool([compiler, f"-print-file-name={name}"])[0].strip() if compiler else ""
    return os.path.isabs(answer) and os.path.isfile(answer)
