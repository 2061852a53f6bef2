"""A chat reply as a list of content blocks, which is how Anthropic's API and the Responses API both see it."""

import dataclasses
import itertools
import uuid
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field

from firstlight.engine.delta import Delta, Scored
from firstlight.frontend.parsers.output import Piece
from firstlight.ir.state import BLOCK_TOKENS
from firstlight.server.openai.chat import ChatCompletion
from firstlight.server.openai.token_spans import TokenSpans
from firstlight.server.replies import Json, event
from firstlight.server.service import Service


@dataclass
class ContentBlock:
    index: int
    kind: str  # reasoning, content or call
    name: str  # of the function
    call_id: str = ""  # where the model's format has ids of its own
    parts: list[str] = field(default_factory=list)
    logprobs: list[Scored] = field(default_factory=list)  # of content
    is_cut: bool = False  # the reply ended in the middle of it
    key: str = field(default_factory=lambda: uuid.uuid4().hex[:24])

    @property
    def text(self) -> str:
        return "".join(self.parts)


class ContentBlockExchange(ChatCompletion):
    """A subclass translates its request into a chat request, and says what each event of the reply looks like.

    With `prewarm`, the prompt is read into the prefix cache, and the one token that this draws is dropped.
    """

    def __init__(self, service: Service, fields: Json, request_id: str, prewarm: bool = False) -> None:
        super().__init__(service, fields | {"max_tokens": 1} if prewarm else fields, request_id)
        self.blocks: list[ContentBlock] = []
        self.model_name = service.name_of(self.requests[0].prompt.adapter)
        self._prewarm, self._caches = prewarm, service.settings.enable_prefix_caching
        self._size = 0
        self._spans = TokenSpans(self.tokenizer) if fields.get("logprobs") else None

    @abstractmethod
    def whole(self, last: Delta) -> Json: ...

    @abstractmethod
    def on_start(self) -> Iterator[Json]: ...

    @abstractmethod
    def on_idle(self) -> Iterator[Json]:
        """What shows that a silent stream is still there."""

    @abstractmethod
    def on_open(self, block: ContentBlock) -> Iterator[Json]: ...

    @abstractmethod
    def on_text(self, block: ContentBlock, text: str, logprobs: list[Scored]) -> Iterator[Json]: ...

    @abstractmethod
    def on_close(self, block: ContentBlock) -> Iterator[Json]: ...

    @abstractmethod
    def on_end(self, last: Delta) -> Iterator[Json]: ...

    @abstractmethod
    def on_error(self, error: Exception) -> Iterator[Json]: ...

    @property
    def cache_read(self) -> int:
        return sum(self.cached.values())

    @property
    def cache_written(self) -> int:
        """The tokens that a repeat of the prompt could read, and this request could not.

        The cache holds whole blocks, and a prompt's last token is always computed.
        """
        reusable = (self.prompt_tokens - 1) // BLOCK_TOKENS * BLOCK_TOKENS if self._caches else 0
        return max(0, reusable - self.cache_read)

    def size_of(self, delta: Delta) -> int:
        """The last delta counts as the whole reply, which its events may repeat."""
        self._size += (size := super().size_of(delta))
        return self._size if delta.finish_reason else size

    def _scored_pieces(self, delta: Delta) -> Iterator[tuple[Piece, list[Scored]]]:
        if self._spans is None:
            yield from ((piece, []) for piece in self.pieces(delta))
            return
        steps = (dataclasses.replace(delta, text=text, finish_reason=None) for text in self._spans.slices(delta))
        for step in itertools.chain(steps, [dataclasses.replace(delta, text="")]):
            for piece in self.pieces(step):
                claimed = self._spans.claim(piece.text) if piece.kind in ("reasoning", "content") else []
                yield piece, claimed if piece.kind == "content" else []

    def _absorb(self, delta: Delta, sends: bool) -> Iterator[Json]:
        """Adds a delta to the blocks. With `sends`, it yields a stream's events for that."""
        if self._prewarm:
            delta = dataclasses.replace(delta, text="", tokens=[], logprobs=[])
        for piece, logprobs in self._scored_pieces(self.count(delta)):
            goes_on = piece.kind == "arguments" or (self.blocks and piece.kind == self.blocks[-1].kind != "call")
            if not goes_on:
                yield from self._open(piece, sends)
            if piece.kind != "call":
                yield from self._extend(piece.text, logprobs, sends)
        if delta.finish_reason and not self.blocks and not self._prewarm:  # clients read the first block unchecked
            yield from self._open(Piece("content", ""), sends)
            yield from self._extend("", [], sends)
        if delta.finish_reason and self.blocks:
            last = self.blocks[-1]
            last.is_cut = not self.made_calls(delta) if last.kind == "call" else delta.finish_reason == "length"
            yield from self.on_close(last) if sends else ()

    def _open(self, piece: Piece, sends: bool) -> Iterator[Json]:
        yield from self.on_close(self.blocks[-1]) if self.blocks and sends else ()
        name = piece.text if piece.kind == "call" else ""
        self.blocks.append(ContentBlock(len(self.blocks), piece.kind, name, piece.call_id))
        yield from self.on_open(self.blocks[-1]) if sends else ()

    def _extend(self, text: str, logprobs: list[Scored], sends: bool) -> Iterator[Json]:
        self.blocks[-1].parts.append(text)
        self.blocks[-1].logprobs += logprobs
        yield from self.on_text(self.blocks[-1], text, logprobs) if sends else ()

    def reply(self, deltas: list[Delta]) -> Json:
        (delta,) = deltas
        list(self._absorb(delta, sends=False))
        return self.whole(delta)

    def first_events(self) -> list[Json]:
        """A stream's first events, unless they have been sent."""
        was_open, self._opened = self._opened, True
        return [] if was_open else list(self.on_start())

    def events(self, delta: Delta) -> Iterator[bytes]:
        self.cached[delta.request] = delta.cached_tokens
        payloads = [*self.first_events(), *self._absorb(delta, sends=True)]
        return map(self._event, [*payloads, *(self.on_end(delta) if delta.finish_reason else ())])

    def keep_alive(self) -> bytes:
        """Agents give up on a stream that has no events, and comments do not count."""
        return b"".join(map(self._event, self.on_idle()))

    def last_events(self, error: Exception | None) -> Iterator[bytes]:
        return map(self._event, self.on_error(error) if error else ())

    def _event(self, payload: Json) -> bytes:
        return event(self.numbered(payload), payload["type"])

    def numbered(self, payload: Json) -> Json:
        return payload
