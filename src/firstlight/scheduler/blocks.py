"""The cache's blocks: who holds them, and which finished ones can be found again by their content."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Reversible


class BlockPool:
    """Reuses a block that was touched before a fresh one, and evicts a cached one only when neither is left.

    Discarded blocks are the exception: they stay findable, but beyond `allowance` of them the oldest go ahead of
    fresh ones. Slots of recurrent state are pooled in the same way.
    """

    def __init__(self, size: int, allowance: int = 0) -> None:
        self.size, self.allowance = size, allowance
        self._touched = 0
        self._holders: dict[int, int] = {}
        self._spare: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._discarded: OrderedDict[int, None] = OrderedDict()  # likewise
        self._kept: set[int] = set()  # held blocks that an earlier holder wants cached, whatever the last one says
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.size - len(self._holders)

    def allocate(self) -> int:
        if self._spare:
            block = self._spare.pop()
        elif self._touched < self.size and len(self._discarded) <= self.allowance:
            block, self._touched = self._touched, self._touched + 1
        else:
            block, _ = (self._discarded or self._evictable).popitem(last=False)
            del self._by_key[self._keys.pop(block)]
        self._holders[block] = 1
        return block

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def __getitem__(self, key: bytes) -> int:
        return self._by_key[key]

    def is_held(self, block: int) -> bool:
        return block in self._holders

    def hold(self, block: int) -> None:
        self._evictable.pop(block, None)
        self._discarded.pop(block, None)
        self._holders[block] = self._holders.get(block, 0) + 1

    def publish(self, block: int, key: bytes) -> None:
        if key not in self._by_key and block not in self._keys:
            self._by_key[key], self._keys[block] = block, key

    def release(self, blocks: Reversible[int]) -> None:
        """The tail goes first, so that a prefix outlives what follows it."""
        for block in reversed(blocks):
            self._let_go(block, self._evictable)

    def keep(self, block: int, key: bytes) -> None:
        """Release a full block, and see that its content stays cached, here or in the block that has its key."""
        self.publish(block, key)
        cached = self._by_key[key]
        self.hold(cached)
        self._kept.add(cached)
        self.release([cached, block])

    def discard(self, block: int) -> None:
        """Release a block whose content is not worth touching fresh memory for."""
        self._let_go(block, self._evictable if block in self._kept else self._discarded)

    def _let_go(self, block: int, queue: OrderedDict[int, None]) -> None:
        self._holders[block] -= 1
        if self._holders[block] == 0:
            del self._holders[block]
            self._kept.discard(block)
            if block in self._keys:
                queue[block] = None
            else:
                self._spare.append(block)

    def forget_all(self) -> None:
        self._spare += [*self._evictable, *self._discarded]
        self._evictable.clear()
        self._discarded.clear()
        self._by_key.clear()
        self._keys.clear()

    def audit(self, held: Iterable[int]) -> None:
        """Raise unless the books match `held`, every block of every running sequence."""
        if Counter(held) != self._holders:
            raise AssertionError("the holder counts differ from the sequences' tables")
        if sorted([*self._holders, *self._spare, *self._evictable, *self._discarded]) != list(range(self._touched)):
            raise AssertionError("a block is lost, or is in two places")
        if {block: key for key, block in self._by_key.items()} != self._keys or self._keys.keys() & set(self._spare):
            raise AssertionError("the prefix index is inconsistent")
