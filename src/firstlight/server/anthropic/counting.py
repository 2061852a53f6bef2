"""POST /v1/messages/count_tokens."""

from firstlight.server.anthropic.request import as_chat
from firstlight.server.openai.conversation import render_prompt
from firstlight.server.openai.protocol import ChatBody
from firstlight.server.parsing import convert
from firstlight.server.replies import Json
from firstlight.server.service import Service


def count_tokens(service: Service, fields: Json, _: str) -> Json:
    body = convert(as_chat(fields), ChatBody)
    service.check_model(body.model)
    return {"input_tokens": len(render_prompt(service, body, limited=False).tokens)}
