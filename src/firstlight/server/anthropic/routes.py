"""The routes of Anthropic's API."""

from firstlight.server.anthropic.reply import Messages
from firstlight.server.anthropic.request import OWN_NAMES, MessagesBody, as_chat
from firstlight.server.endpoint import Post
from firstlight.server.openai.translation import own_field_names, prompt_length
from firstlight.server.replies import Json
from firstlight.server.service import Service


def count_tokens(service: Service, fields: Json, _: str) -> Json:
    with own_field_names(fields, OWN_NAMES):
        return {"input_tokens": prompt_length(service, as_chat(service, fields)[1])}


POSTS = {
    "/v1/messages": Post(Messages, MessagesBody, "Answer a conversation, in Anthropic's format."),
    "/v1/messages/count_tokens": Post(count_tokens, MessagesBody, "Count the tokens of such a request."),
}
