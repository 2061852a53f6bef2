"""Prompts as scripts give them."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, TypedDict, TypeVar

from firstlight.errors import RequestError
from firstlight.frontend.intake import Intake
from firstlight.frontend.request import Prompt


class _Options(TypedDict, total=False):
    multi_modal_data: Mapping[str, Any] | None  # {"image": a picture or a list}
    multi_modal_uuids: Mapping[str, Any] | None  # not needed: pictures are known by their content
    cache_salt: str  # prompts share a cached prefix only if this is the same


class TextPrompt(_Options):
    prompt: str


class TokensPrompt(_Options):
    prompt_token_ids: list[int]


PromptType = str | Sequence[int] | Mapping[str, Any]
PROMPT_KEYS = ("prompt", "prompt_token_ids", *_Options.__annotations__)
TOKENIZATION_KEYS = ("add_special_tokens", "truncate_prompt_tokens", "truncation", "max_length", "truncation_side")
Item = TypeVar("Item")


def plain(value: Any) -> Any:
    """An array, a tensor or a column of a table, as a list."""
    return value.tolist() if hasattr(value, "tolist") else value


def as_list(prompts: Any) -> list[Any]:
    """One prompt or several. A list of numbers is one prompt."""
    prompts = plain(prompts)
    items = [prompts] if isinstance(prompts, (str, bytes, Mapping)) or not hasattr(prompts, "__iter__") else [*prompts]
    return [prompts] if items and isinstance(items[0], Integral) else items


def as_conversations(messages: Any) -> tuple[list[Any], bool]:
    """One conversation or several, and whether there are several."""
    messages = plain(messages)
    is_batch = isinstance(messages, (list, tuple)) and bool(messages) and isinstance(plain(messages[0]), (list, tuple))
    return list(map(plain, messages)) if is_batch else [messages], is_batch


def as_ids(request_ids: Any) -> set[Any]:
    """One request's id or several. Scripts also use numbers and UUIDs."""
    return set(request_ids) if isinstance(request_ids, Iterable) and not isinstance(request_ids, str) else {request_ids}


def map_prompts(make: Callable[..., Item], *columns: Sequence[Any]) -> list[Item]:
    """Like `map`, but a RequestError says which of several prompts it is about."""
    made: list[Item] = []
    try:
        for row in zip(*columns, strict=True):
            made.append(make(*row))
    except RequestError as error:
        if len(columns[0]) > 1:
            error.args = (f"The prompt at index {len(made)}: {error}",)
        raise
    return made


def one_each(given: Item | Sequence[Item], count: int, name: str) -> Sequence[Item]:
    """A value for all prompts, or a list with one for each."""
    items: Any = plain(given)
    if type(items) in (str, bytes) or not isinstance(items, Sequence):
        return [items] * count
    if len(items) != count:
        raise RequestError(f"There are {count} prompts but {len(items)} entries in {name}.", name)
    return items


def tokenization(given: Mapping[str, Any] | None) -> dict[str, Any]:
    """`tokenization_kwargs`, in vLLM's words or transformers', as the keywords of Intake."""
    given = {key: value for key, value in (given or {}).items() if value is not None}
    if unknown := [key for key in given if key not in TOKENIZATION_KEYS and given[key]]:
        known = ", ".join(TOKENIZATION_KEYS)
        raise RequestError(f"tokenization_kwargs has {unknown[0]!r}; it takes {known}.", "tokenization_kwargs")
    cuts = given.get("truncation") not in (None, False, "do_not_truncate")
    keep = given.get("truncate_prompt_tokens", given.get("max_length", -1) if cuts else None)
    side = given.get("truncation_side", "left")
    if not isinstance(keep, (Integral, type(None))) or side not in ("left", "right"):
        message = "tokenization_kwargs needs a whole number of tokens to keep, and left or right for a side."
        raise RequestError(message, "tokenization_kwargs")
    return {"keep": keep, "side": side} | {key: given[key] for key in ("add_special_tokens",) if key in given}


def refuse_processor_settings(given: object) -> None:
    if given:
        message = "mm_processor_kwargs holds for the whole engine: pass it to LLM or EngineArgs."
        raise RequestError(message, "mm_processor_kwargs")


def _pictures(data: object) -> Sequence[object]:
    if not isinstance(data, Mapping) or any(key != "image" and value is not None for key, value in data.items()):
        raise RequestError('multi_modal_data takes {"image": ...} alone. firstlight takes no video or audio.', "prompt")
    pictures = data.get("image")
    return [] if pictures is None else pictures if isinstance(pictures, (list, tuple)) else [pictures]


def read_prompt(intake: Intake, item: Any, tokenization_kwargs: Mapping[str, Any] | None = None) -> Prompt:
    given = item if isinstance(item, Mapping) else {"prompt": item}
    fields = {key: value for key, value in given.items() if value is not None}
    refuse_processor_settings(fields.pop("mm_processor_kwargs", None))
    if "role" in fields:
        raise RequestError("This is a chat message. Pass it to LLM.chat, or through apply_chat_template.", "prompt")
    if unknown := [key for key in fields if key not in PROMPT_KEYS]:
        raise RequestError(f"A prompt has the key {unknown[0]!r}; the known ones are {PROMPT_KEYS}.", "prompt")
    content, text = plain(fields.get("prompt_token_ids", fields.get("prompt"))), fields.get("prompt")
    if isinstance(content, bytes) or not hasattr(content, "__iter__"):
        raise RequestError(f"A prompt must be text or a list of token ids, not {content!r:.40}.", "prompt")
    if not isinstance(salt := fields.get("cache_salt"), (str, type(None))):
        raise RequestError("cache_salt must be text.", "cache_salt")
    options, pictures = tokenization(tokenization_kwargs), _pictures(fields.get("multi_modal_data") or {})
    if pictures and options["keep"] is not None:
        raise RequestError("A prompt with pictures cannot be truncated.", "truncate_prompt_tokens")
    prompt = intake.add_pictures(intake.prompt(content, **options), pictures)
    return dataclasses.replace(prompt, text=prompt.text or (text if isinstance(text, str) else None), cache_salt=salt)
