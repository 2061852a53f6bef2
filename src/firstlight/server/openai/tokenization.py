"""The routes that only tokenize."""

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from firstlight.config import limits
from firstlight.server.openai.conversation import render_prompt
from firstlight.server.openai.protocol import ChatBody
from firstlight.server.parsing import convert
from firstlight.server.replies import Json, json_response
from firstlight.server.service import Service


class TokenizeText(msgspec.Struct):
    prompt: str
    model: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class TokenizeChat(ChatBody, kw_only=True):
    return_token_strs: bool | None = None


class Detokenize(msgspec.Struct):
    tokens: list[int]
    model: str | None = None


def tokenize(service: Service, fields: Json, _: str) -> Json:
    intake = service.intake
    body = convert(fields, TokenizeChat) if fields.get("messages") is not None else convert(fields, TokenizeText)
    service.check_model(body.model)
    if isinstance(body, TokenizeChat):
        tokens = render_prompt(service, body, limited=False).tokens
    else:
        tokens = intake.prompt(body.prompt, body.add_special_tokens is not False, limited=False).tokens
    spellings = [intake.tokenizer.backend.id_to_token(token) for token in tokens] if body.return_token_strs else None
    return {"count": len(tokens), "max_model_len": intake.context, "tokens": tokens, "token_strs": spellings}


def detokenize(service: Service, fields: Json, _: str) -> Json:
    body = convert(fields, Detokenize)
    service.check_model(body.model)
    limits.check_limit(len(body.tokens), max(service.intake.context, limits.TOKENIZED), "tokens", "tokens")
    service.intake.check_tokens(body.tokens, "tokens")
    return {"prompt": service.intake.tokenizer.decode(body.tokens)}


def routes(service: Service) -> list[Route]:
    async def tokenizer_info(_: Request) -> Response:
        """Give the tokenizer's settings, with the chat template in use."""
        tokenizer, template = service.intake.tokenizer, service.intake.template.source()
        settings = {"tokenizer_class": "PreTrainedTokenizerFast"} | tokenizer.settings | tokenizer.special_tokens
        shown = {name: value for name, value in settings.items() if not name.endswith(("_file", "_path"))}
        return json_response(shown | {"chat_template": template})

    return [Route("/tokenizer_info", tokenizer_info)] if service.settings.enable_tokenizer_info_endpoint else []
