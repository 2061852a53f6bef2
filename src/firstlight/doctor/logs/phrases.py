"""Finds hundreds of phrases in a line at about the cost of one."""

import string
from collections import defaultdict
from collections.abc import Iterable
from typing import Generic, TypeVar

T = TypeVar("T")

_FOLD = bytes(ord(chr(code).lower()) if chr(code) in string.ascii_letters else 32 for code in range(256))


def shape_of(text: str) -> bytes:
    """Only the letters. Lines that differ in times and counts alone have one shape."""
    return text.encode("utf-8", "replace").translate(_FOLD, b"0123456789")


def contains(lowered: str, phrase: str) -> bool:
    """` * ` in a phrase stands for any text. There is no backtracking, so time is linear."""
    position = 0
    for part in phrase.split(" * "):
        position = lowered.find(part, position)
        if position < 0:
            return False
        position += len(part)
    return True


class PhraseIndex(Generic[T]):
    """Files each phrase under its longest word, which must be a whole word in the log too."""

    def __init__(self, entries: Iterable[tuple[str, T]]) -> None:
        self._by_word: dict[bytes, list[tuple[list[bytes], str, T]]] = defaultdict(list)
        for phrase, value in entries:
            words = shape_of(phrase).split()
            self._by_word[max(words, key=len)].append((words, phrase.lower(), value))
        self._words = frozenset(self._by_word)

    def candidates(self, shape: bytes) -> list[tuple[str, T]]:
        """The phrases that a line of this shape may contain."""
        found = []
        for key in sorted(self._words.intersection(shape.split())):  # sorted, so that ties break the same way
            for words, phrase, value in self._by_word[key]:
                for word in words:
                    if word not in shape:
                        break
                else:
                    found.append((phrase, value))
        return found
