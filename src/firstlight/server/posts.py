"""Every route that takes a JSON body."""

from firstlight.frontend.pooling.tasks import require_generation
from firstlight.server import model_routes
from firstlight.server.anthropic import routes as anthropic
from firstlight.server.endpoint import Exchange, Post
from firstlight.server.openai import routes as openai
from firstlight.server.pooling import routes as pooling
from firstlight.server.replies import Json
from firstlight.server.responses import routes as responses
from firstlight.server.service import Service


def _generating(path: str, post: Post) -> Post:
    """A model that pools says what it is, before any other fault of the request is found."""

    def handler(service: Service, fields: Json, request_id: str) -> Exchange | Json | str:
        if path == "/invocations" and service.intake.pooling and "prompt" not in fields:
            return pooling.invoke(service, fields, request_id)
        require_generation(service.intake.pooling)
        return post.handler(service, fields, request_id)

    return post._replace(handler=handler)


POSTS = {path: _generating(path, post) for path, post in (openai.POSTS | responses.POSTS | anthropic.POSTS).items()}
POSTS |= pooling.POSTS | openai.TOKENIZER_POSTS | model_routes.POSTS
