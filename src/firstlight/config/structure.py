"""A constraint on the form of the output."""

from dataclasses import dataclass
from typing import Any

from firstlight.errors import RequestError

KINDS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """Set exactly one of `json`, `regex`, `choice`, `grammar`, `json_object` and `structural_tag`.

    `json` is a JSON schema, as a dict or as text. `grammar` is in Lark or GBNF syntax. `json_object` asks for any
    JSON object. `structural_tag` constrains the tagged parts of free text.

    `disable_any_whitespace` and `whitespace_pattern` limit the whitespace between the parts of JSON.
    `disable_additional_properties` allows only the keys that an object lists, unless its schema says otherwise.
    `strict` refuses a schema with a keyword that cannot be enforced, which is otherwise logged.
    """

    json: dict[str, Any] | str | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    structural_tag: dict[str, Any] | str | None = None
    strict: bool = False

    def __post_init__(self) -> None:
        given = [kind for kind in KINDS if getattr(self, kind) not in (None, False)]
        if len(given) != 1:
            found = " and ".join(given) or "none"
            raise RequestError(
                f"Structured output takes one of {', '.join(KINDS)}, but has {found}.", "structured_outputs"
            )
        is_list = isinstance(self.choice, (list, tuple))
        if self.choice is not None and not (
            is_list and self.choice and all(isinstance(item, str) for item in self.choice)
        ):
            raise RequestError("choice must be a list of at least one string.", "structured_outputs")
        if not all(isinstance(item, (str, type(None))) for item in (self.regex, self.grammar, self.whitespace_pattern)):
            raise RequestError("regex, grammar and whitespace_pattern must be strings.", "structured_outputs")
