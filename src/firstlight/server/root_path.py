"""--root-path: the routes answer with the prefix and without it, since only some proxies take it off."""

from collections.abc import Iterable

from starlette.types import ASGIApp, Receive, Scope, Send


class RootPath:
    """The app sees every path with the prefix once, as ASGI has it."""

    def __init__(self, app: ASGIApp, root_path: str, paths: Iterable[str]) -> None:
        self._app, self._prefix = app, root_path.rstrip("/")
        # Where routes themselves begin with the prefix, as with /v1, a path has it only if it shows it twice.
        is_ambiguous = any(path.startswith(f"{self._prefix}/") for path in paths)
        self._sign = self._prefix * (1 + is_ambiguous) + "/"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"] if f"{scope['path']}/".startswith(self._sign) else self._prefix + scope["path"]
        await self._app({**scope, "path": path, "root_path": self._prefix}, receive, send)
