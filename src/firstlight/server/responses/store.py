"""The responses that are kept in memory, for `previous_response_id` and the routes that fetch them."""

import threading
import weakref
from collections import OrderedDict
from dataclasses import dataclass
from functools import cached_property

from firstlight.console import size_text
from firstlight.errors import RequestError
from firstlight.server.service import Service

STORE_BYTES = 256 << 20
STORE_RESPONSES = 10_000
ENTRY_BYTES = 200  # what Python spends on keeping one item


@dataclass(frozen=True)
class Record:
    """It holds only what its own request added, so a chain takes the memory of one conversation. All is JSON."""

    id: str
    owner: bytes  # the digest of the API key
    cache_salt: str | None
    previous: str | None
    inputs: list[bytes]
    outputs: dict[str, bytes]  # by id
    response: bytes

    @cached_property
    def size(self) -> int:
        parts = [*self.inputs, *self.outputs.values(), self.response, (self.cache_salt or "").encode()]
        return sum(len(part) + ENTRY_BYTES for part in parts)


class Store:
    """The least recently used response goes first. Safe on any thread.

    Using one counts as a later use of all that it builds on, so a chain is dropped from its end, and never broken.
    """

    def __init__(self, most_bytes: int = STORE_BYTES, most_responses: int = STORE_RESPONSES) -> None:
        self._most_bytes, self._most_responses = most_bytes, most_responses
        self._records: OrderedDict[str, Record] = OrderedDict()
        self._by_item: dict[str, Record] = {}
        self._lock = threading.Lock()
        self.size = 0

    @property
    def limits(self) -> str:
        return f"{self._most_responses:,} responses and {size_text(self._most_bytes)}"

    def put(self, record: Record) -> bool:
        """Whether it was kept: its chain may be larger than the whole store."""
        with self._lock:
            chain = self._use(record)
            if len(chain) > self._most_responses or sum(link.size for link in chain) > self._most_bytes:
                return False
            self._records[record.id] = record
            self._by_item |= dict.fromkeys(record.outputs, record)
            self.size += record.size
            self._use(record)
            while self.size > self._most_bytes or len(self._records) > self._most_responses:
                self._drop(next(iter(self._records.values())))
            return True

    def get(self, response_id: str, owner: bytes) -> Record:
        with self._lock:
            return self._find(response_id, owner, "response_id")

    def delete(self, response_id: str, owner: bytes) -> None:
        with self._lock:
            self._drop(self._find(response_id, owner, "response_id"))

    def chain(self, response_id: str, owner: bytes, param: str, cache_salt: str | None = None) -> list[Record]:
        """A response and those that it builds on, the first one first."""
        with self._lock:
            chain = self._use(self._find(response_id, owner, param, cache_salt))
        if missing := chain[-1].previous:
            message = f"Response '{response_id}' builds on '{missing}', which has been deleted or dropped."
            raise RequestError(f"{message} Send the whole conversation as input.", param, 404)
        return chain[::-1]

    def item(self, item_id: str, owner: bytes, cache_salt: str | None) -> tuple[bytes, Record]:
        with self._lock:
            if (record := self._by_item.get(item_id)) is None or not _may_read(record, owner, cache_salt):
                raise self._not_found(f"Item with id {item_id!r:.100}", "input")
            self._use(record)
            return record.outputs[item_id], record

    def _find(self, response_id: str, owner: bytes, param: str, cache_salt: str | None = None) -> Record:
        if (record := self._records.get(response_id)) is None or not _may_read(record, owner, cache_salt):
            raise self._not_found(f"Response with id {response_id!r:.100}", param)
        return record

    def _not_found(self, what: str, param: str) -> RequestError:
        kept = f"the latest {self.limits}, until it stops, each for its own API key and cache_salt"
        return RequestError(f"{what} not found. Unless store was false, this server keeps {kept}.", param, 404)

    def _use(self, record: Record) -> list[Record]:
        """Returns its chain from the end, as far as that is kept."""
        chain = [record]
        while earlier := self._records.get(chain[-1].previous or ""):
            chain.append(earlier)
        for link in chain:
            if link.id in self._records:
                self._records.move_to_end(link.id)
        return chain

    def _drop(self, record: Record) -> None:
        del self._records[record.id]
        for item_id in record.outputs:
            del self._by_item[item_id]
        self.size -= record.size


def _may_read(record: Record, owner: bytes, cache_salt: str | None) -> bool:
    """A request with no salt takes the record's."""
    return record.owner == owner and not (cache_salt and record.cache_salt and cache_salt != record.cache_salt)


_stores: "weakref.WeakKeyDictionary[Service, Store]" = weakref.WeakKeyDictionary()


def store_of(service: Service) -> Store:
    return _stores.get(service) or _stores.setdefault(service, Store())
