"""The GPU code inside a shared library, from the headers of its fat binaries. NVIDIA does not document them."""

import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from firstlight.hardware.elf import read_elf

_MAGIC = 0xBA55ED50
_CONTAINER = struct.Struct("<I2xHQ")  # magic, header size, size of the entries
_ENTRY = struct.Struct("<H2xIQ12xI8xQ")  # kind, header size, payload size, architecture, flags
_KINDS = {1: "compute", 2: "sm"}
_SUFFIXES = {1 << 20: "a", 1 << 21: "f"}


def _entries(stream: BinaryIO, offset: int, end: int) -> Iterator[str]:
    while offset < end:
        stream.seek(offset)
        kind, header, payload, arch, flags = _ENTRY.unpack(stream.read(_ENTRY.size))
        if header < _ENTRY.size:
            raise ValueError("not a fat binary's entry")
        if kind in _KINDS:
            yield f"{_KINDS[kind]}_{arch}" + "".join(suffix for bit, suffix in _SUFFIXES.items() if flags & bit)
        offset += header + payload


def _containers(stream: BinaryIO, offset: int, end: int) -> Iterator[str]:
    while offset + _CONTAINER.size <= end:
        stream.seek(offset)
        magic, header, size = _CONTAINER.unpack(stream.read(_CONTAINER.size))
        if magic == 0:  # padding
            offset += 4
        elif magic == _MAGIC and header:
            yield from _entries(stream, offset + header, offset + header + size)
            offset += header + size
        else:
            raise ValueError("not a fat binary")


def gpu_code(path: Path) -> tuple[str, ...]:
    """Names such as sm_90a and compute_120. Empty if there is none, or if any part is not understood."""
    elf = read_elf(path)
    if elf is None or ".nv_fatbin" not in elf.sections:
        return ()
    offset, size = elf.sections[".nv_fatbin"]
    try:
        with path.open("rb", buffering=0) as stream:
            archs = set(_containers(stream, offset, offset + size))
    except (OSError, ValueError, OverflowError, struct.error):
        return ()
    return tuple(sorted(archs, key=lambda arch: (arch[0] == "c", int(re.sub(r"\D", "", arch)), arch)))
