"""Every route that takes a JSON body."""

from firstlight.server import model_routes
from firstlight.server.anthropic import routes as anthropic
from firstlight.server.openai import routes as openai
from firstlight.server.pooling import routes as pooling
from firstlight.server.responses import routes as responses

POSTS = openai.POSTS | responses.POSTS | anthropic.POSTS | pooling.POSTS | openai.TOKENIZER_POSTS | model_routes.POSTS
