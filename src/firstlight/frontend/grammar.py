"""Schemas, patterns and grammars, compiled by llguidance."""

import json
import threading
from typing import TYPE_CHECKING, Any

from firstlight.config import limits
from firstlight.config.structure import StructuredOutputsParams
from firstlight.errors import RequestError
from firstlight.frontend.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# Enough for indented JSON. Without a cap, a model that is unsure fills its whole reply with spaces.
SOME_WHITESPACE = {"whitespace_pattern": r"[\x20\x09]{1,4}|\x0A{1,2}[\x20\x09]{0,24}"}
NO_WHITESPACE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: Any, spacing: dict[str, Any], param: str) -> str:
    """A schema as the body of a Lark rule. Each such rule is a root for its own `$ref`s."""
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        if isinstance(schema, dict):
            return "%json " + json.dumps(schema | {"x-guidance": spacing}, allow_nan=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise RequestError(f"The schema is not valid JSON: {error}.", param) from error
    raise RequestError("The schema must be a JSON object.", param)


def grammar_of(structure: StructuredOutputsParams) -> str:
    from llguidance import LLMatcher, gbnf_to_lark

    limits.check_limit(len(structure.grammar or ""), limits.GRAMMAR_BYTES, "bytes of grammar", "structured_outputs")
    try:
        if structure.grammar is not None:
            return str(gbnf_to_lark.any_to_lark(structure.grammar))
        if structure.regex is not None:
            return LLMatcher.grammar_from_regex(structure.regex)
    except Exception as error:  # the converter raises the bare Exception
        raise RequestError(f"The grammar does not parse: {error!s:.500}", "structured_outputs") from error
    if structure.choice is not None:
        return "start: " + " | ".join(json.dumps(item, ensure_ascii=False) for item in structure.choice)
    spacing: dict[str, Any] = NO_WHITESPACE if structure.disable_any_whitespace else SOME_WHITESPACE
    if structure.whitespace_pattern:
        spacing = {"whitespace_pattern": structure.whitespace_pattern}
    return "start: " + json_rule(
        {"type": "object"} if structure.json_object else structure.json, spacing, "structured_outputs"
    )


class GrammarCompiler:
    """Safe on any thread. The vocabulary's index is built on first use, since most servers never need it."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_tokens: list[int]) -> None:
        self._tokenizer, self._vocabulary, self._end_tokens = tokenizer, vocabulary, end_tokens
        self._index: LLTokenizer | None = None
        self._lock = threading.Lock()

    def compile(self, grammar: str, param: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        limits.check_limit(len(grammar), limits.GRAMMAR_BYTES, "bytes of schema or grammar", param)
        try:
            matcher = LLMatcher(self._built_index(), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        except ValueError as error:
            raise RequestError(f"Structured output cannot be used here: {error!s:.500}", param) from error
        matcher.compute_bitmask()  # finds a grammar that cannot even start, and does the slowest mask on this thread
        if matcher.is_error():
            reason = matcher.get_error().strip().split("\n")[0]
            raise RequestError(f"The schema or grammar cannot be enforced: {reason:.500}", param)
        return matcher

    def special_token(self, marker: str) -> int | None:
        """The marker's id if llguidance counts it as special, as it does any added token in angle brackets."""
        token = self._tokenizer.token_id(marker)
        return token if token is not None and self._end_tokens and self._built_index().is_special_token(token) else None

    def _built_index(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        if not self._end_tokens:
            raise ValueError("the model names no end-of-sequence token")
        with self._lock:
            if self._index is None:
                backend = self._tokenizer.backend
                size = max(self._vocabulary, backend.get_vocab_size())
                self._index = LLTokenizer(backend.to_str(), n_vocab=size, eos_token=self._end_tokens)
            return self._index
