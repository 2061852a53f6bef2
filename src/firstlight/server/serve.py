"""Runs the HTTP server until it is told to stop, or its engine dies."""

import asyncio
import contextlib
import gc
import signal
import socket
import sys
import threading
from collections.abc import Iterator

import uvicorn

from firstlight.console import log
from firstlight.engine.async_engine import AsyncEngine
from firstlight.errors import EngineError, RequestError
from firstlight.server.address import BACKLOG, url_of
from firstlight.server.app import build_app
from firstlight.server.connection import Connection
from firstlight.server.preflight import tls_context
from firstlight.server.service import Service
from firstlight.server.status_line import report_statistics
from firstlight.startup.plan import StartPlan
from firstlight.startup.start import Started

KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep an idle connection, so that they close first
DRAIN_SECONDS = 0.3  # for clients to read the error that ends their stream
ENDING_SECONDS = 1  # of the shutdown timeout, kept for that and for the exit
SWITCH_SECONDS = 0.001  # how long the engine's thread may have to wait for the GIL


class _Server(uvicorn.Server):
    """Sleeps until `stop` is set, where uvicorn would poll, and gives open requests a deadline."""

    def __init__(self, config: uvicorn.Config, service: Service, stop: asyncio.Event) -> None:
        super().__init__(config)
        self._service, self._stop = service, stop

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, self._on_signal)
        yield

    def _on_signal(self) -> None:
        if self._stop.is_set():
            self._cut_off()
        self._stop.set()

    def _cut_off(self) -> None:
        for part in (self._service.async_engine, self._service.offload):
            part.end_all(RequestError("The server is shutting down.", status=503))
        asyncio.get_running_loop().call_later(DRAIN_SECONDS, self._drop_connections)

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    async def main_loop(self) -> None:
        await self._stop.wait()
        seconds = 0 if self._service.async_engine.failure else self._service.settings.shutdown_timeout
        if seconds and (load := self._service.async_engine.load):
            log.info("Stopping within %g seconds. %d requests are open; a second signal ends them now.", seconds, load)
        asyncio.get_running_loop().call_later(max(0, seconds - min(ENDING_SECONDS, seconds / 2)), self._cut_off)


def _config(service: Service, plan: StartPlan) -> uvicorn.Config:
    settings = service.settings
    config = uvicorn.Config(
        build_app(service, plan),
        http=Connection,
        lifespan="off",
        ws="none",
        backlog=BACKLOG,
        log_level=settings.uvicorn_log_level,
        access_log=not settings.disable_uvicorn_access_log,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )
    config.load()
    config.ssl = tls_context(settings)
    return config


async def serve(started: Started, listener: socket.socket, stop: asyncio.Event | None = None) -> None:
    settings, stop = started.plan.settings, stop or asyncio.Event()
    service = Service(settings, started.intake, AsyncEngine(started.engines, settings, stop.set), started.adapters)
    server = _Server(_config(service, started.plan), service, stop)
    reporting = None if settings.disable_log_stats else asyncio.create_task(report_statistics(started.engines))
    sys.setswitchinterval(SWITCH_SECONDS)
    gc.freeze()  # collections need not walk the objects of the start again
    # Scripts written for vLLM wait for these words.
    log.info("Application startup complete. Serving at %s", url := url_of(listener, bool(settings.ssl_certfile)))
    if listener.family != socket.AF_UNIX:  # no browser opens a socket file
        local = url.replace("//0.0.0.0:", "//localhost:").replace("//[::]:", "//localhost:")
        log.info("Try it in a browser at %s/", local)
    try:
        await server.serve([listener])
    finally:
        if reporting:
            reporting.cancel()
        service.close()
        gc.unfreeze()
    if failure := service.async_engine.failure:
        detail = failure if isinstance(failure, EngineError) else f"{type(failure).__name__}: {failure}"
        raise EngineError(f"The engine stopped. {detail}") from failure


@contextlib.contextmanager
def serving_in_background(started: Started, listener: socket.socket) -> Iterator[None]:
    loop, stop = asyncio.new_event_loop(), asyncio.Event()
    thread = threading.Thread(target=loop.run_until_complete, args=[serve(started, listener, stop)], daemon=True)
    thread.start()
    try:
        yield
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join()
        loop.close()
