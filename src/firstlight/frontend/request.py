"""A checked request on its way into the engine."""

import hashlib
import time
from dataclasses import dataclass, field
from functools import cached_property

from firstlight.config.sampling import SamplingParams
from firstlight.frontend.grammars.constraint import Grammars
from firstlight.frontend.thinking import Thinking
from firstlight.ir.adapters import Adapter
from firstlight.ir.batch import NO_INDICES, Picture
from firstlight.ir.floats import Array
from firstlight.ir.state import BLOCK_TOKENS
from firstlight.runner.logit_rules import SharedRules


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    text: str | None = None
    cache_salt: str | None = None
    pictures: tuple[Picture, ...] = ()
    second_text: int = 0  # in a pair of texts: the first token whose type is 1
    unpooled: int = 0  # leading tokens, of an instruction, that a model may leave out of its mean
    adapter: Adapter | None = None

    @cached_property
    def extra_keys(self) -> dict[int, bytes]:
        """By block: what its cache depends on besides its tokens. Later blocks inherit it through their parents."""
        extra_keys = {0: b"salt:" + hashlib.sha256(self.cache_salt.encode()).digest()} if self.cache_salt else {}
        if self.adapter:
            extra_keys[0] = extra_keys.get(0, b"") + b"adapter:" + self.adapter.key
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
    pools: bool = False  # it wants the prompt's vector, and no tokens
    priority: int = 0
    allowed: Array | None = None  # a token mask
    end_tokens: list[int] = field(default_factory=list)  # the model's own, unless they are ignored
    stop_tokens: frozenset[int] = frozenset()  # those, and the request's
    rules: SharedRules | None = None
    repeated: Array = field(default_factory=lambda: NO_INDICES)  # the prompt's tokens under a repetition penalty
    grammars: Grammars | None = None
    visible: frozenset[int] = frozenset()  # special tokens that stay in the text, for a parser to find
    call: object | None = None  # in a server, shared by the prompts of one HTTP request; calls share the engine fairly
    seed: int = 0  # of the first choice; the engine sets it
    arrived: float = field(default_factory=time.monotonic)
    thinking: Thinking | None = None  # as it stands at the prompt's end, where reasoning has a budget
    begun: list[int] = field(default_factory=list)  # the prompt's last tokens, where they begin the grammar's answer
