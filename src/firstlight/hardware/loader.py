"""Where the dynamic loader would find each library, and what it would fail on."""

import os
import re
import shutil
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from firstlight.hardware.child import run_tool
from firstlight.hardware.elf import Elf, read_elf

_MULTIARCH = sysconfig.get_config_var("MULTIARCH") or ""
SYSTEM_FOLDERS = tuple(Path(top, lib) for lib in (f"lib/{_MULTIARCH}", "lib64", "lib") for top in ("/", "/usr"))


def folders_in(variable: str) -> list[Path]:
    return [Path(folder) for folder in os.environ.get(variable, "").split(":") if folder]


def loader_cache() -> dict[str, list[Path]]:
    """What `ldconfig -p` lists, by library name."""
    ldconfig = shutil.which("/sbin/ldconfig") or shutil.which("ldconfig")
    cache: dict[str, list[Path]] = {}
    for name, path in re.findall(r"^\s+(\S+) \(.*\) => (.+)$", run_tool([ldconfig, "-p"])[0] if ldconfig else "", re.M):
        cache.setdefault(name, []).append(Path(path))
    return cache


@dataclass(frozen=True)
class Unmet:
    user: Path
    library: str
    provider: Path | None = None  # None if the library is missing
    version: str | None = None  # the symbol version that the provider lacks


@dataclass
class Linkage:
    libraries: dict[str, Elf] = field(default_factory=dict)  # all that would be loaded, by needed name
    unmet: list[Unmet] = field(default_factory=list)


class Loader:
    """The search of one process: it runs `executable`, has `loaded` some libraries, and can preload `on_call`."""

    def __init__(self, executable: Path, loaded: Iterable[Path] = (), on_call: Iterable[Path] = ()) -> None:
        self._files: dict[Path, Elf | None] = {}
        self._cache = loader_cache()
        program = self.read(Path(os.path.realpath(executable)))
        self._program_rpath = program.rpath if program else ()
        preloaded = [Path(name) for name in re.split("[: ]", os.environ.get("LD_PRELOAD", "")) if name]
        libraries = (self.read(path) for path in (*loaded, *preloaded) if path.name.startswith(("lib", "ld-")))
        self._loaded = {elf.soname or elf.path.name: elf for elf in libraries if elf}
        self._on_call = {path.name: path for path in reversed(list(on_call))}

    def read(self, path: Path) -> Elf | None:
        key = Path(os.path.realpath(path.parent), path.name)
        if key not in self._files:
            self._files[key] = read_elf(key)
        return self._files[key]

    def _find(self, name: str, user: Elf, rpath: tuple[Path, ...]) -> Elf | None:
        if name in self._loaded:
            return self._loaded[name]
        folders = (*(() if user.runpath else rpath), *folders_in("LD_LIBRARY_PATH"), *user.runpath)
        candidates = [
            *(folder / name for folder in folders),
            *self._cache.get(name, ()),
            *(folder / name for folder in SYSTEM_FOLDERS),
            *([self._on_call[name]] if name in self._on_call else ()),
        ]
        return next((elf for elf in map(self.read, candidates) if elf and elf.machine == user.machine), None)

    def link(self, root: Elf) -> Linkage:
        """Follow `root`'s needs breadth first, as the loader does. An RPATH is inherited; a RUNPATH is not."""
        linkage = Linkage()
        queue = [(root, (*root.rpath, *self._program_rpath))]
        for user, rpath in queue:
            for name in user.needed:
                provider = linkage.libraries.get(name) or self._find(name, user, rpath)
                if provider is None:
                    linkage.unmet.append(Unmet(user.path, name))
                    continue
                if name not in linkage.libraries:
                    linkage.libraries[name] = provider
                    if name not in self._loaded:
                        queue.append((provider, (*provider.rpath, *rpath)))
                if provider.versions_defined:  # without any, the loader only warns
                    lacking = set(user.versions_needed.get(name, ())) - provider.versions_defined
                    linkage.unmet += [Unmet(user.path, name, provider.path, version) for version in sorted(lacking)]
        return linkage
