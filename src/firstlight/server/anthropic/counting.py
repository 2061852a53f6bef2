"""POST /v1/messages/count_tokens."""

from firstlight.server.anthropic.request import as_chat
from firstlight.server.openai.translation import prompt_length
from firstlight.server.replies import Json
from firstlight.server.service import Service


def count_tokens(service: Service, fields: Json, _: str) -> Json:
    return {"input_tokens": prompt_length(service, as_chat(service, fields)[1])}
