"""--root-path: the routes answer with the prefix and without it, since only some proxies take it off."""

from collections.abc import Iterable

from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send


class RootPath:
    """The app sees every path with the prefix once, as ASGI has it."""

    def __init__(self, app: ASGIApp, prefix: str, routes: Iterable[Route]) -> None:
        self._app, self._prefix = app, prefix
        self._patterns = [route.path_regex for route in routes]

    def _has_prefix(self, path: str) -> bool:
        """A route's own path may begin like the prefix, as /v1/models does under /v1."""
        return f"{path}/".startswith(f"{self._prefix}/") and not any(own.match(path) for own in self._patterns)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"] if self._has_prefix(scope["path"]) else self._prefix + scope["path"]
        await self._app({**scope, "path": path, "root_path": self._prefix}, receive, send)
