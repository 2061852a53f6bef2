"""The routes that list what is served, and that load and unload adapters."""

from datetime import datetime, timezone
from typing import Annotated

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from firstlight.config.lora import LoRARequest
from firstlight.console import log
from firstlight.errors import RequestError
from firstlight.server.endpoint import Post
from firstlight.server.parsing import convert
from firstlight.server.replies import Json, json_response
from firstlight.server.service import Service

ANTHROPIC_HEADER = "anthropic-version"
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=4096)]


class LoadAdapter(msgspec.Struct):
    lora_name: Name
    lora_path: Name
    load_inplace: bool = False
    is_3d_lora_weight: bool = False


class UnloadAdapter(msgspec.Struct):
    lora_name: Name
    lora_int_id: int | None = None  # the name decides, as in vLLM


def _check_allowed(service: Service) -> None:
    """Without the switch, vLLM has no such routes. They let a client read folders and start downloads."""
    if not service.settings.allow_runtime_lora_updating:
        switch = "--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
        raise RequestError(f"Loading and unloading adapters needs a server started with {switch}.", status=404)


def _load(service: Service, fields: Json, _: str) -> str:
    _check_allowed(service)
    body = convert(fields, LoadAdapter)
    if body.lora_name in service.settings.model_names:
        raise RequestError(f"{body.lora_name!r:.200} is the model's own name. Give the adapter another.", "lora_name")
    request = LoRARequest(body.lora_name, max(service.adapters.ids(), default=0) + 1, body.lora_path)
    service.adapters.load(request, replaces=body.load_inplace)
    return f"Success: LoRA adapter '{body.lora_name}' added successfully."  # vLLM's clients look for these words


def _unload(service: Service, fields: Json, _: str) -> str:
    _check_allowed(service)
    name = convert(fields, UnloadAdapter).lora_name
    if not service.adapters.unload(name):
        raise RequestError(f"No adapter {name!r:.200} is loaded.", "lora_name", 404)
    log.info("Adapter %r is unloaded.", name)
    return f"Success: LoRA adapter '{name}' removed successfully."


POSTS = {
    "/v1/load_lora_adapter": Post(_load, LoadAdapter, "Load a LoRA adapter, if the server allows that."),
    "/v1/unload_lora_adapter": Post(_unload, UnloadAdapter, "Unload one. Requests that have begun keep it."),
}


def _for_anthropic(service: Service, name: str) -> Json:
    created, context = datetime.fromtimestamp(service.started, timezone.utc).isoformat(), service.intake.context
    named = {"type": "model", "display_name": name, "created_at": created, "lifecycle": "active"}
    return named | {"max_input_tokens": context, "max_tokens": context}


def _cards(service: Service, request: Request) -> dict[str, Json]:
    def card(name: str, root: str, parent: str | None = None) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": service.started,
            "owned_by": "firstlight",
            "root": root.encode(errors="replace").decode(),  # a folder's name need not be UTF-8
            "parent": parent,
            "max_model_len": service.intake.context,
            "permission": [],
        } | (_for_anthropic(service, name) if ANTHROPIC_HEADER in request.headers else {})

    names = service.settings.model_names
    cards = {name: card(name, service.settings.model_title) for name in names}
    for name, own in service.adapters.listed.items():
        cards[name] = card(name, own.path, own.base_model_name if own.base_model_name in names else names[0])
    return cards


def routes(service: Service) -> list[Route]:
    async def models(request: Request) -> Response:
        """List the names that requests may give as their model. An adapter's has a parent."""
        cards = list(_cards(service, request).values())
        page = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
        return json_response({"object": "list", "data": cards} | (page if ANTHROPIC_HEADER in request.headers else {}))

    async def model(request: Request) -> Response:
        """Describe one of them."""
        name = request.path_params["name"] or service.model_name
        if not (card := _cards(service, request).get(name)):
            raise service.unknown_model(name)
        return json_response(card)

    return [Route("/v1/models", models), Route("/v1/models/{name:path}", model)]
