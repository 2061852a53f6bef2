"""Finds what a model's name means on this machine, if it is not a hub id."""

import difflib
import os
import re
from pathlib import Path

from firstlight.checkpoint.gguf.header import MAGIC
from firstlight.console import listing
from firstlight.errors import Cause, StartError

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def _cache_snapshot(folder: Path) -> Path | None:
    """People pass the hub cache's folder for a model, which holds the files one level down."""
    reference = folder / "refs" / "main"
    snapshots = sorted(folder.glob("snapshots/*"))
    if reference.is_file():
        return folder / "snapshots" / reference.read_text().strip()
    return snapshots[0] if len(snapshots) == 1 else None


def _no_such_folder(path: Path) -> StartError:
    siblings = os.listdir(path.parent) if os.access(path.parent, os.R_OK) and path.parent.is_dir() else []
    close = [f"did you mean {path.parent / name}?" for name in difflib.get_close_matches(path.name, siblings, 1)]
    fix = "pass a model's folder or GGUF file (in a container, mount it first), or a hub id such as Qwen/Qwen3-0.6B"
    kind = "file" if path.suffix.lower() == ".gguf" else "folder"
    return StartError(Cause.MODEL_NOT_FOUND, f"There is no {kind} {path}.", *close, fix)


def split_tag(name: str) -> tuple[str, str | None]:
    """PLACE:TAG and OWNER/NAME/FILE.gguf each name one GGUF model of several."""
    place, colon, tag = name.rpartition(":")
    owner, *rest = name.split("/", 2)
    if os.path.exists(os.path.expanduser(name)):
        return name, None
    if colon and tag and (HUB_ID.fullmatch(place) or os.path.isdir(os.path.expanduser(place))):
        return place, tag
    if (
        name.endswith(".gguf")
        and len(rest) == 2
        and HUB_ID.fullmatch(owner)
        and not os.path.exists(f"{owner}/{rest[0]}")
    ):
        return f"{owner}/{rest[0]}", rest[1]
    return name, None


def _is_gguf(file: Path) -> bool:
    """Ollama keeps its files under their hashes, with no ending."""
    if file.suffix.lower() == ".gguf" or not os.access(file, os.R_OK):
        return file.suffix.lower() == ".gguf"
    with file.open("rb") as content:
        return content.read(len(MAGIC)) == MAGIC


def local_path(name: str) -> Path | None:
    """The folder or the GGUF file that `name` means; None if it is a hub id."""
    path = Path(os.path.expanduser(name))
    if not os.path.exists(path):
        if HUB_ID.fullmatch(name) and not name.lower().endswith(".gguf"):
            return None
        raise _no_such_folder(path)
    if path.is_file() and _is_gguf(path):
        return path.absolute()
    folder = path.parent if path.is_file() else _cache_snapshot(path) or path
    if not os.access(folder, os.R_OK | os.X_OK):
        raise StartError(Cause.MODEL_NOT_FOUND, f"This user may not read {folder}.", "check its permissions")
    return folder.absolute()


def check_holds(folder: Path, *markers: str) -> None:
    """That it has one of these files. The first is the usual one."""
    if not any(os.path.lexists(folder / marker) for marker in markers):
        inner = sorted(str(file.parent) for depth in ("*", "*/*") for file in folder.glob(f"{depth}/{markers[0]}"))
        fix = f"did you mean {listing(inner, 3)}?" if inner else f"download the model's {markers[0]} into that folder"
        raise StartError(Cause.MODEL_NOT_FOUND, f"{folder} holds no {markers[0]}.", fix)
