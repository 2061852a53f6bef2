"""Tokenizes and checks requests, so that nothing that reaches the engine can harm it. Safe on any thread."""

import dataclasses
import time
import uuid
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

from firstlight.config import limits
from firstlight.config.sampling import SamplingParams
from firstlight.config.settings import Settings
from firstlight.config.structure import StructuredOutputsParams
from firstlight.errors import RequestError
from firstlight.frontend.grammars.compiler import GrammarCompiler
from firstlight.frontend.grammars.constraint import Grammars
from firstlight.frontend.messages import normalize, picture_sources, spell_out_pictures
from firstlight.frontend.parsers.formats import HARMONY
from firstlight.frontend.parsers.reasoning import Reasoning
from firstlight.frontend.pictures.intake import PictureIntake, vision_for
from firstlight.frontend.request import Prompt, Request
from firstlight.frontend.text_kit import TextKit
from firstlight.frontend.thinking import Thinking, state_after
from firstlight.frontend.turns import checkpoint
from firstlight.models.served import ServedModel
from firstlight.runner.logit_rules import SharedRules, token_mask

SPARE_TOKENS = 4096  # so that where a text is cut cannot change the tokens that count


class Intake:
    def __init__(self, settings: Settings, model: ServedModel, context: int, text: TextKit) -> None:
        self.tokenizer, self.template, self.defaults = text.tokenizer, text.template, text.defaults
        self.context, self.reply_format = context, text.reply_format
        self.vocabulary, self.pooling = model.network.vocabulary, model.pooling
        self.grammars = GrammarCompiler(text.tokenizer, self.vocabulary, text.end_tokens)
        self._model, self._settings, self._end_tokens = model, settings, text.end_tokens
        self._pictures = PictureIntake(model, settings, context)

    def prompt(
        self,
        content: str | Iterable[int],
        add_special_tokens: bool = True,
        keep: int | None = None,
        limited: bool = True,
        side: str | None = None,
    ) -> Prompt:
        """`keep` cuts the prompt to that many tokens, from the left unless `side` is "right".

        -1 keeps as many as leave room for a reply.
        """
        if side not in (None, "left", "right"):
            raise RequestError('truncation_side must be "left" or "right".', "truncation_side")
        if keep is not None and not (keep == -1 or 0 < keep <= self.context):
            raise RequestError(
                f"truncate_prompt_tokens must be -1, or from 1 to {self.context}.", "truncate_prompt_tokens"
            )
        keep = self.context - 1 if keep == -1 else keep
        kept = slice(keep) if side == "right" else slice(-(keep or 0), None)
        if isinstance(content, str):
            most = keep or (self.context if limited else max(self.context, limits.TOKENIZED))
            return Prompt(
                self._encode(content, add_special_tokens, most, (side or "left") if keep else None)[kept], content
            )
        tokens: list[Any] = list(content)
        checkpoint()
        if not all(issubclass(kind, Integral) for kind in set(map(type, tokens))):
            raise RequestError("A prompt must be text or a list of token ids.", "prompt")
        return Prompt([int(token) for token in tokens[kept]])

    def _encode(self, text: str, add_special_tokens: bool, most: int, cut_side: str | None) -> list[int]:
        """A long text is tokenized only as far as it takes to refuse it, or to fill the part that is kept."""
        enough = most + SPARE_TOKENS
        if cut_side == "left":
            size = 4 * enough
            while len(tokens := self.tokenizer.encode(text[-size:], add_special_tokens)) <= enough and size < len(text):
                size *= 2
        elif len(tokens := self.tokenizer.encode(text, add_special_tokens, enough)) > enough and not cut_side:
            limit = f"This model's maximum context length is {self.context} tokens"
            limit = limit if most == self.context else f"This route counts up to {most:,} tokens"
            raise RequestError(f"{limit}, but the prompt has at least {len(tokens)}.", "prompt")
        return tokens

    def chat_prompt(
        self,
        messages: Any,
        add_special_tokens: bool = False,
        keep: int | None = None,
        limited: bool = True,
        side: str | None = None,
        **options: Any,
    ) -> Prompt:
        """The template writes the special tokens itself, so by default the tokenizer adds none."""
        messages, options = normalize(messages), {"form": self.reply_format.tools} | options
        if not (sources := picture_sources(messages)):
            return self.prompt(self.template.render(messages, **options), add_special_tokens, keep, limited, side)
        marks = self.tokenizer.decode(vision_for(self._model, self._settings, len(sources)).tokens)
        if keep is not None:
            raise RequestError("A prompt with pictures cannot be truncated.", "truncate_prompt_tokens")
        if "image" not in (options.get("source") or self.template.source(bool(options.get("tools"))) or ""):
            messages = spell_out_pictures(messages, marks)
        return self.add_pictures(self.prompt(self.template.render(messages, **options), add_special_tokens), sources)

    def add_pictures(self, prompt: Prompt, sources: Sequence[object]) -> Prompt:
        return self._pictures.add(prompt, sources) if sources else prompt

    def compile_structure(self, structure: StructuredOutputsParams | None) -> Grammars | None:
        if structure is None:
            return None
        return Grammars(self.grammars.compile(self.grammars.source_of(structure), "structured_outputs"))

    def pattern(self, params: SamplingParams, grammars: Grammars | None = None) -> Request:
        """A request without a prompt. All that the settings decide is done here, once for any number of prompts."""
        params = dataclasses.replace(params)  # checks it again, and keeps later changes out
        for name in (
            "stop_token_ids",
            "allowed_token_ids",
            "logit_bias",
            "logprob_token_ids",
            "trace_decode_token_ids",
        ):
            self.check_tokens(getattr(params, name) or (), name)
        params.prompt_logprobs = self._logprob_count(params.prompt_logprobs, "prompt_logprobs")
        if params.logprob_token_ids:
            params.logprob_token_ids = list(dict.fromkeys(params.logprob_token_ids))
        params.logprobs = len(params.logprob_token_ids or ()) or self._logprob_count(params.logprobs, "logprobs")
        pattern = Request("", Prompt([]), params, 0, grammars=grammars)
        pattern.end_tokens = [] if params.ignore_eos and not (grammars and grammars.answer) else self._end_tokens
        pattern.stop_tokens = frozenset([*pattern.end_tokens, *(params.stop_token_ids or ())])
        if params.allowed_token_ids:
            pattern.allowed = token_mask(params.allowed_token_ids, self.vocabulary)
        if SharedRules.apply_to(params):
            pattern.rules = SharedRules(params, pattern.stop_tokens, self._bad_words(params.bad_words or []))
        return pattern

    def request(self, request_id: str, prompt: Prompt, pattern: Request, priority: int = 0) -> Request:
        """`max_tokens` is cut to what the context has room for. `priority` counts only under that policy."""
        params, room = pattern.params, self.context - len(prompt.tokens)
        self._check_length(len(prompt.tokens), params)
        self.check_tokens(prompt.tokens, "prompt")
        priority = priority if self._settings.scheduling_policy == "priority" else 0
        if params.skip_reading_prefix_cache:
            prompt = dataclasses.replace(prompt, cache_salt=uuid.uuid4().hex)
        request = dataclasses.replace(
            pattern, id=request_id, prompt=prompt, priority=priority, arrived=time.monotonic()
        )
        request.max_tokens = room if params.max_tokens is None else min(room, params.max_tokens)
        if params.trace_decode_token_ids:
            request.max_tokens = min(request.max_tokens, len(params.trace_decode_token_ids))
        elif params.thinking_token_budget is not None and self._may_reason(pattern.grammars):
            state = state_after(prompt.tokens, self.reply_format, self.tokenizer)
            request.thinking = Thinking(self.reply_format, state, self.tokenizer, params.thinking_token_budget)
        if pattern.rules:
            request.repeated = pattern.rules.repeated_in(prompt.tokens)
        return request

    def _may_reason(self, grammars: Grammars | None) -> bool:
        """Not if a grammar governs the answer from its first token."""
        is_free = not (grammars and grammars.answer and grammars.reasoning is Reasoning.OFF)
        return is_free or self.reply_format.tools is HARMONY

    def _bad_words(self, words: list[str]) -> list[list[int]]:
        spellings = [lead + word.lstrip() for word in words if word.strip() for lead in ("", " ")]
        encoded = [self.tokenizer.encode(spelling, add_special_tokens=False) for spelling in spellings]
        for tokens in encoded:
            self.check_tokens(tokens, "bad_words")
        return [tokens for tokens in encoded if tokens]

    def check_tokens(self, tokens: Iterable[int], name: str) -> None:
        checkpoint()
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.vocabulary:
                known = f"this model's vocabulary of {self.vocabulary} tokens, numbered from 0"
                raise RequestError(f"{name} has the token id {token}, outside {known}.", name)

    def _check_length(self, length: int, params: SamplingParams) -> None:
        limit = f"This model's maximum context length is {self.context} tokens"
        if length == 0:
            raise RequestError("The prompt is empty.", "prompt")
        if length > self.context or (length == self.context and params.max_tokens != 0):
            raise RequestError(
                f"{limit}, but the prompt has {length} tokens, which leaves no room for a reply.", "prompt"
            )
        if length + params.min_tokens > self.context:
            raise RequestError(
                f"{limit}, but the prompt has {length} and min_tokens is {params.min_tokens}.", "min_tokens"
            )

    def _logprob_count(self, asked: int | None, name: str) -> int | None:
        count = self.vocabulary if asked == -1 else asked
        allowed = self._settings.max_logprobs
        limit = self.vocabulary if allowed < 0 else min(allowed, self.vocabulary)
        if (count or 0) > limit:
            raise RequestError(
                f"{name} asks for {count} alternatives, above the limit of {limit} (--max-logprobs).", name
            )
        return count
