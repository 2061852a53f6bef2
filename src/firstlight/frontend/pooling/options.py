"""A caller's choices on how inputs become tokens, whichever API spelled them."""

from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from firstlight.config.pooling import Pooling
from firstlight.errors import RequestError

QUERY_TYPES = ("query", "search_query", "retrieval.query")
DOCUMENT_TYPES = ("document", "passage", "search_document", "retrieval.passage")
# What hosted APIs call the kinds of input, and sentence-transformers' names for their prompts.
INPUT_TYPES = {
    **dict.fromkeys(QUERY_TYPES, ("query",)),
    **dict.fromkeys(DOCUMENT_TYPES, ("document", "passage", "corpus")),
    **dict.fromkeys(["classification", "clustering", "separation", "text-matching"], ()),
}


@dataclass(frozen=True)
class InputOptions:
    truncate_prompt_tokens: int | None = None  # special tokens included; -1 for the model's length
    truncation_side: str | None = None  # the end that loses tokens; None for the tokenizer's own
    max_tokens_per_query: int = 0  # 0 for no limit
    max_tokens_per_doc: int = 0
    add_special_tokens: bool | None = None  # None adds them to text that no template has laid out
    prompt_name: str | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = False
    continue_final_message: bool = False

    def check(self, context: int) -> None:
        keep = self.truncate_prompt_tokens
        if keep is not None and not (isinstance(keep, Integral) and (keep == -1 or 0 < keep <= context)):
            message = f"truncate_prompt_tokens is {keep!r:.40}. It must be -1, or from 1 to the model's {context}."
            raise RequestError(message, "truncate_prompt_tokens")
        if self.truncation_side not in (None, "left", "right"):
            raise RequestError("truncation_side must be left or right.", "truncation_side")
        for name in ("max_tokens_per_query", "max_tokens_per_doc"):
            if not isinstance(most := getattr(self, name), Integral) or most < 0:
                raise RequestError(f"{name} must be a non-negative integer.", name)

    def instruction(self, pooling: Pooling) -> str:
        """The checkpoint's prompt for `prompt_name`. Any of INPUT_TYPES is accepted, even if the model has none."""
        if (name := self.prompt_name) is None:
            return pooling.default_prompt
        if name not in pooling.prompts and name not in INPUT_TYPES:
            known = ", ".join(dict.fromkeys([*pooling.prompts, "query", "document"]))
            raise RequestError(f"This model has no prompt named {name!r:.60}. Use one of: {known}.", "prompt_name")
        declared = [pooling.prompts[own] for own in (name, *INPUT_TYPES.get(name, ())) if own in pooling.prompts]
        return next(filter(None, declared), "") if declared else pooling.default_prompt
