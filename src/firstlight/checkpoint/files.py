"""Reads a checkpoint's small files, and explains the ways in which they arrive broken."""

import json
from pathlib import Path
from typing import Any

from firstlight.errors import Cause, StartError

LFS_POINTER = b"version https://git-lfs"
Json = dict[str, Any]


def corrupt(path: Path, problem: str) -> StartError:
    return StartError(Cause.CHECKPOINT_CORRUPT, f"{path} {problem}.", "download the file again")


def check_not_a_stand_in(path: Path, start: bytes) -> None:
    """Refuse what a failed download leaves under the file's name."""
    if start.startswith(LFS_POINTER):
        raise StartError(
            Cause.CHECKPOINT_CORRUPT,
            f"{path} is a Git LFS pointer of {path.stat().st_size} bytes, not the file itself.",
            f"run `git lfs install && git lfs pull` in {path.parent}",
            "or pass the model's hub id, and firstlight downloads it",
        )
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise corrupt(path, "is a web page that was saved in the file's place")
    if not start:
        raise corrupt(path, "is empty")


def unreadable(path: Path, error: OSError) -> StartError:
    if isinstance(error, FileNotFoundError):
        return corrupt(path, "is a link to a file that is not there" if path.is_symlink() else "is missing")
    return StartError(Cause.CHECKPOINT_CORRUPT, f"{path} cannot be read: {error.strerror}.", "check its permissions")


def read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from error
    check_not_a_stand_in(path, content[:100])
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise corrupt(path, "is not UTF-8 text") from error


def read_json(path: Path, optional: bool = False) -> Json:
    if optional and not path.exists() and not path.is_symlink():
        return {}
    text = read_text(path)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise corrupt(path, f"is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise corrupt(path, "does not hold a JSON object")
    return content
