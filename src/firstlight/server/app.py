"""The routes."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from firstlight.errors import RequestError
from firstlight.server import model_routes
from firstlight.server.access import RequireKey
from firstlight.server.endpoint import Endpoint
from firstlight.server.posts import POSTS
from firstlight.server.replies import error_response, json_response
from firstlight.server.request_ids import RequestIds
from firstlight.server.responses import routes as responses
from firstlight.server.service import Service
from firstlight.startup.plan import StartPlan
from firstlight.version import __version__


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']:.200}."
        error = RequestError(message, status=error.status_code)
    return error_response(error, request.scope)


def build_app(service: Service, plan: StartPlan | None = None) -> ASGIApp:
    settings = service.settings

    async def health(_: Request) -> Response:
        return Response(status_code=503 if service.async_engine.failure else 200)

    async def version(_: Request) -> Response:
        return json_response({"version": __version__})

    async def metrics(_: Request) -> Response:
        from firstlight.server.metrics import CONTENT_TYPE, render_metrics

        return Response(render_metrics(service.model_name, service.async_engine.engines), media_type=CONTENT_TYPE)

    async def load(_: Request) -> Response:
        return json_response({"server_load": service.async_engine.load})

    routes = [
        *(Route(path, Endpoint(service, post.handler), methods=["POST"]) for path, post in POSTS.items()),
        *responses.routes(service),
        *model_routes.routes(service),
        Route("/load", load),
        Route("/health", health),
        Route("/ping", health, methods=["GET", "POST"]),
        Route("/version", version),
        Route("/metrics", metrics),
    ]
    app: ASGIApp = Starlette(routes=routes, exception_handlers={HTTPException: _refuse, RequestError: _refuse})
    if settings.api_key:
        app = RequireKey(app, settings.api_key, settings.root_path)
    if settings.allowed_origins:  # outside the key check, because a browser's preflight brings no key
        allowed = settings.allowed_origins, settings.allowed_methods, settings.allowed_headers
        app = CORSMiddleware(app, *allowed, allow_credentials=settings.allow_credentials)
    return RequestIds(app)
