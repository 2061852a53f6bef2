"""Picks one model from the GGUF files of a folder or a repository."""

import re
from collections.abc import Callable, Collection, Mapping
from pathlib import PurePosixPath

from firstlight.checkpoint.gguf.header import PART, part_names
from firstlight.console import size_text
from firstlight.errors import Cause, StartError
from firstlight.hardware.host import available_memory

_TAG = re.compile(r"(?<![a-z0-9])((?:UD-)?(?:[IT]?Q\d\w*|BF16|FP?16|FP?32|MXFP4\w*))", re.IGNORECASE)
_FLOATS = re.compile(r"FP?(16|32)", re.IGNORECASE)
HEADROOM = 1.15, 2**30  # a factor and a sum, for repacking and a small cache


def _is(kind: str, name: str) -> bool:
    return name.lower().endswith(".gguf") and bool(re.search(kind, PurePosixPath(name).name.lower()))


def models(names: Collection[str]) -> list[str]:
    """Each model's first part."""
    own = (name for name in names if _is("", name) and not _is(r"mmproj|imatrix|^\.|^mtp-", name))
    return sorted({part_names(name)[0] for name in own})


def _matches(names: list[str], tag: str) -> list[str]:
    pattern = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?!\w)", re.IGNORECASE)
    found = [name for name in names if pattern.search(name) or tag in part_names(name)]
    exact = [name for name in found if name == tag or tag.lower() in (own.lower() for own in _TAG.findall(name))]
    return exact or found


def _label(name: str, names: list[str]) -> str:
    """The shortest way to ask for a file."""
    return next((tag for tag in _TAG.findall(PART.sub("", name))[::-1] if _matches(names, tag) == [name]), name)


def choose(where: str, names: Collection[str], tag: str | None, sizes: Callable[[], Mapping[str, int]]) -> str:
    every = models(names)
    found = _matches(every, tag) if tag else every
    if len(found) == 1:
        return found[0]
    if not every:
        raise StartError(
            Cause.MODEL_NOT_FOUND, f"{where} holds no GGUF model.", "name a repository or folder that does"
        )
    known, (room, _) = sizes(), available_memory()
    totals = {name: sum(known.get(part, 0) for part in part_names(name)) for name in found or every}
    offered = sorted(totals, key=totals.__getitem__)
    fitting = [name for name in offered if totals[name] * HEADROOM[0] + HEADROOM[1] <= room]
    best = ([name for name in fitting if not _FLOATS.search(_label(name, every))] or fitting or offered[:1])[-1]
    problem = f"no GGUF file for {tag}. It has" if not found else f"{len(found)} GGUF models"
    listed = ", ".join(f"{_label(name, every)} ({size_text(totals[name])})" for name in offered)
    why = (
        f"the largest that fits this machine's {size_text(room)}" if fitting else "the smallest, though none fits here"
    )
    fix = f"name one, such as {where}:{_label(best, every)}, which is {why}"
    raise StartError(Cause.MODEL_NOT_FOUND, f"{where} has {problem}: {listed}.", fix)


def projectors(names: Collection[str]) -> list[str]:
    """The mmproj files, those in the engine's own float type first."""
    return sorted((name for name in names if _is("mmproj", name)), key=lambda name: ("bf16" not in name.lower(), name))
