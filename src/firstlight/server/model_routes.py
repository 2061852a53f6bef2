"""The routes that list what is served."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from firstlight.server.endpoint import Post
from firstlight.server.replies import Json, json_response
from firstlight.server.service import Service

POSTS: dict[str, Post] = {}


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


def routes(service: Service) -> list[Route]:
    async def models(_: Request) -> Response:
        """List the names that requests may give as their model."""
        cards = [_model_card(service, name) for name in service.settings.model_names]
        return json_response({"object": "list", "data": cards})

    async def model(request: Request) -> Response:
        """Describe one of them."""
        service.check_model(request.path_params["name"])
        return json_response(_model_card(service, request.path_params["name"] or service.model_name))

    return [Route("/v1/models", models), Route("/v1/models/{name:path}", model)]
