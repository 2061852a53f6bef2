"""Guesses the next tokens by finding the latest ones earlier in the sequence."""

import sys

from firstlight.config.speculation import Speculation


class PromptLookup:
    """Keeps the sequence as a string, one character a token, so that searching runs at the speed of C."""

    def __init__(self, settings: Speculation) -> None:
        self._settings = settings
        self._spelled = ""

    def drafts(self, tokens: list[int], most: int) -> list[int]:
        self._spelled += "".join(chr(token % sys.maxunicode) for token in tokens[len(self._spelled) :])
        count = min(most, self._settings.num_speculative_tokens)
        for length in range(self._settings.prompt_lookup_max, self._settings.prompt_lookup_min - 1, -1):
            if (found := self._spelled.rfind(self._spelled[-length:], 0, len(tokens) - 1)) >= 0:
                following = tokens[found + length : found + length + count]
                return (following * count)[:count]  # a match near the end is a loop, which goes round again
        return []
