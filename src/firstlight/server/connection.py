"""Limits on a connection itself, which uvicorn would keep for as long as a byte comes now and then."""

import asyncio
from http import HTTPStatus
from typing import Any

import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from firstlight.config import limits
from firstlight.errors import RequestError
from firstlight.server.replies import error_body


class Connection(HttpToolsProtocol):
    """Between replies, bytes are the next request's headers, or the rest of a body that nobody reads any more."""

    _deadline: asyncio.TimerHandle | None = None
    _write_watch: asyncio.TimerHandle | None = None
    _header_bytes = 0  # since the last that belonged to a body, so that trailers count too
    _is_in_body = False

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._become_idle()

    def connection_lost(self, exc: Exception | None) -> None:
        self._clear_deadline()
        self._stop_watching()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._deadline is None and (self.cycle is None or self.cycle.response_complete):
            message = f"The request's headers did not arrive within {limits.HEADER_SECONDS} seconds."
            self._deadline = self.loop.call_later(limits.HEADER_SECONDS, self._refuse, 408, message)
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > limits.HEADER_BYTES:
            self._refuse(431, f"The request's headers are larger than the limit of {limits.HEADER_BYTES >> 10} KiB.")

    def on_headers_complete(self) -> None:
        self._header_bytes, self._is_in_body = 0, True
        self._clear_deadline()
        if self.timeout_keep_alive_task:
            self.timeout_keep_alive_task.cancel()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes, self._is_in_body = 0, False
        if self._deadline:  # the unread body has ended, so the connection is idle
            self._become_idle()
        super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_writes(None)

    def resume_writing(self) -> None:
        self._stop_watching()
        super().resume_writing()

    def _become_idle(self) -> None:
        self._clear_deadline()
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)

    def _watch_writes(self, before: int | None) -> None:
        if (unsent := self.transport.get_write_buffer_size()) == before:
            self.transport.abort()
        else:
            self._write_watch = self.loop.call_later(limits.UNREAD_SECONDS, self._watch_writes, unsent)

    def _stop_watching(self) -> None:
        if self._write_watch:
            self._write_watch.cancel()

    def _clear_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None

    def _refuse(self, status: int, message: str) -> None:
        is_free = not self._is_in_body and (self.cycle is None or self.cycle.response_complete)
        if is_free and not self.transport.is_closing():
            body = msgspec.json.encode(error_body(RequestError(message, status=status)))
            head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nconnection: close\r\n"
            self.transport.write(
                f"{head}content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n".encode()
            )
            self.transport.write(body)
        self.transport.close()
