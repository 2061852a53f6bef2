"""The routes of OpenAI's chat and completions APIs, and vLLM's beside them."""

from firstlight.server.endpoint import Exchange, Post
from firstlight.server.openai.chat import ChatCompletion
from firstlight.server.openai.chat_batch import ChatBatch, ChatBatchBody
from firstlight.server.openai.completions import Completion
from firstlight.server.openai.protocol import ChatBody, CompletionBody
from firstlight.server.openai.tokenization import Detokenize, TokenizeText, detokenize, tokenize
from firstlight.server.replies import Json
from firstlight.server.service import Service


def _invoke(service: Service, fields: Json, request_id: str) -> Exchange:
    return (ChatCompletion if "messages" in fields else Completion)(service, fields, request_id)


POSTS = {
    "/v1/completions": Post(Completion, CompletionBody, "Continue a text."),
    "/v1/chat/completions": Post(ChatCompletion, ChatBody, "Answer a conversation."),
    "/v1/chat/completions/batch": Post(ChatBatch, ChatBatchBody, "Answer several conversations."),
    "/invocations": Post(_invoke, ChatBody, "Either of those, by its body, as SageMaker calls it."),
}
TOKENIZER_POSTS = {
    "/tokenize": Post(tokenize, TokenizeText, "Turn a text or a conversation into tokens."),
    "/detokenize": Post(detokenize, Detokenize, "Turn tokens into text."),
}
