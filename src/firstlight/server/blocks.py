"""A chat reply as a row of blocks, which is how Anthropic's API and the Responses API both see it."""

import uuid
from abc import abstractmethod
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field

from firstlight.engine.delta import Delta
from firstlight.server.bridge import Answers
from firstlight.server.chat import ChatCompletion
from firstlight.server.replies import Events, Json, event


@dataclass
class Block:
    index: int
    kind: str  # reasoning, content or call
    name: str  # of the function
    parts: list[str] = field(default_factory=list)
    key: str = field(default_factory=lambda: uuid.uuid4().hex[:24])

    @property
    def text(self) -> str:
        return "".join(self.parts)


class BlockExchange(ChatCompletion):
    """A subclass translates its request into a chat request, and says what each moment of the reply looks like."""

    blocks: list[Block]

    @abstractmethod
    def whole(self, last: Delta) -> Json: ...

    @abstractmethod
    def on_start(self) -> Iterator[Json]: ...

    @abstractmethod
    def on_open(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def on_text(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def on_close(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def on_end(self, last: Delta) -> Iterator[Json]: ...

    @abstractmethod
    def on_error(self, error: Exception) -> Json: ...

    def _absorb(self, delta: Delta) -> Iterator[Json]:
        for piece in self.pieces(self.count(delta)):
            goes_on = piece.kind == "arguments" or (self.blocks and piece.kind == self.blocks[-1].kind != "call")
            if not goes_on:
                yield from self.on_close(self.blocks[-1]) if self.blocks else ()
                self.blocks.append(Block(len(self.blocks), piece.kind, piece.text if piece.kind == "call" else ""))
                yield from self.on_open(self.blocks[-1])
            if piece.kind != "call":
                self.blocks[-1].parts.append(piece.text)
                yield self.on_text(self.blocks[-1], piece.text)

    async def reply(self, answers: Answers) -> Json:
        self.blocks = []
        (delta,) = [delta async for delta in answers]
        list(self._absorb(delta))
        return self.whole(delta)

    async def _moments(self, answers: Answers) -> AsyncIterator[Json]:
        self.blocks, started = [], False
        try:
            async for delta in answers:
                self.cached[delta.request] = delta.cached_tokens
                moments = [*(() if started else self.on_start()), *self._absorb(delta)]
                started = True
                if delta.finish_reason:
                    moments += [*(self.on_close(self.blocks[-1]) if self.blocks else ()), *self.on_end(delta)]
                for moment in moments:
                    yield moment
        except Exception as error:
            yield self.on_error(error)

    async def events(self, answers: Answers) -> Events:
        async for moment in self._moments(answers):
            yield event(self.numbered(moment), moment["type"])

    def numbered(self, moment: Json) -> Json:
        return moment
