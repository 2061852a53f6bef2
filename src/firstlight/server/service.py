"""What every route works with."""

import contextlib
import time

from starlette.datastructures import Headers
from starlette.types import Scope

from firstlight.config import limits
from firstlight.config.settings import Settings
from firstlight.engine.async_engine import AsyncEngine, OutputStream
from firstlight.errors import RequestError
from firstlight.frontend.adapters import AdapterRegistry
from firstlight.frontend.intake import Intake
from firstlight.ir.adapters import Adapter
from firstlight.server.ledger import Ledger
from firstlight.server.offload import Offload


class Service:
    def __init__(
        self, settings: Settings, intake: Intake, async_engine: AsyncEngine, adapters: AdapterRegistry | None = None
    ) -> None:
        self.settings, self.intake, self.async_engine = settings, intake, async_engine
        self.adapters = adapters or AdapterRegistry()
        self.model_name = settings.model_names[0]
        self.started = int(time.time())
        self.offload = Offload()
        self.bodies = Ledger(limits.ALL_BODIES_BYTES, "The server is receiving too much at once.")
        self.replies = Ledger(limits.ALL_REPLIES_BYTES, "The server is sending too much at once.")
        self._tracer = None
        if settings.otlp_traces_endpoint:
            from firstlight.server.tracing import Tracer

            self._tracer = Tracer(settings.otlp_traces_endpoint, self.model_name)

    def check_model(self, name: str | None) -> Adapter | None:
        """The adapter that a request's `model` names, or None for the model itself. It may read its files."""
        if not name or name in self.settings.model_names:
            return None
        if adapter := self.adapters.get(name):
            return adapter
        raise self.unknown_model(name)

    def unknown_model(self, name: str) -> RequestError:
        served = ", ".join([*self.settings.model_names, *self.adapters.listed])
        return RequestError(f"The model {name!r:.200} does not exist. This server has: {served:.2000}.", "model", 404)

    def name_of(self, adapter: Adapter | None) -> str:
        """A reply's `model`."""
        return adapter.name if adapter else self.model_name

    def traced(self, scope: Scope, outputs: OutputStream) -> contextlib.AbstractContextManager[None]:
        return self._tracer.span(dict(Headers(scope=scope)), outputs) if self._tracer else contextlib.nullcontext()

    def close(self) -> None:
        self.async_engine.close()
        if self._tracer:
            self._tracer.close()
