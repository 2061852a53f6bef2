"""The routes of OpenAI's Responses API."""

from starlette.routing import Route

from firstlight.server.endpoint import Post
from firstlight.server.responses.reply import Responses
from firstlight.server.responses.request import ResponsesBody
from firstlight.server.service import Service

POSTS = {"/v1/responses": Post(Responses, ResponsesBody, "Answer an input, in the Responses format.")}


def routes(service: Service) -> list[Route]:
    return []
