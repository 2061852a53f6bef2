"""How a model makes one vector of a text, as its files and --pooler-config declare it."""

from dataclasses import dataclass, field
from typing import Any, Literal

Task = Literal["embed", "classify"]
Activation = Literal["identity", "sigmoid", "softmax"]


@dataclass(frozen=True)
class MessageFormat:
    """How sentence-transformers passes inputs to the chat template, for a model that it trained in that way."""

    variables: dict[str, Any]  # for the template, such as add_generation_prompt
    has_content_parts: bool  # a message's content is a list of parts, not a string


@dataclass(frozen=True)
class Pooling:
    """The engine gives `width` floats for a prompt. Cutting, normalizing and the activation are left to the reply."""

    task: Task  # a reranker classifies a pair of texts, with one label
    width: int
    normalizes: bool = False
    activation: Activation = "identity"
    labels: tuple[str, ...] = ()
    lower_case: bool = False
    prompts: dict[str, str] = field(default_factory=dict)  # by name: what is put before a query, a document, ...
    default_prompt: str = ""
    message_format: MessageFormat | None = None
    answers: tuple[int, ...] = ()  # of a language model that reranks: the tokens for "no" and "yes"
    dimensions: tuple[int, ...] | None = None  # to which a vector may be cut; empty for any, None if not declared
    default_dimensions: int | None = None  # for a request that names none
    padding: int | None = None  # a token that does not count at a prompt's end, as in transformers' classifiers

    @property
    def title(self) -> str:
        return "an embedding model" if self.task == "embed" else "a reranker" if self.width == 1 else "a classifier"
