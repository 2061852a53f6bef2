"""The life of one POST: read it, check it off the event loop, answer it, and stop all that when its client leaves."""

import asyncio
import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple, Protocol, cast

import msgspec
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from firstlight.config import limits
from firstlight.console import log
from firstlight.engine.async_engine import OutputStream
from firstlight.engine.delta import Delta
from firstlight.errors import RequestError
from firstlight.frontend.request import Request
from firstlight.frontend.turns import checkpoint
from firstlight.server.parsing import decode, id_in
from firstlight.server.replies import Json, error_response
from firstlight.server.service import Service

STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
INLINE_BYTES = 64 << 10  # of a reply or a chunk that the event loop writes itself
PIECE_BYTES = 256 << 10
LOOP_SECONDS = 0.005  # for which one stream may keep the event loop
KEEP_ALIVE_SECONDS = 15  # of silence in a stream, as while a long prompt is read; clients and proxies give up on more


class Exchange(Protocol):
    """One checked call to a route that generates. Its methods run on any thread, one at a time."""

    requests: list[Request]
    streams: bool

    def size_of(self, delta: Delta) -> int:
        """Roughly the bytes that a delta becomes."""

    def reply(self, deltas: list[Delta]) -> Json: ...


class StreamingExchange(Exchange, Protocol):
    """What an exchange also has if its `streams` can be true."""

    def events(self, delta: Delta) -> Iterable[bytes]: ...

    def last_events(self, error: Exception | None) -> Iterable[bytes]: ...

    def keep_alive(self) -> bytes:
        """What a stream sends to show that it is still there."""


# Runs off the event loop, may be slow, and may raise RequestError. A route that generates nothing returns its reply.
Handler = Callable[[Service, Json, str], Exchange | Json | str]


class Post(NamedTuple):
    """A route that takes a JSON body."""

    handler: Handler
    body: type[msgspec.Struct]  # what /openapi.json describes
    summary: str


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise RequestError(f"The request is larger than the limit of {limits.BODY_BYTES >> 20} MiB.", status=413)


async def _send_body(send: Send, content: bytes, is_last: bool) -> None:
    """In pieces, so that the socket's buffer never holds a second copy."""
    for start in range(0, len(content) or is_last, PIECE_BYTES):
        more = not is_last or start + PIECE_BYTES < len(content)
        await send({"type": "http.response.body", "body": content[start : start + PIECE_BYTES], "more_body": more})


async def _written(service: Service, write: Callable[[], bytes], size: int) -> bytes:
    return write() if size <= INLINE_BYTES else await service.offload.run(write, size)


async def _whole(service: Service, exchange: Exchange, outputs: OutputStream) -> bytes:
    deltas = [delta async for delta in outputs]
    size = sum(map(exchange.size_of, deltas))
    return await _written(service, lambda: msgspec.json.encode(exchange.reply(deltas)), size)


def _prepare(service: Service, handler: Handler, fields: Json, request_id: str) -> Exchange | bytes | str:
    """Bytes are a reply in JSON, and a string is one in plain text."""
    if isinstance(exchange := handler(service, fields, request_id), str):
        return exchange
    if isinstance(exchange, dict):
        return msgspec.json.encode(exchange)
    if service.settings.enable_log_requests:
        for request in exchange.requests:
            checkpoint()
            log.info("Request %s: %r, %r", request.id, request.prompt.text or request.prompt.tokens, request.params)
    return exchange


