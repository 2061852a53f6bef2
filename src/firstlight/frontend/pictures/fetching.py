"""A picture's bytes, from a data, file or web address, within what the operator allows."""

import base64
import contextlib
import http.client
import os
import socket
import ssl
import threading
import time
from pathlib import Path
from urllib.parse import SplitResult, quote, unquote, unquote_to_bytes, urljoin, urlsplit

from firstlight.config import limits
from firstlight.config.settings import Settings
from firstlight.errors import RequestError
from firstlight.frontend import turns
from firstlight.frontend.pictures.addresses import is_public
from firstlight.version import __version__

PORTS = {"http": 80, "https": 443}
POLL_SECONDS = 0.05
REDIRECTING = (301, 302, 303, 307, 308)
_fetches = threading.BoundedSemaphore(limits.FETCHES_AT_ONCE)


def refusal(problem: str) -> RequestError:
    return RequestError(f"A picture {problem}.", "messages")


def _within_limit(content: bytes) -> bytes:
    if len(content) > limits.PICTURE_BYTES:
        raise refusal(f"is larger than the limit of {limits.PICTURE_BYTES >> 20} MiB")
    return content


def is_data(url: str) -> bool:
    return url[:5].lower() == "data:"


def from_data(url: str) -> bytes:
    kind, _, payload = url.partition(",")
    content = unquote_to_bytes(payload)
    if not kind.lower().endswith(";base64"):
        return _within_limit(content)
    try:
        content = base64.b64decode(content.translate(None, b" \t\r\n\v\f").rstrip(b"=") + b"==", altchars=b"-_")
    except ValueError as error:
        raise refusal("has a data address that is not valid base64") from error
    return _within_limit(content)


def _from_file(parts: SplitResult, allowed: str | None) -> bytes:
    if not allowed:
        raise refusal("is a local file, and those are read only under --allowed-local-media-path")
    path = Path(os.path.realpath(unquote(parts.path)))
    if parts.netloc not in ("", "localhost") or not path.is_relative_to(os.path.realpath(os.path.expanduser(allowed))):
        raise refusal("is a file outside --allowed-local-media-path")
    if not path.is_file():
        raise refusal(f"file does not exist: {parts.path:.200}")
    with path.open("rb") as file:
        return file.read(limits.PICTURE_BYTES + 1)


def _connect(host: str, port: int, allowed: tuple[str, ...], seconds: float) -> socket.socket:
    """To the very addresses that were checked, so that a second look-up cannot swap them."""
    listed = not {host, f"{host}:{port}"}.isdisjoint(name.lower() for name in allowed)
    if allowed and not listed:
        raise refusal(f"is on {host:.200}, which is not in --allowed-media-domains")
    addresses = [str(entry[4][0]) for entry in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
    if not listed and not all(map(is_public, addresses)):
        raise refusal(f"is on {host:.200}, a private address. The operator can list it in --allowed-media-domains")
    for address in addresses[:3][:-1]:
        with contextlib.suppress(OSError):
            return socket.create_connection((address, port), seconds / 3)
    return socket.create_connection((addresses[:3][-1], port), seconds)


def _hang_up_when_due(connection: socket.socket, deadline: float, turn: turns.Turn, done: threading.Event) -> None:
    """It ends a server that sends a byte now and then, and a fetch whose client has left."""
    with connection, contextlib.suppress(OSError):
        while not done.wait(POLL_SECONDS):
            if turn.abandoned or time.monotonic() >= deadline:
                connection.shutdown(socket.SHUT_RDWR)


def _get(parts: SplitResult, allowed: tuple[str, ...], deadline: float) -> bytes | str:
    """The content, or the address that it redirects to."""
    host, port = parts.hostname or "", parts.port or PORTS[parts.scheme]
    with contextlib.ExitStack() as stack:
        link = stack.enter_context(_connect(host, port, allowed, max(0.01, deadline - time.monotonic())))
        stack.callback((done := threading.Event()).set)
        watching = link.dup(), deadline, turns.current.turn, done
        threading.Thread(target=_hang_up_when_due, args=watching, daemon=True).start()
        client = http.client.HTTPConnection(host, port)
        client.default_port = PORTS[parts.scheme]
        secure = parts.scheme == "https"
        client.sock = (
            stack.enter_context(ssl.create_default_context().wrap_socket(link, server_hostname=host))
            if secure
            else link
        )
        path = quote((parts.path or "/") + (parts.query and f"?{parts.query}"), safe="%/?&=+:@,;~!$'()*")
        client.request("GET", path, headers={"User-Agent": f"firstlight/{__version__}", "Accept": "image/*"})
        response = stack.enter_context(client.getresponse())
        if response.status in REDIRECTING and (location := response.getheader("Location")):
            return location
        if response.status != 200:
            raise refusal(f"could not be fetched: {host:.200} answered {response.status}")
        return response.read(limits.PICTURE_BYTES + 1)


def _from_web(url: str, allowed: tuple[str, ...], deadline: float) -> bytes:
    for _ in range(limits.REDIRECTS + 1):
        if (parts := urlsplit(url)).scheme not in PORTS or not parts.hostname:
            raise refusal("needs a data:, http:, https: or file: address, and may be redirected only to the web")
        try:
            answer = _get(parts, allowed, deadline)
        except (OSError, http.client.HTTPException):
            if time.monotonic() < deadline:
                raise
        if time.monotonic() >= deadline:
            raise refusal(f"did not arrive within {limits.FETCH_SECONDS} seconds")
        if isinstance(answer, bytes):
            return answer
        url = urljoin(url, answer)
    raise refusal(f"was redirected more than {limits.REDIRECTS} times")


def fetch(url: str, settings: Settings, deadline: float) -> bytes:
    if not _fetches.acquire(blocking=False):
        raise RequestError("The server is fetching too many pictures at once. Try again shortly.", status=429)
    try:
        if (parts := urlsplit(url)).scheme == "file":
            return _within_limit(_from_file(parts, settings.allowed_local_media_path))
        with turns.current.turn.aside():
            return _within_limit(_from_web(url, settings.allowed_media_domains, deadline))
    except RequestError:
        raise
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise refusal(f"could not be fetched: {getattr(error, 'strerror', None) or type(error).__name__}") from error
    finally:
        _fetches.release()
