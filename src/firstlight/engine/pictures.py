"""Has pictures encoded between steps, a slice of time each, so that a large one holds up no other request."""

from collections.abc import Iterable, Sequence

from firstlight.engine.generation import Generation
from firstlight.ir.batch import EncoderOrder, Picture
from firstlight.workers.base import Workers

MOST_READY = 4  # pictures whose features the ranks hold


class PictureQueue:
    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._ready: list[bytes] = []  # oldest first
        self._wanted: dict[bytes, Picture] = {}
        self._current: bytes | None = None

    def reach(self, pictures: Sequence[Picture], start: int) -> int | None:
        """Where a sequence that is at `start` must stop for a picture. That picture is then wanted."""
        for picture in pictures:
            if picture.end > start and picture.key not in self._ready:
                self._wanted[picture.key] = picture
                return max(start, picture.start)
        return None

    def work(self, generations: Iterable[Generation], seconds: float, is_idle: bool) -> bool:
        """Call it after scheduling. Returns whether a picture was worked on."""
        if not (self._wanted or self._ready or self._current):
            return False
        needed, in_use = set[bytes](), set[bytes]()
        for generation in generations:
            sequence = generation.sequence
            keys = [picture.key for picture in generation.request.prompt.pictures if picture.end > sequence.computed]
            needed.update(keys)
            in_use.update(keys[: sequence.running])
        before, pixels = (self._current, list(self._ready)), None
        self._ready = [key for key in self._ready if key in needed]
        wanted, self._wanted = [item for item in self._wanted.values() if item.key in needed], {}
        if self._current not in needed:
            self._current = None
        if wanted and self._current is None:
            picture = min(wanted, key=lambda item: (item.key not in in_use, item.pixels.size))
            if self._make_room(in_use, may_evict=is_idle or picture.key in in_use):
                self._current, pixels = picture.key, picture.pixels
        if self._current is None and (None, self._ready) == before:
            return False
        if self._workers.encode(EncoderOrder(self._current, pixels, seconds, frozenset(self._ready))) and self._current:
            self._ready.append(self._current)
            self._wanted.pop(self._current, None)
            self._current = None
        return True

    def _make_room(self, in_use: set[bytes], may_evict: bool) -> bool:
        """Features that were made ahead give way only where nothing could go on otherwise."""
        spare = [key for key in self._ready if key not in in_use]
        if len(self._ready) == MOST_READY and spare and may_evict:
            self._ready.remove(spare[-1])
        return len(self._ready) < MOST_READY
