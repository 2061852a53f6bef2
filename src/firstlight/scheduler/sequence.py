"""One stream of tokens, as the scheduler sees it."""

import hashlib
from array import array
from dataclasses import dataclass, field

from firstlight.ir.ops import BLOCK_TOKENS


@dataclass(eq=False)
class Sequence:
    """There is no prefill or decode phase: a sequence can run while it has tokens known but not computed."""

    tokens: list[int]
    order: tuple[int, int]  # priority, then arrival; the lowest goes first and is preempted last
    wanted: int  # the first position whose logits are still wanted
    extra_keys: dict[int, bytes] = field(default_factory=dict)  # by block: what its cache depends on besides tokens
    drafts: list[int] = field(default_factory=list)  # guesses at the tokens to come
    computed: int = 0
    cached: int | None = None  # tokens that the prefix cache supplied at first admission
    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    published: int = 0  # leading blocks that the pool already knows by key
    _keys: list[bytes] = field(default_factory=list)

    def block_key(self, index: int) -> bytes:
        """A hash of everything up to the end of a full block. SHA-256, so that equal keys mean equal content."""
        for block in range(len(self._keys), index + 1):
            parent = self._keys[-1] if self._keys else bytes(32)
            tokens = array("i", self.tokens[block * BLOCK_TOKENS : (block + 1) * BLOCK_TOKENS]).tobytes()
            self._keys.append(hashlib.sha256(parent + tokens + self.extra_keys.get(block, b"")).digest())
        return self._keys[index]

    def settle(self) -> None:
        """Call after appending sampled tokens. It takes back the work done on drafts that were wrong."""
        self.wanted = len(self.tokens) - 1
        self.computed = min(self.computed, self.wanted)
        self.drafts = []


@dataclass(frozen=True)
class Chunk:
    """A sequence's part of one step. The last `wanted` of its tokens need logits."""

    sequence: Sequence
    start: int
    tokens: list[int]
    wanted: int
