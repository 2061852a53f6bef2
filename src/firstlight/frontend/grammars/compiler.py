"""Checks a request's grammars."""

import json
from typing import Any

from firstlight.config import limits
from firstlight.config.structure import StructuredOutputsParams
from firstlight.errors import RequestError
from firstlight.frontend.grammars.matcher import TRIALS, Grammar
from firstlight.frontend.grammars.service import GrammarService, State
from firstlight.frontend.json_grammar import schema_grammar
from firstlight.frontend.parsers.lark import BUILT_BYTES, LarkBuilder
from firstlight.frontend.sandbox.queues import Owner, Sandbox
from firstlight.frontend.sandbox.worker import WorkerLostError
from firstlight.frontend.tokenizer import Tokenizer
from firstlight.frontend.turns import wait_for

FIELD = "structured_outputs"


class GrammarCompiler:
    """Safe on any thread. The sandbox starts on first use, since most servers never need it."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_tokens: list[int]) -> None:
        self._tokenizer, self._end_tokens = tokenizer, end_tokens
        service = GrammarService, tokenizer.source, max(vocabulary, tokenizer.size), end_tokens
        self._sandbox = Sandbox("Structured output", *service)
        self._special: dict[int, bool] = {}

    def source_of(self, structure: StructuredOutputsParams) -> str:
        for kind in ("grammar", "regex"):
            if (source := getattr(structure, kind)) is not None:
                limits.check_limit(len(source), limits.GRAMMAR_BYTES, "bytes of grammar", FIELD)
                grammar, fault = self._call(Owner(), FIELD, "convert", kind, source)
                if fault:
                    raise RequestError(f"The grammar does not parse: {fault}", FIELD)
                return str(grammar)
        if structure.choice is not None:
            limits.check_limit(len(structure.choice), limits.GRAMMAR_BYTES, "choices of text", FIELD)
            limits.check_limit(sum(map(len, structure.choice)), limits.GRAMMAR_BYTES, "bytes of choices", FIELD)
            return "start: " + " | ".join(json.dumps(item, ensure_ascii=False) for item in structure.choice)
        if structure.structural_tag is not None:
            from firstlight.frontend.grammars.structural_tags import TagGrammar  # `LLM` starts without msgspec

            lark = LarkBuilder(self.special_token, FIELD)
            return TagGrammar(lark, structure, self.source_of, self._tokenizer.token_id).grammar()
        return schema_grammar(structure)

    def compile(self, grammar: str, param: str) -> Grammar:
        limits.check_limit(len(grammar), BUILT_BYTES, "bytes of schema or grammar", param)
        first: State = self._call(owner := Owner(), param, "check", grammar)
        if first.error:
            raise RequestError(f"The schema or grammar cannot be enforced: {first.error}", param)
        return Grammar(grammar, first, self._sandbox, owner)

    def special_token(self, marker: str) -> int | None:
        """The marker's id if llguidance counts it as special, as it does any added token in angle brackets."""
        if (token := self._tokenizer.token_id(marker)) is None or not self._end_tokens:
            return None
        if token not in self._special:
            self._special[token] = self._call(Owner(), "tools", "is_special", token)
        return token if self._special[token] else None

    def _call(self, owner: Owner, param: str, method: str, *arguments: Any) -> Any:
        if not self._end_tokens:
            raise RequestError("Structured output cannot be used here: the model names no end-of-sequence token", param)
        try:
            return wait_for(self._sandbox.submit(TRIALS, owner, lambda worker: worker.call(method, *arguments)))
        except WorkerLostError as error:
            raise RequestError(f"The schema or grammar cannot be enforced: it {error}.", param) from None
