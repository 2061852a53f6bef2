"""A GGUF file's metadata and its list of tensors, checked before any weight is read."""

import dataclasses
import functools
import math
import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from firstlight.checkpoint.files import check_not_a_stand_in, corrupt, unreadable
from firstlight.checkpoint.gguf.types import OTHER_TYPES, TYPES, TensorType
from firstlight.checkpoint.tensors import Tensor
from firstlight.console import listing
from firstlight.errors import Cause, StartError
from firstlight.ir.floats import Array

MAGIC = b"GGUF"
PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
MAX_HEADER_BYTES = 100_000_000
MAX_KEYS, MAX_TENSORS, MAX_ITEMS, MAX_AXES = 10_000, 100_000, 4_000_000, 4  # the items are of all lists together
NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
TEXT, LIST = 8, 9
_LENGTH = struct.Struct("<Q")


class ShortHeaderError(Exception):
    """The header goes on past the bytes at hand."""


@dataclass(frozen=True)
class Texts:
    """A list of strings, left in the file until it is needed: a vocabulary has hundreds of thousands."""

    stored: Tensor
    count: int

    def read(self) -> list[str]:
        content, texts, at, length = self.stored.read().tobytes(), [], 0, _LENGTH.unpack_from
        for _ in range(self.count):
            first = at + 8
            at = first + length(content, at)[0]
            texts.append(content[first:at].decode(errors="replace"))
        return texts


