"""A checked request on its way into the engine."""

import hashlib
import time
from dataclasses import dataclass, field

from firstlight.config.sampling import SamplingParams
from firstlight.frontend.constraint import Grammars
from firstlight.ir.batch import Picture
from firstlight.ir.floats import Array
from firstlight.ir.state import BLOCK_TOKENS


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    text: str | None = None
    cache_salt: str | None = None
    pictures: tuple[Picture, ...] = ()

    @property
    def extra_keys(self) -> dict[int, bytes]:
        """By block: what its cache depends on besides its tokens. Later blocks inherit it through their parents."""
        extra_keys = {0: b"salt:" + hashlib.sha256(self.cache_salt.encode()).digest()} if self.cache_salt else {}
        for picture in self.pictures:
            block, offset = divmod(picture.start, BLOCK_TOKENS)
            extra_keys[block] = extra_keys.get(block, b"") + b"picture:" + bytes([offset]) + picture.key
        return extra_keys


@dataclass(eq=False)
class Request:
    id: str
    prompt: Prompt
    params: SamplingParams
    max_tokens: int  # within the context
    stream: bool = False  # report every step, not only the end
    priority: int = 0
    allowed: Array | None = None  # a token mask
    bad_words: list[list[int]] = field(default_factory=list)
    grammars: Grammars | None = None
    visible: frozenset[int] = frozenset()  # special tokens that stay in the text, for a parser to find
    arrived: float = field(default_factory=time.monotonic)
