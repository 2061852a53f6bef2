"""A Python environment, described without importing any of its packages."""

import os
import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from firstlight.errors import Cause, StartError
from firstlight.hardware.child import Failure, run_probe


@dataclass(frozen=True)
class Package:
    name: str
    folders: tuple[Path, ...]  # an editable install has two
    version: str | None
    metadata: Path | None

    def file(self, relative: str) -> Path | None:
        return next((folder / relative for folder in self.folders if os.path.isfile(folder / relative)), None)

    def source(self, relative: str) -> str:
        return _text(self.file(relative))

    def pinned(self, requirement: str) -> str | None:
        """The exact version of another package that this one asks for."""
        pins = re.findall(rf"^Requires-Dist: {requirement} ?\(?== ?([\d.]*\d)", _text(self.metadata), re.MULTILINE)
        return pins[0] if len(set(pins)) == 1 else None


@dataclass(frozen=True)
class Interpreter:
    executable: str
    version: str
    path: tuple[Path, ...]
    include: Path
    extension_suffixes: tuple[str, ...]
    packages: dict[str, Package]
    failure: Failure | None = None  # it starts only without its site-packages


def _text(path: Path | None) -> str:
    try:
        return path.read_text(errors="replace") if path else ""
    except OSError:
        return ""


def _package(name: str, folders: list[str], path: tuple[Path, ...]) -> Package:
    homes = (Path(folders[0]).parent, *path)
    record = next((record for home in homes for record in sorted(home.glob(f"{name}-*.dist-info"))), None)
    if record:
        return Package(name, tuple(map(Path, folders)), record.stem.split("-", 1)[1], record / "METADATA")
    source = "\n".join(_text(Path(folders[0], file)) for file in ("version.py", "_version.py", "__init__.py"))
    version = re.search(r"""^__version__\b[^'"\n]*= *['"]([^'"\n]+)""", source, re.MULTILINE)
    return Package(name, tuple(map(Path, folders)), version[1] if version else None, None)


def _not_python(python: str, why: str) -> StartError:
    fix = "name the environment's interpreter or its folder, as in `--python .venv/bin/python`"
    return StartError(Cause.BAD_ARGUMENT, f"--python {python}: {why}.", fix)


def _executable(python: str) -> str:
    """ProcessGroup are not followed: a virtual environment's python is a link out of the environment."""
    given = os.path.expanduser(python)
    for candidate in (given, os.path.join(given, "bin", "python"), os.path.join(given, "bin", "python3")):
        if given and (found := shutil.which(candidate)):
            return os.path.abspath(found)
    raise _not_python(python, "it is not a Python interpreter" if os.path.exists(given) else "there is no such file")


def find_interpreter(
    python: str | None = None, packages: Sequence[str] = ("torch", "triton"), seconds: float = 10
) -> Interpreter:
    """Describe `python` (a command, a path or an environment's folder; by default our own) and locate `packages`."""
    executable = sys.executable if python is None else _executable(python)
    answer = run_probe("interpreter", [executable], packages, seconds)
    failure = answer.failure
    if failure:  # a .pth file or sitecustomize may be what failed
        answer = run_probe("interpreter", [executable, "-I", "-S"], [], seconds)
    if answer.failure:
        raise _not_python(python or executable, f"it does not run as Python 3.6 or later ({failure})")
    facts = answer.facts
    path = tuple(Path(entry) for entry in facts["path"] if os.path.isdir(entry))
    found = {name: _package(name, folders, path) for name, folders in facts["packages"].items() if folders}
    include, suffixes = Path(facts["include"]), tuple(facts["suffixes"])
    return Interpreter(executable, facts["version"], path, include, suffixes, found, failure)
