"""What a shared library needs and offers, read without loading it."""

import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Span = tuple[int, int]  # an offset in the file, and a size
_WEAK_VERSION, _GLOBAL_BINDING = 2, 1
_SYMBOL = struct.Struct("<IBxH16x")


@dataclass(frozen=True)
class Elf:
    path: Path
    machine: str
    soname: str | None
    needed: tuple[str, ...]
    rpath: tuple[Path, ...]  # empty if there is a RUNPATH, which overrides it
    runpath: tuple[Path, ...]
    versions_needed: dict[str, list[str]]  # by library
    versions_defined: frozenset[str]
    sections: dict[str, Span]


def _folders(entries: list[str], origin: Path) -> tuple[Path, ...]:
    joined = ":".join(entries).replace("${ORIGIN}", str(origin)).replace("$ORIGIN", str(origin))
    return tuple(Path(folder) for folder in joined.split(":") if folder)


def _parse(path: Path, file: Any) -> Elf:
    tags: dict[str, list[str]] = {"needed": [], "soname": [], "rpath": [], "runpath": []}
    wanted: dict[str, list[str]] = {}
    defined: set[str] = set()
    sections = {}
    for section in file.iter_sections():
        if section["sh_type"] != "SHT_NOBITS":
            sections[section.name] = (section["sh_offset"], section["sh_size"])
        if section["sh_type"] == "SHT_DYNAMIC":
            for tag in section.iter_tags():
                if (kind := str(tag["d_tag"]).removeprefix("DT_").lower()) in tags:
                    tags[kind].append(getattr(tag, kind))
        elif section["sh_type"] == "SHT_GNU_verneed":
            for library, versions in section.iter_versions():
                wanted[library.name] = [each.name for each in versions if not each["vna_flags"] & _WEAK_VERSION]
        elif section["sh_type"] == "SHT_GNU_verdef":
            defined.update(next(names).name for _, names in section.iter_versions())
    runpath = _folders(tags["runpath"], path.parent)
    rpath = () if runpath else _folders(tags["rpath"], path.parent)
    machine, soname = f"{file['e_machine']}/{file.elfclass}", next(iter(tags["soname"]), None)
    return Elf(path, machine, soname, tuple(tags["needed"]), rpath, runpath, wanted, frozenset(defined), sections)


def read_elf(path: Path) -> Elf | None:
    """None for a file that is absent, damaged or of another kind."""
    if not os.path.isfile(path):
        return None
    try:
        from elftools.elf.elffile import ELFFile

        with path.open("rb") as stream:
            return _parse(path, ELFFile(stream))
    except Exception:  # pyelftools raises all sorts on a damaged file
        return None


def _section(elf: Elf, name: str) -> bytes:
    offset, size = elf.sections.get(name, (0, 0))
    with elf.path.open("rb") as stream:
        stream.seek(offset)
        return stream.read(max(0, min(size, elf.path.stat().st_size - offset)))


def symbols(elf: Elf, defined: bool) -> frozenset[bytes]:
    """The symbols that it exports, or those that it cannot do without. pyelftools is too slow for PyTorch's."""
    table, names = _section(elf, ".dynsym"), _section(elf, ".dynstr")
    if not elf.machine.endswith("/64") or len(table) % _SYMBOL.size:
        return frozenset()
    return frozenset(
        names[start : names.find(b"\0", start)]
        for start, info, section in _SYMBOL.iter_unpack(table)
        if (section != 0 if defined else section == 0 and info >> 4 == _GLOBAL_BINDING)
    )
