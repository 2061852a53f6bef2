"""The cache's blocks: who holds them, and which finished ones can be found again by their content."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Reversible


class BlockPool:
    """Reuses a block that was touched before a fresh one, and evicts a cached one only when neither is left."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._touched = 0
        self._holders: dict[int, int] = {}
        self._spare: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.size - len(self._holders)

    def allocate(self) -> int:
        if self._spare:
            block = self._spare.pop()
        elif self._touched < self.size:
            block, self._touched = self._touched, self._touched + 1
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._by_key[self._keys.pop(block)]
        self._holders[block] = 1
        return block

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def is_held(self, block: int) -> bool:
        return block in self._holders

    def hold(self, block: int) -> None:
        self._evictable.pop(block, None)
        self._holders[block] = self._holders.get(block, 0) + 1

    def publish(self, block: int, key: bytes) -> None:
        if key not in self._by_key and block not in self._keys:
            self._by_key[key], self._keys[block] = block, key

    def release(self, blocks: Reversible[int]) -> None:
        """The tail goes first, so that a prefix outlives what follows it."""
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block] == 0:
                del self._holders[block]
                if block in self._keys:
                    self._evictable[block] = None
                else:
                    self._spare.append(block)

    def forget_all(self) -> None:
        self._spare += self._evictable
        self._evictable.clear()
        self._by_key.clear()
        self._keys.clear()

    def audit(self, held: Iterable[int]) -> None:
        """Raise unless the books match `held`, every block of every running sequence."""
        if Counter(held) != self._holders:
            raise AssertionError("the holder counts differ from the sequences' tables")
        if sorted([*self._holders, *self._spare, *self._evictable]) != list(range(self._touched)):
            raise AssertionError("a block is lost, or is in two places")
        if {block: key for key, block in self._by_key.items()} != self._keys or self._keys.keys() & set(self._spare):
            raise AssertionError("the prefix index is inconsistent")
