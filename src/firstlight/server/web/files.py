"""Serves the page's own files. They hold nothing about the server, so they need no key."""

import base64
import functools
import hashlib
import re
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

FOLDER = Path(__file__).with_name("page")
TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
FILES = {f"/page/{file.name}": file for file in FOLDER.iterdir() if file.suffix in TYPES}
FILES["/"] = FILES.pop("/page/index.html")


def _digest(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _policy(text: str) -> str:
    """The browser then runs only these files, reaches only this server, and turns no string into HTML."""
    inline = "".join(f" 'sha256-{_digest(script)}'" for script in re.findall(r"<script>(.*?)</script>", text, re.S))
    return (
        f"default-src 'none'; script-src 'self'{inline}; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    )


@functools.cache
def _load(file: Path) -> tuple[str, dict[str, str]]:
    text = file.read_text(encoding="utf-8")
    return text, {
        "Cache-Control": "no-cache",  # asks again each time, so that an upgrade never mixes old and new files
        "ETag": f'"{_digest(text)}"',
        "Content-Security-Policy": _policy(text),
        "Referrer-Policy": "no-referrer",
        "X-Content-Type-Options": "nosniff",
    }


def _route(path: str, file: Path) -> Route:
    async def page(request: Request) -> Response:
        """Open the chat page."""
        text, headers = _load(file)
        if headers["ETag"] in request.headers.get("if-none-match", ""):
            return Response(status_code=304, headers=headers)
        return Response(text, headers=headers, media_type=TYPES[file.suffix])

    return Route(path, page, include_in_schema=path == "/")


def routes() -> list[Route]:
    return [_route(path, file) for path, file in FILES.items()]