async def answer(service: Service, handler: Handler, fields: Json, request_id: str) -> bytes:
    """A route's whole reply, for a caller that has no socket. It raises what the route would answer as an error."""
    work = partial(_prepare, service, handler, fields, id_in(fields) or request_id)
    exchange = await service.offload.run(work, 0, limits.CHECK_SECONDS)
    if isinstance(exchange, (bytes, str)):
        return exchange.encode() if isinstance(exchange, str) else exchange
    if exchange.streams:
        raise RequestError("This reply cannot be streamed.", "stream")
    with service.async_engine.submit(exchange.requests) as outputs:
        return await _whole(service, exchange, outputs)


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
        body, began, hold = bytearray(), time.monotonic(), reserved.enter_context(self._service.bodies.account())
        while True:
            seconds = began + limits.BODY_SECONDS + len(body) / limits.BODY_RATE - time.monotonic()
            try:
                message = await asyncio.wait_for(receive(), min(seconds, limits.BODY_SILENCE_SECONDS))
            except asyncio.TimeoutError:
                least = f"at least {limits.BODY_RATE >> 10} KiB a second"
                raise RequestError(
                    f"The request's body stopped arriving. It must come at {least}.", status=408
                ) from None
            if message["type"] == "http.disconnect":
                raise RequestError("The client left.")
            hold(len(message.get("body", b"")))
            body += message.get("body", b"")
            _check_size(len(body))
            if not message.get("more_body"):
                return body

    def _prepare(self, body: bytearray, scope: Scope) -> Exchange | bytes | str:
        fields, state = decode(body), scope["state"]
        priority = Headers(scope=scope).get("x-vllm-priority")  # gateways set it, and it overrules the body
        if priority and self._service.settings.scheduling_policy == "priority":
            fields["priority"] = priority
        if not state["id_is_from_header"]:
            state["request_id"] = id_in(fields) or state["request_id"]
        return _prepare(self._service, self._handler, fields, state["request_id"])

    async def _answer(self, body: bytearray, reserved: ExitStack, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        try:
            work = partial(self._prepare, body, scope)
            exchange = await service.offload.run(work, len(body), limits.CHECK_SECONDS)
            body.clear()
            reserved.close()
            kind = b"text/plain; charset=utf-8" if isinstance(exchange, str) else b"application/json"
            if isinstance(exchange, (bytes, str)):
                content = exchange.encode() if isinstance(exchange, str) else exchange
            else:
                with service.async_engine.submit(exchange.requests) as outputs, service.traced(scope, outputs):
                    if exchange.streams:
                        await self._stream(cast(StreamingExchange, exchange), outputs, send)
                        return
                    content = await _whole(service, exchange, outputs)
            del exchange
            if len(content) > PIECE_BYTES:
                reserved.enter_context(service.replies.account())(len(content))
        except Exception as error:
            await error_response(error, scope)(scope, receive, send)
            traceback.clear_frames(error.__traceback__)  # they hold the request, in a cycle
            return
        headers = [(b"content-length", str(len(content)).encode()), (b"content-type", kind)]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await _send_body(send, content, is_last=True)

    async def _stream(self, exchange: StreamingExchange, outputs: OutputStream, send: Send) -> None:
        spoke, speaking = time.monotonic(), asyncio.Lock()

        def joined(delta: Delta) -> bytes:
            return b"".join(exchange.events(delta))

        async def break_silences() -> None:
            nonlocal spoke
            while True:
                await asyncio.sleep(spoke + KEEP_ALIVE_SECONDS - time.monotonic())
                async with speaking:
                    if time.monotonic() >= spoke + KEEP_ALIVE_SECONDS:
                        await _send_body(send, exchange.keep_alive(), False)
                        spoke = time.monotonic()

        await send({"type": "http.response.start", "status": 200, "headers": list(STREAM_HEADERS)})
        failure, due = None, 0.0
        keeping = asyncio.create_task(break_silences())
        try:
            async for delta in outputs:
                async with speaking:
                    if content := await _written(self._service, partial(joined, delta), exchange.size_of(delta)):
                        await _send_body(send, content, False)
                        spoke = time.monotonic()
                if outputs.is_behind and time.monotonic() > due:
                    await asyncio.sleep(0)
                    due = time.monotonic() + LOOP_SECONDS
        except Exception as error:
            failure = error
        finally:
            keeping.cancel()
        await _send_body(send, b"".join(exchange.last_events(failure)), is_last=True)
