"""The routes of Anthropic's API."""

from firstlight.server.anthropic.counting import count_tokens
from firstlight.server.anthropic.reply import Messages
from firstlight.server.anthropic.request import MessagesBody
from firstlight.server.endpoint import Post

POSTS = {
    "/v1/messages": Post(Messages, MessagesBody, "Answer a conversation, in Anthropic's format."),
    "/v1/messages/count_tokens": Post(count_tokens, MessagesBody, "Count the tokens of such a request."),
}
