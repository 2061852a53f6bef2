"""Answers a batch file's lines through the server's own routes, many at a time, and writes them in order."""

import asyncio
import sys
import uuid
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import msgspec
from tqdm import tqdm

from firstlight.cli.batch_files import EXAMPLE, Line
from firstlight.config import limits
from firstlight.console import inert, log
from firstlight.errors import EngineError, RequestError
from firstlight.server import model_routes
from firstlight.server.endpoint import answer
from firstlight.server.parsing import decode
from firstlight.server.posts import POSTS
from firstlight.server.replies import error_body
from firstlight.server.service import Service

# Lines run side by side, so none may change what the others are answered by.
ROUTES = {path: post.handler for path, post in POSTS.items() if path not in model_routes.POSTS}
RUNNING_BYTES = 64 << 20  # of the lines that are being answered
# Finished lines wait for a slow one before them: this many for each that may run, and this much in all.
WAITING_LINES, WAITING_BYTES = 16, 256 << 20
RETRY_SECONDS = 0.05
LOGGED_FAILURES = 5


class Outcome(NamedTuple):
    content: bytes
    failure: str | None


def _route(fields: dict[str, Any]) -> str:
    if missing := [key for key in ("custom_id", "url", "body") if fields.get(key) is None]:
        raise RequestError(f"It has no {missing[0]}. A line looks like {EXAMPLE}.", missing[0])
    if str(fields.get("method") or "POST").strip().upper() != "POST":
        raise RequestError("method must be POST.", "method")
    if not isinstance(fields["body"], dict):
        raise RequestError("body must be a JSON object.", "body")
    path = "/" + str(fields["url"]).strip().strip("/")
    if found := next((item for item in (path, f"/v1{path}") if item in ROUTES), None):  # Azure's files have no /v1
        return found
    raise RequestError(f"url is {fields['url']!r:.200}. A batch takes these: {', '.join(ROUTES)}.", "url")


def _problem(line: Line, error: dict[str, Any]) -> dict[str, Any]:
    message = f"Line {line.number}: {error['message']}"
    if (error["code"], error["param"]) == (404, "model"):
        message += " To answer to that name, pass it as --served-model-name."
    return error | {"message": message, "line": line.number}


def _salvaged_id(line: Line) -> str | int | None:
    """Of a line that is not valid JSON."""
    found = line.fields().get("custom_id")
    return found if isinstance(found, int) or (isinstance(found, str) and found.isprintable()) else None


class BatchRunner:
    def __init__(self, service: Service, most_running: int) -> None:
        self._service, self._most_running = service, most_running
        self._running = self._running_bytes = self._waiting_bytes = 0
        self._changed = asyncio.Event()
        self.failed = 0

    async def run(
        self, lines: Iterable[Line], write: Callable[[bytes], object], advance: Callable[[int], object]
    ) -> None:
        tasks: deque[asyncio.Task[Outcome]] = deque()
        unread = iter(lines)
        try:
            while True:
                while self._has_room(len(tasks)) and (line := next(unread, None)):
                    self._running += 1
                    self._running_bytes += len(line.content or b"")
                    tasks.append(asyncio.create_task(self._answer(line, advance)))
                if not tasks:
                    return
                await self._changed.wait()
                self._changed.clear()
                if failure := self._service.async_engine.failure:
                    raise EngineError(f"The engine stopped. {failure}") from failure
                while tasks and tasks[0].done():
                    self._write(tasks.popleft().result(), write)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _has_room(self, unwritten: int) -> bool:
        may_run = self._running < self._most_running and self._running_bytes < RUNNING_BYTES
        return may_run and unwritten < WAITING_LINES * self._most_running and self._waiting_bytes < WAITING_BYTES

    def _write(self, outcome: Outcome, write: Callable[[bytes], object]) -> None:
        write(outcome.content)
        self._waiting_bytes -= len(outcome.content)
        self.failed += outcome.failure is not None
        if outcome.failure and self.failed <= LOGGED_FAILURES:
            with tqdm.external_write_mode(sys.stderr):
                log.warning("%s", inert(outcome.failure))

    async def _answer(self, line: Line, advance: Callable[[int], object]) -> Outcome:
        request_id, custom_id, problem = uuid.uuid4().hex, None, None
        try:
            if line.content is None:
                raise RequestError(f"It is longer than the limit of {limits.BODY_BYTES >> 20} MiB.", status=413)
            custom_id = (fields := decode(line.content)).get("custom_id")
            body: Any = msgspec.Raw(await self._reply(_route(fields), fields["body"], request_id))
        except Exception as error:
            body = error_body(error)
            problem = _problem(line, body["error"])
            custom_id = _salvaged_id(line) if custom_id is None else custom_id
        finally:
            self._running -= 1
            self._running_bytes -= len(line.content or b"")
            self._changed.set()
        response = {"status_code": problem["code"] if problem else 200, "request_id": request_id, "body": body}
        record = {"id": f"batch_req_{request_id}", "custom_id": custom_id}
        content = msgspec.json.encode(record | {"response": response, "error": problem})
        self._waiting_bytes += len(content)
        advance(1)
        return Outcome(content, problem["message"] if problem else None)

    async def _reply(self, path: str, body: dict[str, Any], request_id: str) -> bytes:
        while True:
            try:
                return await answer(self._service, ROUTES[path], dict(body), request_id)
            except RequestError as error:
                if error.status != 429:  # a queue is full, of pictures or of grammars
                    raise
            await asyncio.sleep(RETRY_SECONDS)