@dataclass(frozen=True)
class GgufTensor:
    path: Path
    kind: TensorType
    shape: tuple[int, ...]  # as NumPy has it: the last axis is a row
    offset: int

    @property
    def size(self) -> int:
        return math.prod(self.shape) // self.kind.length * self.kind.size

    def part(self, index: int) -> "GgufTensor":
        """Along the first axis."""
        return GgufTensor(self.path, self.kind, self.shape[1:], self.offset + index * (self.size // self.shape[0]))

    def rows(self) -> Array:
        """Floats, or the bytes that the type's `blocks` explains."""
        count, kind = math.prod(self.shape[:-1]), self.kind
        if kind.blocks is None:
            return Tensor(self.path, kind.name, (count, self.shape[-1]), self.offset).read()
        stored = Tensor(self.path, "U8", (count, self.size // count), self.offset).read()
        return kind.widen(stored) if kind.widen else stored

    def floats(self) -> Array:
        blocks = self.kind.blocks
        return blocks.decode(self.rows(), self.shape[-1]) if blocks else self.rows().astype(np.float32)


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: dict[str, Any]  # a list is an array, or Texts
    tensors: dict[str, GgufTensor]


class _Cursor:
    def __init__(self, path: Path, content: bytes | mmap.mmap) -> None:
        self.path, self.content, self.at, self.items = path, content, 4, 0

    def skip(self, size: int) -> int:
        """Returns where those bytes start."""
        self.at += size
        if self.at > MAX_HEADER_BYTES:
            raise corrupt(self.path, f"has a damaged header: it claims over {MAX_HEADER_BYTES:,} bytes")
        if self.at > len(self.content):
            raise ShortHeaderError
        return self.at - size

    def number(self, code: str) -> Any:
        return struct.unpack_from(f"<{code}", self.content, self.skip(struct.calcsize(f"<{code}")))[0]

    def count(self, code: str, most: int, what: str) -> int:
        count: int = self.number(code)
        if count > most:
            raise corrupt(self.path, f"has a damaged header: it claims {count:,} {what}, and the limit is {most:,}")
        return count

    def text(self) -> str:
        first = self.skip(self.number("Q"))
        return self.content[first : self.at].decode(errors="replace")

    def _texts(self, count: int) -> Texts:
        first, at, content, length = self.at, self.at, self.content, _LENGTH.unpack_from
        try:
            for _ in range(count):
                at += 8 + length(content, at)[0]
        except (struct.error, OverflowError):
            at += 8  # past the end, which `skip` reports
        self.skip(at - first)
        return Texts(Tensor(self.path, "U8", (at - first,), first), count)

    def value(self) -> Any:
        kind, count = self.number("I"), None
        if kind == LIST:
            kind, count = self.number("I"), self.count("Q", MAX_ITEMS - self.items, "more list items")
            self.items += count
        if kind == TEXT:
            return self.text() if count is None else self._texts(count) if count else None
        if kind not in NUMBERS:
            raise corrupt(self.path, f"has a damaged header: a value has the unknown type {kind}")
        if count is None:
            return self.number(NUMBERS[kind])
        dtype = np.dtype(f"<{NUMBERS[kind]}")
        first = self.skip(count * dtype.itemsize)
        return np.frombuffer(self.content[first : self.at], dtype)

    def tensor(self) -> tuple[str, GgufTensor]:
        name = self.text()
        shape = tuple(self.count("Q", 2**31, "rows") for _ in range(self.count("I", MAX_AXES, "axes")))[::-1] or (1,)
        number, offset = self.number("I"), self.number("Q")
        if number not in TYPES:
            kind = OTHER_TYPES.get(number, f"number {number}, perhaps from a fork of llama.cpp")
            message = f"In {self.path}, {name!r:.80} has a type that firstlight does not read: {kind}."
            raise StartError(Cause.QUANTIZATION_UNSUPPORTED, message, "use the model's Q4_K_M or Q8_0 file")
        if 0 in shape or shape[-1] % TYPES[number].length:
            raise corrupt(self.path, f"has a damaged header: {name!r:.80} is not in whole {TYPES[number].name} blocks")
        return name, GgufTensor(self.path, TYPES[number], shape, offset)


def parse_header(path: Path, content: bytes | mmap.mmap, size: int) -> Header:
    """`content` is the start of a file of `size` bytes."""
    check_not_a_stand_in(path, content[:100])
    if content[:4] != MAGIC:
        raise corrupt(path, "is not a GGUF file")
    cursor = _Cursor(path, content)
    if (version := cursor.number("I")) not in (2, 3):
        what = "is big-endian" if version in (2 << 24, 3 << 24) else f"has version {version}"
        message = f"{path} {what}, and firstlight reads little-endian GGUF of versions 2 and 3."
        raise StartError(Cause.CHECKPOINT_CORRUPT, message, "download a current copy, or convert the model again")
    tensors, keys = cursor.count("Q", MAX_TENSORS, "tensors"), cursor.count("Q", MAX_KEYS, "keys")
    metadata = {cursor.text(): cursor.value() for _ in range(keys)}
    listed = dict(cursor.tensor() for _ in range(tensors))
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment <= 0 or len(listed) != tensors:
        raise corrupt(path, "has a damaged header: a tensor is listed twice, or the alignment is wrong")
    base, end = -(-cursor.at // alignment) * alignment, 0
    for name, tensor in sorted(listed.items(), key=lambda item: item[1].offset):
        if tensor.offset < end:
            raise corrupt(path, f"has a damaged header: {name!r:.80} overlaps another tensor")
        end = tensor.offset + tensor.size
        listed[name] = dataclasses.replace(tensor, offset=base + tensor.offset)
    if listed and base + end > size:
        raise corrupt(path, f"is cut short: it has {size:,} of {base + end:,} bytes")
    return Header(path, metadata, listed)


@functools.lru_cache(maxsize=8)
def _parsed(path: Path, size: int, _changed: int) -> Header:
    if not size:
        raise corrupt(path, "is empty")
    with path.open("rb") as file, mmap.mmap(file.fileno(), min(size, MAX_HEADER_BYTES), prot=mmap.PROT_READ) as content:
        try:
            return parse_header(path, content, size)
        except ShortHeaderError:
            raise corrupt(path, f"is cut short: its {size:,} bytes end inside the header") from None


def read_header(path: Path) -> Header:
    try:
        status = path.stat()
        return _parsed(path, status.st_size, status.st_ctime_ns)
    except OSError as error:
        raise unreadable(path, error) from error


def part_names(name: str) -> list[str]:
    """The names of all the parts of a split file, from that of any one."""
    if not (found := PART.search(name)) or not int(found[2]):
        return [name]
    return [PART.sub(f"-{number + 1:05}-of-{found[2]}", name) for number in range(int(found[2]))]


def read_whole(path: Path) -> Header:
    """The first part's metadata, and every part's tensors."""
    paths = [path.with_name(name) for name in part_names(path.name)]
    if len(paths) > 1 and (missing := [part.name for part in paths if not part.exists()]):
        message = f"{path.parent} lacks {len(missing):,} of this model's {len(paths):,} parts: {listing(missing)}."
        raise StartError(Cause.CHECKPOINT_CORRUPT, message, "download the missing files into that folder")
    headers = [read_header(part) for part in paths]
    first, tensors = headers[0], {name: tensor for header in headers for name, tensor in header.tensors.items()}
    parts, expected = first.metadata.get("split.count"), first.metadata.get("split.tensors.count")
    if isinstance(parts, int) and max(parts, 1) != len(paths):
        message = f"{path} is one of {parts} parts, but its name does not say so."
        fix = f"put the parts side by side under their own names, such as NAME-00001-of-{parts:05}.gguf"
        raise StartError(Cause.CHECKPOINT_CORRUPT, message, fix)
    if len(paths) > 1 and isinstance(expected, int) and expected != len(tensors):
        raise corrupt(path, f"and its other parts hold {len(tensors):,} of {expected:,} tensors")
    return Header(first.path, first.metadata, tensors)
