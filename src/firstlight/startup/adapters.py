"""Reads the adapters that the flags name before any weight is loaded, and others when they are asked for."""

import contextlib
from collections.abc import Callable, Iterator

from firstlight.checkpoint.adapters import TEMPLATE, SavedAdapter
from firstlight.config.lora import LoRARequest
from firstlight.console import log
from firstlight.errors import StartError
from firstlight.frontend.adapters import AdapterRegistry
from firstlight.ir.adapters import Adapter
from firstlight.models.adapting import AdapterTargets

Find = Callable[[str], SavedAdapter]  # from a folder or a hub id


@contextlib.contextmanager
def naming(request: LoRARequest) -> Iterator[None]:
    """Says which adapter an error is about."""
    try:
        yield
    except StartError as error:
        message = f"The adapter {request.name!r:.200} cannot be loaded. {error.message}"
        raise StartError(error.cause, message, *error.fixes) from error


def check_adapters(targets: AdapterTargets | None, dtype: str, listed: dict[LoRARequest, SavedAdapter]) -> list[str]:
    """Raises what `load_adapters` would, and keeps nothing. Returns notices."""
    if targets is None:
        return []
    notices = []
    for request, saved in listed.items():
        with naming(request):
            notices += targets.fit(request.name, saved, dtype).notices
    return notices


def load_adapters(
    targets: AdapterTargets | None,
    dtype: str,
    find: Find,
    listed: dict[LoRARequest, SavedAdapter],
    chat_template: str | None,
) -> AdapterRegistry:
    if targets is None:
        return AdapterRegistry()

    def read(request: LoRARequest, saved: SavedAdapter | None = None) -> Adapter:
        with naming(request):
            saved = saved or find(request.path)
            adapter, notices = targets.fit(request.name, saved, dtype)
        rank = max((own.rank for own in adapter.factors.values()), default=0)
        base = f", trained on {saved.base!r:.200}" if saved.base else ""
        log.info(
            "Adapter %r: %d modules of rank up to %d, in %s%s.", request.name, len(adapter.factors), rank, dtype, base
        )
        if saved.chat_template and saved.chat_template.strip() != (chat_template or "").strip():
            notices.append(
                f"The adapter {request.name!r:.200} was saved with another chat template than the one in use. "
                f"If it was trained with that, give its {TEMPLATE} to --chat-template."
            )
        for notice in notices:
            log.warning("%s", notice)
        return adapter

    adapters = AdapterRegistry(read, targets.limits.kept)
    for request, saved in listed.items():
        adapters.put(request, read(request, saved))
    return adapters
