"""Turns a model's name into a folder: a path as it is, a hub id by downloading."""

import difflib
import os
import re
from pathlib import Path

from firstlight.console import listing
from firstlight.errors import Cause, StartError

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def _cache_snapshot(folder: Path) -> Path | None:
    """People pass the hub cache's folder for a model, which holds the files one level down."""
    reference = folder / "refs" / "main"
    snapshots = sorted(folder.glob("snapshots/*/config.json"))
    if reference.is_file():
        return folder / "snapshots" / reference.read_text().strip()
    return snapshots[0].parent if len(snapshots) == 1 else None


def _no_such_folder(path: Path) -> StartError:
    siblings = os.listdir(path.parent) if os.access(path.parent, os.R_OK) and path.parent.is_dir() else []
    close = [f"did you mean {path.parent / name}?" for name in difflib.get_close_matches(path.name, siblings, 1)]
    fix = "pass a folder that holds config.json (in a container, mount it first), or a hub id such as Qwen/Qwen3-0.6B"
    return StartError(Cause.MODEL_NOT_FOUND, f"There is no folder {path}.", *close, fix)


def local_folder(name: str, marker: str = "config.json") -> Path | None:
    """The folder that `name` means, which holds `marker`; None if it is a hub id."""
    path = Path(os.path.expanduser(name))
    if not os.path.exists(path):
        if HUB_ID.fullmatch(name):
            return None
        raise _no_such_folder(path)
    if path.suffix == ".gguf":
        message = f"{path} is a GGUF file, and firstlight reads only safetensors."
        raise StartError(Cause.QUANTIZATION_UNSUPPORTED, message, "use the model's safetensors checkpoint")
    folder = path.parent if path.is_file() else _cache_snapshot(path) or path
    if not os.access(folder, os.R_OK | os.X_OK):
        raise StartError(Cause.MODEL_NOT_FOUND, f"This user may not read {folder}.", "check its permissions")
    if not os.path.lexists(folder / marker):
        inner = sorted(str(file.parent) for depth in ("*", "*/*") for file in folder.glob(f"{depth}/{marker}"))
        fix = f"did you mean {listing(inner, 3)}?" if inner else f"download the model's {marker} into that folder"
        raise StartError(Cause.MODEL_NOT_FOUND, f"{folder} holds no {marker}.", fix)
    return folder
