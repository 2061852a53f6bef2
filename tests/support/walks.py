"""Random walks through a grammar, a byte at a time, with llguidance in this process."""

import functools
import json
import random

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from firstlight.frontend.json_grammar import NO_WHITESPACE
from firstlight.frontend.schemas.lark_rules import json_rule
from firstlight.frontend.schemas.lowering import lower

SPECIAL = ["<eos>", "<call>", "</call>"]
CLOSERS = b'"]},'


@functools.cache
def _index():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({text: token for token, text in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    return LLTokenizer(backend.to_str(), eos_token=256)


def special_token(text):
    return 256 + SPECIAL.index(text) if text in SPECIAL else None


class Walker:
    def __init__(self, grammar):
        self._start = LLMatcher(_index(), grammar, log_level=0)
        assert not self._start.is_error(), self._start.get_error()[:300]
        self._pieces = [_index().decode_bytes([token]) for token in range(256)] + [own.encode() for own in SPECIAL]
        self._weights = [30 if own in CLOSERS else 1 if own.isascii() else 0.05 for own in self._pieces]

    @classmethod
    def of_schema(cls, schema):
        return cls("start: " + json_rule(lower(json.loads(json.dumps(schema))).schema, NO_WHITESPACE))

    def accepts(self, text):
        matcher, tokens = self._start.deep_copy(), _index().tokenize_str(text, parse_special=True)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def texts(self, count, longest=600):
        """Those walks that come to an end in time. There is at least one."""
        dice = random.Random(0)
        found = [text for _ in range(count) if (text := self._walk(dice, longest)) is not None]
        assert found
        return found

    def _walk(self, dice, longest):
        matcher, data = self._start.deep_copy(), b""
        while len(data) < longest:
            allowed = np.flatnonzero(
                np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            )
            assert not matcher.is_error(), (data, matcher.get_error()[:300])
            (token,) = dice.choices(allowed.tolist(), [self._weights[token] for token in allowed])
            if token == 256 or (matcher.is_accepting() and dice.random() < 0.2):
                return data.decode()
            matcher.consume_token(token)
            data += self._pieces[token]
        return None
