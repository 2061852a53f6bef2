"""The routes."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from firstlight.errors import RequestError
from firstlight.server.access import RequireKey
from firstlight.server.anthropic.counting import count_tokens
from firstlight.server.anthropic.reply import Messages
from firstlight.server.endpoint import Endpoint, Handler
from firstlight.server.openai.chat import ChatCompletion
from firstlight.server.openai.completions import Completion
from firstlight.server.openai.tokenization import detokenize, tokenize
from firstlight.server.replies import Json, error_response, json_response
from firstlight.server.request_ids import RequestIds
from firstlight.server.responses.reply import Responses
from firstlight.server.service import Service
from firstlight.version import __version__

POSTS: dict[str, Handler] = {
    "/v1/completions": Completion,
    "/v1/chat/completions": ChatCompletion,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
    "/v1/messages/count_tokens": count_tokens,
    "/tokenize": tokenize,
    "/detokenize": detokenize,
    "/invocations": lambda service, fields, key: (ChatCompletion if "messages" in fields else Completion)(
        service, fields, key
    ),
}


def _model_card(service: Service, name: str) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": service.started,
        "owned_by": "firstlight",
        "root": service.settings.model_title,
        "parent": None,
        "max_model_len": service.intake.context,
        "permission": [],
    }


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']:.200}."
        error = RequestError(message, status=error.status_code)
    return error_response(error, request.scope)


def build_app(service: Service) -> ASGIApp:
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

    async def models(_: Request) -> Response:
        return json_response({"object": "list", "data": [_model_card(service, name) for name in settings.model_names]})

    async def model(request: Request) -> Response:
        service.check_model(request.path_params["name"])
        return json_response(_model_card(service, request.path_params["name"] or service.model_name))

    routes = [
        *(Route(path, Endpoint(service, handler), methods=["POST"]) for path, handler in POSTS.items()),
        Route("/load", load),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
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
