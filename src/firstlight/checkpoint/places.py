"""Where a checkpoint's files come from: a folder, the hub or ModelScope, behind one interface."""

import glob
import tempfile
from dataclasses import dataclass
from pathlib import Path

from firstlight.checkpoint.gguf.header import MAX_HEADER_BYTES, ShortHeaderError, parse_header, part_names
from firstlight.checkpoint.hub import Hub, names_in
from firstlight.checkpoint.modelscope import ModelScope

HEADER_TRIES = (2**18, 2**23, 2**25, MAX_HEADER_BYTES)


@dataclass(frozen=True)
class Folder:
    path: Path

    def names(self) -> list[str]:
        return names_in(self.path)

    def sizes(self) -> dict[str, int]:
        return {name: (self.path / name).stat().st_size for name in self.names() if (self.path / name).exists()}

    def fetch(self, patterns: list[str]) -> Path:
        return self.path


Place = Folder | Hub | ModelScope


def fetch_gguf(place: Place, name: str) -> Path:
    return place.fetch([glob.escape(part) for part in part_names(name)]) / name


class Previews:
    """GGUF files of which only the header is downloaded, which is enough to plan with. The rest is a hole."""

    def __init__(self) -> None:
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def of(self, place: Place, name: str) -> Path:
        """The file itself, where that is as easy to have."""
        parts = part_names(name)
        if not isinstance(place, Hub) or all(map(place.has_cached, parts)):
            return fetch_gguf(place, name)
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="firstlight-")
        folder, sizes = Path(self._folder.name), place.sizes()
        if not all(self._write(place, part, folder / Path(part).name, sizes[part]) for part in parts if part in sizes):
            return fetch_gguf(place, name)
        return folder / Path(name).name

    def _write(self, hub: Hub, name: str, path: Path, size: int) -> bool:
        for length in HEADER_TRIES:
            if not (start := hub.start_of(name, length)):
                return False
            path.write_bytes(start)
            try:
                header = parse_header(path, start, size)
            except ShortHeaderError:
                continue
            with path.open("r+b") as file:  # a tensor that is there in part would be misread
                file.truncate(min((tensor.offset for tensor in header.tensors.values()), default=size))
                file.truncate(size)
            break
        return True
