"""Texts, token ids, conversations and pairs become prompts, as sentence-transformers would tokenize them."""

import itertools
import math
import operator
import re
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any

from firstlight.config.pooling import Pooling
from firstlight.console import OnceLog
from firstlight.errors import RequestError
from firstlight.frontend.intake import Intake
from firstlight.frontend.messages import normalize, picture_sources
from firstlight.frontend.pooling.options import InputOptions
from firstlight.frontend.pooling.pieces import Frame, TextReader, frame_of, longest_first
from firstlight.frontend.pooling.templates import PLACEHOLDERS, InputTemplate, text_template
from firstlight.frontend.request import Prompt
from firstlight.frontend.turns import checkpoint

OWN_IDS = (
    "Token ids must come from this model's own tokenizer. LangChain's OpenAIEmbeddings sends those of OpenAI's, "
    "unless it is given check_embedding_ctx_length=False."
)
PLACEHOLDER = re.compile("|".join(PLACEHOLDERS))
_once = OnceLog()


class PromptMaker:
    """For one call. `name` is what errors call its inputs."""

    def __init__(self, intake: Intake, pooling: Pooling, options: InputOptions, name: str) -> None:
        options.check(intake.context)
        self._intake, self._tokenizer, self._options, self._name = intake, intake.tokenizer, options, name
        keep = options.truncate_prompt_tokens
        self._most = intake.context if keep is None or keep == -1 else int(keep)
        self._may_cut = keep is not None or options.max_tokens_per_doc > 0
        keeps_end = (options.truncation_side or self._tokenizer.settings.get("truncation_side")) == "left"
        self._reader = TextReader(self._tokenizer, pooling.lower_case, self._most, keeps_end)
        self._pooling, self._instruction = pooling, options.instruction(pooling)

    def texts(self, texts: Sequence[str], most_each: int = 0, first_index: int = 0) -> Iterator[Prompt]:
        """`most_each` cuts each text to that many tokens."""
        if template := text_template(self._intake, self._pooling, self._options):
            for index, text in enumerate(texts, first_index):
                yield self.laid_out(template, [text], [most_each], index)
            return
        frame = frame_of(self._tokenizer, False, self._options.add_special_tokens is not False)
        texts = [self._instruction + text for text in texts] if self._instruction else texts
        unpooled = len(frame.before) + len(next(self._reader.read([self._instruction]))) if self._instruction else 0
        for index, (text, tokens) in enumerate(zip(texts, self._reader.read(texts), strict=True), first_index):
            tokens = self._fit(frame, self._reader.cut(tokens, most_each) if most_each else tokens, index, text)
            yield Prompt(tokens, text, unpooled=min(unpooled, len(tokens) - 1))

    def token_ids(self, tokens: Sequence[Any], index: int) -> Prompt:
        """They are used as they are. Special tokens at their ends survive truncation."""
        checkpoint()
        if self._options.prompt_name is not None and self._instruction:
            raise RequestError("A named prompt is put before text, and these inputs are token ids.", "prompt_name")
        if not all(kind is not bool and issubclass(kind, Integral) for kind in set(map(type, tokens))):
            raise RequestError(f"{self._name}[{index}] must be text or a list of token ids.", self._name)
        ids, size = list(map(int, tokens)), self._intake.vocabulary
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < size:
                outside = f"{self._name}[{index}] has the token id {token}, which is out of vocabulary"
                raise RequestError(f"{outside} (0 to {size - 1}). {OWN_IDS}", self._name)
        frame = frame_of(self._tokenizer, False)
        start, end = len(frame.before), len(ids) - len(frame.after)
        if start <= end and ids[:start] == frame.before and ids[end:] == frame.after:
            return Prompt(self._fit(frame, ids[start:end], index))
        if self._options.add_special_tokens is not False:
            _once.warn(f"A request had token ids without the special tokens that this model expects. {OWN_IDS}")
        return Prompt(self._fit(Frame([], [], []), ids, index))

    def conversation(self, messages: Any, index: int) -> Prompt:
        options, messages = self._options, normalize(messages)
        if picture_sources(messages):
            raise RequestError("This model takes text alone, and no pictures.", "messages")
        if not self._intake.template.source():
            raise RequestError(
                "This model has no chat template: send text as input, or pass --chat-template.", "messages"
            )
        if self._instruction and options.prompt_name is not None:
            messages = [{"role": "system", "content": self._instruction}, *messages]
        text = self._intake.template.render(
            messages,
            add_generation_prompt=options.add_generation_prompt,
            continue_final_message=options.continue_final_message,
            variables=options.chat_template_kwargs,
        )
        frame = frame_of(self._tokenizer, False, bool(options.add_special_tokens))
        return Prompt(self._fit(frame, next(self._reader.read([text])), index, text), text)

    def pairs(self, queries: Sequence[str], documents: Sequence[str]) -> Iterator[Prompt]:
        """One query stands for as many as there are documents. The tokenizer's own template joins them."""
        frame = frame_of(self._tokenizer, True, self._options.add_special_tokens is not False)
        queries = [self._instruction + query for query in queries]
        firsts, limits = (
            self._reader.read(queries),
            (self._options.max_tokens_per_query, self._options.max_tokens_per_doc),
        )
        for index, second in enumerate(self._reader.read(documents)):
            if index < len(queries):
                query, first = queries[index], next(firsts)
            kept, second = self._fit_parts(frame.size, (first, second), limits, index, (query, documents[index]))
            start = 0 if frame.second_text is None else len(frame.before) + len(kept) + frame.second_text
            tokens = self._checked([*frame.before, *kept, *frame.between, *second, *frame.after], index)
            yield Prompt(tokens, second_text=start if start < len(tokens) else 0)

    def laid_out(self, template: InputTemplate, texts: Sequence[str], limits: Sequence[int], index: int) -> Prompt:
        """One text or a pair, each with its own limit of tokens or 0.

        Tokens can span the joints between the template and the texts, so the prompt is tokenized whole, as in
        training. Only then are the texts' tokens found in it and cut.
        """
        adds = self._options.add_special_tokens
        frame = frame_of(self._tokenizer, False, template.needs_special_tokens if adds is None else adds)
        if not any(limits):
            text = template.render(texts)
            if frame.size + len(tokens := self._encode(text, self._most)) <= self._most:
                return Prompt(self._fit(frame, tokens, index), text)
        outline, texts = template.outline(texts)
        if (fixed := frame.size + len(self._encode(PLACEHOLDER.sub("", outline), self._most))) >= self._most:
            raise self._no_room(fixed)
        fillings = dict(zip(PLACEHOLDERS, map(self._reader.needed_part, texts), strict=False))

        def filled(text: str) -> str:
            return PLACEHOLDER.sub(lambda found: fillings.get(found[0], ""), text)

        tokens, spans = self._encode(filled(outline)), []
        for placeholder, filling in fillings.items():
            head = filled(outline[: outline.index(placeholder)])
            spans.append(slice(self._tokens_of_start(head, tokens), self._tokens_of_start(head + filling, tokens)))
        parts = [tokens[span] for span in spans]
        kept = self._fit_parts(frame.size + len(tokens) - sum(map(len, parts)), parts, limits, index, texts)
        for span, part in sorted(zip(spans, kept, strict=True), key=lambda item: -item[0].start):
            tokens[span] = part
        return Prompt(self._checked([*frame.before, *tokens, *frame.after], index))

    def _encode(self, text: str, most: float = math.inf) -> list[int]:
        return self._tokenizer.encode(self._reader.lowered(text), False, most)

    def _tokens_of_start(self, start: str, tokens: list[int]) -> int:
        """How many of a text's tokens lie wholly within its start."""
        return sum(itertools.takewhile(bool, map(operator.eq, self._encode(start), tokens)))

    def _fit(self, frame: Frame, tokens: list[int], index: int, *texts: str) -> list[int]:
        if frame.size + len(tokens) > self._most:
            tokens = self._reader.cut(tokens, self._room(frame.size, len(tokens), index, texts))
        return self._checked([*frame.before, *tokens, *frame.after], index)

    def _fit_parts(
        self, fixed: int, parts: Sequence[list[int]], limits: Sequence[int], index: int, texts: Sequence[str]
    ) -> list[list[int]]:
        """The tokens of one text or two, cut to their own limits, and then to fit beside `fixed` others."""
        counts = [min(len(tokens), most or len(tokens)) for tokens, most in zip(parts, limits, strict=True)]
        if fixed + sum(counts) > self._most:
            room = self._room(fixed, sum(counts), index, texts)
            counts = list(longest_first(counts[0], counts[1], room)) if len(counts) == 2 else [room]
        return list(map(self._reader.cut, parts, counts))

    def _room(self, fixed: int, counted: int, index: int, texts: Sequence[str]) -> int:
        """The tokens that are left for the caller's text in an input that is too long, if it may be cut."""
        if not self._may_cut:
            count = self._reader.count(fixed, texts) if texts else str(fixed + counted)
            count = f"at least {fixed + counted}" if self._options.max_tokens_per_query else count
            subject = f"{self._name}[{index}]{', with its query,' if len(texts) == 2 else ''}"
            limit = f"This model's maximum context length is {self._most} tokens, but {subject} has {count}."
            advice = "Please reduce the length of the input prompt, or set truncate_prompt_tokens to -1 to have it cut."
            raise RequestError(f"{limit} {advice}", self._name)
        if fixed >= self._most:
            raise self._no_room(fixed)
        return self._most - fixed

    def _no_room(self, fixed: int) -> RequestError:
        around = f"special tokens and any instruction take {fixed}"
        message = f"A limit of {self._most} tokens leaves none for the text: {around}."
        return RequestError(message, "truncate_prompt_tokens" if self._may_cut else "instruction")

    def _checked(self, tokens: list[int], index: int) -> list[int]:
        """Also drops padding from the end, since a decoder that classifies reads the last token before it."""
        if not tokens:
            raise RequestError(f"{self._name}[{index}] is empty.", self._name)
        self._intake.check_tokens(tokens, self._name)
        while len(tokens) > 1 and tokens[-1] == self._pooling.padding:
            tokens.pop()
        return tokens
