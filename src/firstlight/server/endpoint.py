"""The life of one POST: read and check it off the event loop, answer it, and stop the payload its client leaves."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack, aclosing
from typing import Protocol

from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from firstlight.config import limits
from firstlight.console import log
from firstlight.errors import RequestError
from firstlight.frontend.request import Request
from firstlight.server.async_engine import OutputStream
from firstlight.server.parsing import decode
from firstlight.server.replies import Events, Json, error_response, json_response
from firstlight.server.service import Service

STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Exchange(Protocol):
    """One checked call to a route that generates."""

    requests: list[Request]
    streams: bool

    async def reply(self, outputs: OutputStream) -> Json: ...

    def events(self, outputs: OutputStream) -> Events:
        """The whole stream, with any error inside it."""


# Runs off the event loop, may be slow, and may raise RequestError. A route that generates nothing returns its reply.
Handler = Callable[[Service, Json, str], Exchange | Json]


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise RequestError(f"The request is larger than the limit of {limits.BODY_BYTES >> 20} MiB.", status=413)


class Endpoint:
    def __init__(self, service: Service, handler: Handler) -> None:
        self._service, self._handler = service, handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as reserved:
            try:
                body = await self._read(scope, receive, reserved)
            except RequestError as error:
                await error_response(error, scope)(scope, receive, send)
                return
            answering = asyncio.create_task(self._answer(body, reserved, scope, receive, send))
            watching = asyncio.create_task(_disconnect(receive))
            try:
                await asyncio.wait([answering, watching], return_when=asyncio.FIRST_COMPLETED)
            finally:
                answering.cancel()
                watching.cancel()
            if answering.done():
                answering.result()

    async def _read(self, scope: Scope, receive: Receive, reserved: ExitStack) -> bytearray:
        announced = Headers(scope=scope).get("content-length", "")
        _check_size(int(announced) if announced.isdecimal() else 0)
        body = bytearray()
        while True:
            try:
                message = await asyncio.wait_for(receive(), limits.BODY_SILENCE_SECONDS)
            except asyncio.TimeoutError:
                raise RequestError("The request's body stopped arriving.", status=408) from None
            if message["type"] == "http.disconnect":
                raise RequestError("The client left.")
            reserved.enter_context(self._service.holding(len(message.get("body", b""))))
            body += message.get("body", b"")
            _check_size(len(body))
            if not message.get("more_body"):
                return body

    def _prepare(self, body: bytearray, request_id: str) -> Exchange | Json:
        exchange = self._handler(self._service, decode(bytes(body)), request_id)
        if self._service.settings.enable_log_requests and not isinstance(exchange, dict):
            for request in exchange.requests:
                log.info("Request %s: %r, %r", request.id, request.prompt.text or request.prompt.tokens, request.params)
        return exchange

    async def _answer(self, body: bytearray, reserved: ExitStack, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        try:
            exchange = await asyncio.to_thread(self._prepare, body, scope["state"]["request_id"])
            body.clear()
            reserved.close()
            if isinstance(exchange, dict):
                response = json_response(exchange)
            else:
                with service.async_engine.submit(exchange.requests) as outputs, service.traced(scope, outputs):
                    if exchange.streams:
                        await self._stream(exchange.events(outputs), send)
                        return
                    response = json_response(await exchange.reply(outputs))
        except Exception as error:
            response = error_response(error, scope)
        await response(scope, receive, send)

    @staticmethod
    async def _stream(events: Events, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": list(STREAM_HEADERS)})
        async with aclosing(events):
            async for piece in events:
                await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body"})
