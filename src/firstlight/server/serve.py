"""Runs the HTTP server until it is told to stop, or its engine dies."""

import asyncio
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from firstlight.console import log
from firstlight.engine.start import Started
from firstlight.errors import EngineError
from firstlight.server.address import BACKLOG, url_of
from firstlight.server.app import build_app
from firstlight.server.bridge import Bridge
from firstlight.server.service import Service


async def serve(started: Started, listener: socket.socket, stop: asyncio.Event | None = None) -> None:
    settings, bridge = started.plan.settings, Bridge(started.engine)
    config = uvicorn.Config(
        build_app(Service(settings, started.intake, bridge)),
        lifespan="off",
        ws="none",
        backlog=BACKLOG,
        root_path=settings.root_path,
        log_level=settings.uvicorn_log_level,
    )
    server = uvicorn.Server(config)
    watching = [asyncio.create_task(event.wait()) for event in (bridge.failed, stop) if event]
    for task in watching:
        task.add_done_callback(lambda _: setattr(server, "should_exit", True))
    # Scripts written for vLLM wait for these words.
    log.info("Application startup complete. Serving at %s", url_of(listener))
    await server.serve([listener])
    bridge.close()
    if bridge.failure:
        raise EngineError(f"The engine stopped: {bridge.failure}") from bridge.failure


@contextmanager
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
