"""A prompt in pieces: the caller's texts, which truncation may shorten, and the tokens around them, which stay."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from firstlight.errors import RequestError
from firstlight.frontend import long_text
from firstlight.frontend.tokenizer import Tokenizer
from firstlight.frontend.turns import checkpoint

SPARE_TOKENS = 256  # so that where a text is cut cannot change the tokens that count
CHARACTERS_A_TOKEN = 8  # more than most text has
MOST_CHARACTERS_A_TOKEN = 64  # BERT makes no token of a blank, so megabytes of them would all be read
SIGMA = "\N{GREEK CAPITAL LETTER SIGMA}"


class Frame(NamedTuple):
    """The tokens that stand before, between and after the texts."""

    before: list[int]
    between: list[int]
    after: list[int]
    second_text: int | None = None  # where type 1 begins, counted from the first text's end

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


def frame_of(tokenizer: Tokenizer, is_pair: bool, add_special_tokens: bool = True) -> Frame:
    sample = tokenizer.backend.encode("a", "b" if is_pair else None, add_special_tokens=add_special_tokens)
    ids, types = sample.ids, sample.type_ids
    own = [place for place, special in enumerate(sample.special_tokens_mask) if not special]
    first_end = own[0] + len(tokenizer.encode("a", add_special_tokens=False))
    between = ids[first_end : next((place for place in own if place >= first_end), first_end)]
    return Frame(ids[: own[0]], between, ids[own[-1] + 1 :], types.index(1) - first_end if 1 in types else None)


def longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each of two texts keeps, by transformers' strategy of that name."""
    if first + second <= room:
        return first, second
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)


class TextReader:
    """Tokenizes texts without special tokens. Of a long one, it reads only enough to pass `most` tokens."""

    def __init__(self, tokenizer: Tokenizer, lower_case: bool, most: int, keeps_end: bool) -> None:
        self._tokenizer, self._lower_case, self._keeps_end = tokenizer, lower_case, keeps_end
        self._enough = most + SPARE_TOKENS
        self._quick = min(CHARACTERS_A_TOKEN * self._enough, long_text.WINDOW)
        self._farthest = max(MOST_CHARACTERS_A_TOKEN * self._enough, 4 * long_text.WINDOW)
        specials = [str(tokenizer.backend.id_to_token(token)) for token in tokenizer.special_ids if lower_case]
        self._special = re.compile(f"({'|'.join(map(re.escape, specials)) or '(?!)'})")

    def cut(self, tokens: list[int], count: int) -> list[int]:
        return tokens[max(0, len(tokens) - count) :] if self._keeps_end else tokens[:count]

    def read(self, texts: Sequence[str]) -> Iterator[list[int]]:
        """In groups, since one call to the library for each text would cost more than the tokenizing."""
        group: list[str] = []
        size = 0
        for text in texts:
            if size > long_text.WINDOW:
                yield from self._read_group(group)
                group, size = [], 0
            group.append(text)
            size += min(len(text), self._quick)
        yield from self._read_group(group)

    def needed_part(self, text: str) -> str:
        """Enough of the text, from the end that is kept, to pass `most` tokens."""
        return text if len(text) <= self._quick else self._read_long(text, self._quick)[0]

    def count(self, fixed: int, texts: Sequence[str]) -> str:
        """An input's tokens, for an error. Those of a huge text are not counted to the end."""
        counts = [len(self._tokenizer.encode(self.lowered(text), False, self._enough)) for text in texts]
        is_whole = all(len(text) <= 2 * long_text.WINDOW for text in texts)
        return f"{'' if is_whole else 'at least '}{fixed + sum(counts)}"

    def lowered(self, text: str) -> str:
        """For do_lower_case, as the tokenizers library does it: special tokens stay, and no sigma is final."""
        if not self._lower_case:
            return text
        parts = self._special.split(text)
        parts[::2] = [part.replace(SIGMA, SIGMA.lower()).lower() for part in parts[::2]]
        return "".join(parts)

    def _part(self, text: str, size: int) -> str:
        return text[-size:] if self._keeps_end else text[:size]

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(self.lowered(text), False, math.inf if self._keeps_end else self._enough)

    def _read_long(self, text: str, size: int) -> tuple[str, list[int]]:
        while len(tokens := self._encode(part := self._part(text, size))) < self._enough and size < len(text):
            if size >= self._farthest:
                few = f"A text has only {len(tokens)} tokens in {size:,} characters, and goes on"
                raise RequestError(f"{few}. Remove its long runs of blanks or of encoded data.", "input")
            size = min(4 * size, self._farthest)
        return part, tokens

    def _read_group(self, texts: list[str]) -> Iterator[list[int]]:
        checkpoint()
        try:
            parts = [self.lowered(self._part(text, self._quick)) for text in texts]
            encodings = self._tokenizer.backend.encode_batch_fast(parts, add_special_tokens=False)
        except (TypeError, UnicodeError) as error:
            raise RequestError("A text is not valid Unicode.", "input") from error
        for text, encoding in zip(texts, encodings, strict=True):
            is_enough = len(text) <= self._quick or len(encoding) >= self._enough
            yield encoding.ids if is_enough else self._read_long(text, 4 * self._quick)[1]
