"""Reads the adapters that the flags name before any weight is loaded, and others when they are asked for."""

import contextlib
from collections.abc import Callable, Iterator

from firstlight.checkpoint.adapters import SavedAdapter
from firstlight.config.lora import LoRARequest
from firstlight.console import log
from firstlight.errors import StartError
from firstlight.frontend.adapters import Adapters
from firstlight.ir.adapters import Adapter
from firstlight.models.adapting import AdapterRoom

Find = Callable[[str], SavedAdapter]  # from a folder or a hub id


@contextlib.contextmanager
def naming(request: LoRARequest) -> Iterator[None]:
    try:
        yield
    except StartError as error:
        message = f"The adapter {request.name!r:.200} cannot be loaded. {error.message}"
        raise StartError(error.cause, message, *error.fixes) from error


def check_adapters(room: AdapterRoom | None, dtype: str, listed: dict[LoRARequest, SavedAdapter]) -> list[str]:
    """As `load_adapters` would. Returns notices."""
    if room is None:
        return []
    notices = []
    for request, saved in listed.items():
        with naming(request):
            notices += room.fit(request.name, saved, dtype).notices
    return notices


def load_adapters(
    room: AdapterRoom | None, dtype: str, find: Find, listed: dict[LoRARequest, SavedAdapter]
) -> Adapters:
    if room is None:
        return Adapters()

    def read(request: LoRARequest, saved: SavedAdapter | None = None) -> Adapter:
        with naming(request):
            saved = saved or find(request.path)
            adapter, notices = room.fit(request.name, saved, dtype)
        rank = max((own.rank for own in adapter.factors.values()), default=0)
        base = f", trained on {saved.base!r:.200}" if saved.base else ""
        log.info(
            "Adapter %r: %d modules of rank up to %d, in %s%s.", request.name, len(adapter.factors), rank, dtype, base
        )
        for notice in notices:
            log.warning("%s", notice)
        return adapter

    adapters = Adapters(read, room.limits.kept)
    for request, saved in listed.items():
        adapters.put(request, read(request, saved))
    return adapters
