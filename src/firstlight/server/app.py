"""The routes."""

import functools

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Scope

from firstlight.errors import RequestError
from firstlight.server import model_routes
from firstlight.server.access import OPEN_PATHS, RequireKey
from firstlight.server.endpoint import Endpoint
from firstlight.server.openai import tokenization
from firstlight.server.posts import POSTS
from firstlight.server.replies import Json, error_response, json_response
from firstlight.server.request_ids import RequestIds
from firstlight.server.responses import routes as responses
from firstlight.server.root_path import RootPath
from firstlight.server.service import Service
from firstlight.server.web import about, files
from firstlight.startup.plan import StartPlan
from firstlight.version import __version__


def _advice(scope: Scope, error: HTTPException) -> str:
    """For a request that fits no route. The usual cause is a client's base URL."""
    path = scope["path"].removeprefix(scope.get("root_path", ""))
    if error.headers:
        return f"This route takes {', '.join(sorted(error.headers['Allow'].split(', ')))}."
    if f"/v1{path}" in (*POSTS, "/v1/models"):
        return "Add /v1 to the client's base URL."
    if path.startswith("/v1/v1/"):
        return "Take /v1 off the client's base URL, since the client adds it."
    return "/openapi.json lists the routes."


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']:.200}. {_advice(request.scope, error)}"
        error = RequestError(message, status=error.status_code)
    return error_response(error, request.scope)


def _status_routes(service: Service, plan: StartPlan) -> list[Route]:
    async def health(_: Request) -> Response:
        """Answer 200 while the engine runs, and 503 once it has failed."""
        return Response(status_code=503 if service.async_engine.failure else 200)

    async def version(_: Request) -> Response:
        """Give firstlight's version."""
        return json_response({"version": __version__})

    async def metrics(_: Request) -> Response:
        """Give the metrics, in Prometheus' format and under vLLM's names."""
        from firstlight.server.metrics import CONTENT_TYPE, render_metrics

        content = render_metrics(service.model_name, service.async_engine.engines, plan.memory)
        return Response(content, media_type=CONTENT_TYPE)

    async def load(_: Request) -> Response:
        """Count the open requests."""
        return json_response({"server_load": service.async_engine.load})

    return [
        Route("/load", load),
        Route("/health", health),
        Route("/ping", health, methods=["GET", "POST"]),
        Route("/version", version),
        Route("/metrics", metrics),
    ]


def build_routes(service: Service, plan: StartPlan) -> list[Route]:
    """/openapi.json describes each by its entry in POSTS, or else by its function's docstring."""

    @functools.cache
    def description() -> Json:
        from firstlight.server.web.openapi import describe

        return describe(routes, POSTS, [*OPEN_PATHS, *files.FILES], bool(service.settings.api_key))

    async def openapi(_: Request) -> Response:
        """Describe the routes, in OpenAPI 3.1."""
        return json_response(description())

    routes = [
        *(Route(path, Endpoint(service, post.handler), methods=["POST"]) for path, post in POSTS.items()),
        *responses.routes(service),
        *model_routes.routes(service),
        *tokenization.routes(service),
        *_status_routes(service, plan),
        *files.routes(),
        about.route(service, plan),
        Route("/openapi.json", openapi),
    ]
    return routes


def build_app(service: Service, plan: StartPlan) -> ASGIApp:
    settings, routes = service.settings, build_routes(service, plan)
    app: ASGIApp = Starlette(routes=routes, exception_handlers={HTTPException: _refuse, RequestError: _refuse})
    prefix = f"/{settings.root_path.strip('/')}".rstrip("/")
    if settings.api_key:
        app = RequireKey(app, settings.api_key, prefix, also_open=files.FILES)
    if settings.allowed_origins:  # outside the key check, because a browser's preflight brings no key
        allowed = settings.allowed_origins, settings.allowed_methods, settings.allowed_headers
        app = CORSMiddleware(app, *allowed, allow_credentials=settings.allow_credentials)
    return RequestIds(RootPath(app, prefix, routes) if prefix else app)
