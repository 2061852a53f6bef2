"""Encoded texts in batches: truncated, padded and made into tensors."""

import threading
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tokenizers

from firstlight.frontend.tokenizer import Tokenizer

FILLERS = {"attention_mask": 0, "token_type_ids": 0, "special_tokens_mask": 1, "offset_mapping": (0, 0)}


class BatchEncoding(dict[str, Any]):
    """Its keys are also attributes. A call to the tokenizer also gives it the library's encoding of each row."""

    encodings: Sequence[tokenizers.Encoding] = ()

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    @property
    def data(self) -> dict[str, Any]:
        return self

    def tokens(self, batch_index: int = 0) -> list[str]:
        return list(self.encodings[batch_index].tokens)

    def word_ids(self, batch_index: int = 0) -> list[int | None]:
        return list(self.encodings[batch_index].word_ids)

    def sequence_ids(self, batch_index: int = 0) -> list[int | None]:
        return list(self.encodings[batch_index].sequence_ids)

    def to(self, device: Any) -> "BatchEncoding":
        self.update({key: value.to(device) for key, value in self.items() if hasattr(value, "to")})
        return self


class Encoder:
    """Truncating and splitting special tokens are settings of the library's tokenizer.

    The engine uses that same tokenizer, so calls that need those settings run on a copy.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._lock = tokenizer, threading.Lock()
        self._copy: tokenizers.Tokenizer | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """`datasets.map` and multiprocessing pickle a tokenizer."""
        return Encoder, (self._tokenizer,)

    def encode(
        self,
        inputs: Iterable[Any],
        add_special_tokens: bool,
        are_words: bool,
        truncation: dict[str, Any] | None,
        splits_special_tokens: bool,
    ) -> list[tokenizers.Encoding]:
        inputs = [tuple(item) if isinstance(item, list) and not are_words else item for item in inputs]
        try:
            if not (truncation or splits_special_tokens):
                return list(self._tokenizer.backend.encode_batch(inputs, are_words, add_special_tokens))
            with self._lock:
                if self._copy is None:
                    self._copy = tokenizers.Tokenizer.from_buffer(self._tokenizer.source)
                    self._copy.no_padding()
                self._copy.encode_special_tokens = splits_special_tokens
                self._copy.no_truncation()
                if truncation:
                    self._copy.enable_truncation(**truncation)
                return list(self._copy.encode_batch(inputs, are_words, add_special_tokens))
        except TypeError as error:
            raise ValueError("The tokenizer takes valid Unicode text, or a list of texts or of pairs.") from error


def padded(columns: dict[str, Any], length: int, token: int, side: str) -> dict[str, Any]:
    def pad(row: list[Any], filler: Any) -> list[Any]:
        filling = [filler] * (length - len(row))
        return [*filling, *row] if side == "left" else [*row, *filling]

    fillers = FILLERS | {"input_ids": token}
    return {key: [pad(row, fillers[key]) for row in rows] if key in fillers else rows for key, rows in columns.items()}


def as_tensors(columns: dict[str, Any], kind: str | None) -> BatchEncoding:
    if kind is None:
        return BatchEncoding(columns)
    if kind not in ("np", "pt"):
        raise ValueError(f"return_tensors is {kind!r}. It takes np or pt.")
    if len(set(map(len, columns["input_ids"]))) > 1:
        raise ValueError("The texts differ in length, so they make no tensor. Pass padding=True.")
    arrays = {key: np.array(rows, np.int64) for key, rows in columns.items()}
    if kind == "np":
        return BatchEncoding(arrays)
    try:
        import torch
    except ImportError as error:
        raise ImportError('return_tensors="pt" needs PyTorch: install firstlight[torch], or pass "np".') from error
    return BatchEncoding({key: torch.from_numpy(array) for key, array in arrays.items()})
