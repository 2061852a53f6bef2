"""All use of llguidance. It runs in the sandbox's workers, so a method returns a fault as text and never raises."""

import functools
import json
import re
from typing import TYPE_CHECKING, NamedTuple

from firstlight.frontend.patterns import conversions
from firstlight.frontend.patterns.terms import UnsupportedError

if TYPE_CHECKING:
    from llguidance import LLMatcher

KEPT_GRAMMARS = 32
LARK_SIGN = re.compile(r"^[ \t]*(%llguidance\b|[?!]?start[ \t]*:(?!:=))", re.MULTILINE)


class State(NamedTuple):
    """Where a grammar stands after some tokens."""

    mask: bytes = b""  # one bit for each token that may come next
    is_accepting: bool = False
    is_stopped: bool = False
    error: str = ""


def _state_of(matcher: "LLMatcher") -> State:
    is_accepting, mask = matcher.is_accepting(), matcher.compute_bitmask()
    error = (matcher.get_error().strip().split("\n")[0][:500] or "unknown") if matcher.is_error() else ""
    return State(mask, is_accepting, matcher.is_stopped(), error)


class GrammarService:
    def __init__(self, tokenizer: bytes, vocabulary: int, end_tokens: list[int]) -> None:
        from llguidance import LLTokenizer

        source = json.loads(tokenizer) | {"truncation": None, "padding": None}
        self._index = LLTokenizer(json.dumps(source), n_vocab=vocabulary, eos_token=end_tokens)
        self._compiled = functools.lru_cache(KEPT_GRAMMARS)(self._compile)
        self._matchers: dict[int, LLMatcher] = {}

    def is_special(self, token: int) -> bool:
        return self._index.is_special_token(token)

    def convert(self, kind: str, source: str) -> tuple[str, str]:
        """A regex, or a grammar in Lark or GBNF, in llguidance's Lark; and a fault."""
        from llguidance import regex_to_lark

        source = source.removeprefix("\ufeff") if kind == "grammar" else source
        try:
            if kind == "grammar":
                return source if LARK_SIGN.search(source) else conversions.gbnf_as_lark(source, self._token_id), ""
            if conversions.LOOK_AROUND.search(source):
                return f"start: WHOLE\nWHOLE: {conversions.regex_terminal(source)}", ""
            return f"start: /{regex_to_lark(source, '')}/", ""
        except (ValueError, RecursionError, UnsupportedError) as error:
            return "", f"{error!s:.500}"

    def _token_id(self, text: str) -> int | None:
        tokens = self._index.tokenize_str(text, parse_special=True)
        return tokens[0] if len(tokens) == 1 else None

    def check(self, grammar: str) -> State:
        try:
            return _state_of(self._compile(grammar))
        except ValueError as error:
            return State(error=f"{error!s:.500}")

    def advance(self, key: int, opening: tuple[str, list[int]] | None, tokens: list[int], ended: list[int]) -> State:
        """An opening starts a matcher: a grammar, and tokens of which it takes as many as fit."""
        for other in ended:
            self._matchers.pop(other, None)
        if opening:
            self._matchers[key] = self._compiled(opening[0]).deep_copy()
            self._matchers[key].try_consume_tokens(opening[1])
        for token in tokens:
            self._matchers[key].consume_token(token)  # a fault shows in the state
        return _state_of(self._matchers[key])

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        return LLMatcher(self._index, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
