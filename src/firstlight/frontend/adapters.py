"""The adapters that requests may ask for. Safe on any thread."""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from firstlight.config.lora import LoRARequest
from firstlight.console import log
from firstlight.errors import Cause, RequestError, StartError
from firstlight.frontend import turns
from firstlight.ir.adapters import Adapter

NOT_ENABLED = "Adapters need an engine started with --enable-lora (in Python, enable_lora=True)."
Read = Callable[[LoRARequest], Adapter]  # raises StartError


class _Entry(NamedTuple):
    """What stays of an adapter whose weights have left memory."""

    request: LoRARequest
    folder: str  # absolute, so that neither the working folder nor the hub can change what it means
    key: bytes


class AdapterRegistry:
    """It keeps the weights of `kept` adapters, and reads the others again when they are asked for.

    A request holds its own adapter, so nothing that happens here can reach it. Reading may take seconds, or download:
    keep `get`, `resolve`, `add` and `load` off an event loop.
    """

    def __init__(self, read: Read | None = None, kept: int = 0) -> None:
        self._read, self._kept = read, kept
        self._listed: dict[str, _Entry] = {}
        self._weights: OrderedDict[str, Adapter] = OrderedDict()  # the one that was used last comes last
        self._in_use = WeakValueDictionary[str, Adapter]()  # `_weights`, and any that a request still holds
        self._readers = WeakValueDictionary[str, Any]()  # a lock for each name that is being read
        self._pinned: set[str] = set()
        self._lock = threading.Lock()

    @property
    def listed(self) -> dict[str, LoRARequest]:
        """By name."""
        with self._lock:
            return {name: entry.request for name, entry in self._listed.items()}

    @property
    def at_hand(self) -> list[Adapter]:
        with self._lock:
            return list(self._weights.values())

    def get(self, name: str) -> Adapter | None:
        """None if no adapter has that name."""
        if (adapter := self._at_hand(name)) or name not in self._listed:
            return adapter
        with self._reading(name):  # those who waited here find what the first has read
            if (adapter := self._at_hand(name)) or not (entry := self._listed.get(name)):
                return adapter
            adapter = self._read_again(entry)
            with self._lock:
                if self._listed.get(name) is entry:  # unless it was unloaded meanwhile
                    self._keep(entry.request, adapter)
        return adapter

    def resolve(self, request: LoRARequest | None) -> Adapter | None:
        """The adapter for a prompt. A known name with another path is read from there."""
        if request is None:
            return None
        if not isinstance(request, LoRARequest):
            message = f"lora_request must be firstlight's LoRARequest, not {type(request).__name__}."
            raise RequestError(message, "lora_request")
        known = self.listed.get(request.name)
        is_known = known and known.path == request.path and not request.load_inplace
        return (self.get(request.name) if is_known else None) or self.load(request)

    def load(self, request: LoRARequest, replaces: bool = True) -> Adapter:
        """Reads its files. If that fails, an adapter of the same name stays as it was."""
        with self._reading(request.name):
            if not replaces and request.name in self._listed:
                message = f"An adapter {request.name!r:.200} has already been loaded. To replace it, set load_inplace."
                raise RequestError(message, "lora_name")
            self.put(request, adapter := self._read_for_request(request))
        return adapter

    def put(self, request: LoRARequest, adapter: Adapter) -> None:
        with self._lock:
            self._keep(replace(request), adapter)

    def unload(self, name: str) -> bool:
        with self._lock:
            self._weights.pop(name, None)
            self._in_use.pop(name, None)
            self._pinned.discard(name)
            return self._listed.pop(name, None) is not None

    def add(self, request: LoRARequest) -> bool:
        """vLLM's `add_lora`. The next three are its `remove_lora`, `list_loras` and `pin_lora`."""
        return self.resolve(request) is not None

    def remove(self, lora_int_id: int) -> bool:
        return sum(map(self.unload, self._names_of(lora_int_id))) > 0

    def ids(self) -> set[int]:
        return {request.lora_int_id for request in self.listed.values()}

    def pin(self, lora_int_id: int) -> bool:
        """Its weights are the last to be given up."""
        names = self._names_of(lora_int_id)
        with self._lock:
            self._pinned.update(names)
        return bool([name for name in names if self.get(name)])

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        """One thread at a time reads an adapter of one name. A server checks other requests meanwhile."""
        with self._lock:
            reader = self._readers.setdefault(name, threading.Lock())
        with turns.current.turn.aside(), reader:
            yield

    def _at_hand(self, name: str) -> Adapter | None:
        with self._lock:
            if adapter := self._in_use.get(name):
                self._keep(self._listed[name].request, adapter)
            return adapter

    def _names_of(self, lora_int_id: int) -> list[str]:
        return [name for name, request in self.listed.items() if request.lora_int_id == lora_int_id]

    def _keep(self, request: LoRARequest, adapter: Adapter) -> None:
        self._listed[request.name] = _Entry(request, adapter.folder, adapter.key)
        self._weights[request.name] = self._in_use[request.name] = adapter
        self._weights.move_to_end(request.name)
        if len(self._weights) > self._kept:
            del self._weights[min(self._weights, key=self._pinned.__contains__)]

    def _read_again(self, entry: _Entry) -> Adapter:
        try:
            adapter = self._read_for_request(replace(entry.request, lora_path=entry.folder))
        except RequestError as error:
            message = f"The adapter had left memory, as --max-cpu-loras is {self._kept}, and was read again. {error}"
            raise RequestError(message, "model", error.status) from None
        if adapter.key != entry.key:
            log.warning("The adapter %r had left memory and its files have changed. The new ones apply.", adapter.name)
        return adapter

    def _read_for_request(self, request: LoRARequest) -> Adapter:
        if self._read is None:
            raise RequestError(NOT_ENABLED, "lora_request")
        try:
            return self._read(request)
        except StartError as error:
            fixes = "; ".join(error.fixes)
            message = f"{error.message} Fix: {fixes}{'' if fixes.endswith('?') else '.'}"
            raise RequestError(message, "lora_path", 404 if error.cause is Cause.MODEL_NOT_FOUND else 400) from None
