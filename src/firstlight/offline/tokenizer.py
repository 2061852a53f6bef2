"""transformers' tokenizer interface, without transformers."""

import math
from collections.abc import Generator, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from firstlight.frontend.messages import normalize
from firstlight.frontend.template import ChatTemplate
from firstlight.frontend.tokenizer import Tokenizer
from firstlight.offline.encoding import BatchEncoding, Encoder, as_tensors, padded
from firstlight.offline.prompts import as_conversations, plain

ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
NO_LIMIT = int(1e30)  # as transformers writes it
TRUNCATIONS = {True: "longest_first", False: None, "do_not_truncate": None}
# What clean_up_tokenization_spaces joins to the word before.
CLINGING = (".", "?", "!", ",", "n't", "'m", "'s", "'ve", "'re")


def _id_of(role: str) -> Any:
    def read(self: "ScriptTokenizer") -> int | None:
        return self._tokenizer.token_id(getattr(self, f"{role}_token"))

    def write(self: "ScriptTokenizer", token: int | None) -> None:
        setattr(self, f"{role}_token", None if token is None else self.convert_ids_to_tokens(token))

    return property(read, write)


class ScriptTokenizer:
    """Scripts may set its special tokens, `padding_side`, `truncation_side`, `model_max_length` and `chat_template`."""

    is_fast = True
    bos_token_id, eos_token_id, unk_token_id, sep_token_id, pad_token_id, cls_token_id, mask_token_id = map(
        _id_of, ROLES
    )

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, name: str) -> None:
        self._tokenizer, self._template, self._encoder = tokenizer, template, Encoder(tokenizer)
        settings, named = tokenizer.settings, [tokenizer.special_tokens.get(f"{role}_token") for role in ROLES]
        self.bos_token, self.eos_token, self.unk_token, self.sep_token, self.pad_token = named[:5]
        self.cls_token, self.mask_token = named[5:]
        self.name_or_path, self.chat_template = name, template.source()
        self.padding_side: str = settings.get("padding_side") or "right"
        self.truncation_side: str = settings.get("truncation_side") or "right"
        self.model_max_length = int(min(settings.get("model_max_length") or NO_LIMIT, NO_LIMIT))
        types = ["token_type_ids"] * str(settings.get("tokenizer_class")).startswith("Bert")
        self.model_input_names = settings.get("model_input_names") or ["input_ids", *types, "attention_mask"]

    def __await__(self) -> Generator[None, None, "ScriptTokenizer"]:
        """Scripts for older releases of vLLM write `await engine.get_tokenizer()`."""
        yield from ()
        return self

    def __repr__(self) -> str:
        return f"{type(self).__name__}(name_or_path={self.name_or_path!r}, vocab_size={self.vocab_size})"

    def __len__(self) -> int:
        return self._tokenizer.size

    @cached_property
    def vocab_size(self) -> int:
        """Without the added tokens."""
        return int(self._tokenizer.backend.get_vocab_size(with_added_tokens=False))

    def get_vocab(self) -> dict[str, int]:
        return dict(self._tokenizer.backend.get_vocab())

    vocab = property(get_vocab)

    @cached_property
    def max_token_id(self) -> int:
        return max(self.get_vocab().values())

    @property
    def added_tokens_decoder(self) -> dict[int, Any]:
        return dict(sorted(self._tokenizer.backend.get_added_tokens_decoder().items()))

    def get_added_vocab(self) -> dict[str, int]:
        return {entry.content: token for token, entry in self.added_tokens_decoder.items()}

    @property
    def special_tokens_map(self) -> dict[str, str]:
        named = self._tokenizer.special_tokens | {f"{role}_token": getattr(self, f"{role}_token") for role in ROLES}
        return {name: token for name, token in named.items() if token}

    @property
    def all_special_tokens(self) -> list[str]:
        settings = self._tokenizer.settings
        more = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
        more = more.values() if isinstance(more, dict) else more
        named = [getattr(self, f"{role}_token") for role in ROLES] + list(self.special_tokens_map.values())
        contents = [*named, *(item.get("content") if isinstance(item, dict) else item for item in more)]
        return list(dict.fromkeys(filter(None, contents)))

    @property
    def all_special_ids(self) -> list[int]:
        return [token for token in map(self._tokenizer.token_id, self.all_special_tokens) if token is not None]

    def add_special_tokens(self, special_tokens_dict: Mapping[str, str]) -> int:
        """It gives roles to tokens of the vocabulary, so the count of new tokens that it returns is 0."""
        for name, token in special_tokens_dict.items():
            if name.removesuffix("_token") not in ROLES or self._tokenizer.token_id(token) is None:
                raise ValueError(f"This tokenizer cannot add tokens. Choose one that it has as {name}, not {token!r}.")
        vars(self).update(special_tokens_dict)
        return 0

    def __call__(
        self,
        text: str | Sequence[Any],
        text_pair: str | Sequence[Any] | None = None,
        *,
        add_special_tokens: bool = True,
        padding: bool | str = False,
        truncation: bool | str | None = None,
        max_length: int | None = None,
        stride: int = 0,
        is_split_into_words: bool = False,
        pad_to_multiple_of: int | None = None,
        padding_side: str | None = None,
        return_tensors: str | None = None,
        return_token_type_ids: bool | None = None,
        return_attention_mask: bool | None = None,
        return_overflowing_tokens: bool = False,
        return_special_tokens_mask: bool = False,
        return_offsets_mapping: bool = False,
        return_length: bool = False,
        split_special_tokens: bool = False,
        verbose: bool = True,
    ) -> BatchEncoding:
        """One text or a list, with the arguments and results of transformers. "pt" tensors need PyTorch."""
        text, text_pair = plain(text), plain(text_pair)
        is_batch = isinstance(text, (list, tuple)) and not (is_split_into_words and text and isinstance(text[0], str))
        firsts, seconds = (text, text_pair) if is_batch else ([text], None if text_pair is None else [text_pair])
        if seconds is not None and (isinstance(seconds, str) or len(seconds) != len(firsts)):
            raise ValueError("text_pair must be a list as long as text.")
        if truncation is None:
            truncation = max_length is not None and padding is False
        strategy = TRUNCATIONS.get(truncation, truncation)
        limit = self.model_max_length if max_length is None else max_length
        cut = {"max_length": limit, "stride": stride, "strategy": strategy, "direction": self.truncation_side}
        inputs = firsts if seconds is None else zip(firsts, seconds, strict=True)
        options = is_split_into_words, cut if strategy and limit < NO_LIMIT else None, split_special_tokens
        encodings = self._encoder.encode(inputs, add_special_tokens, *options)
        rows = [
            (place, part)
            for place, whole in enumerate(encodings)
            for part in [whole, *(whole.overflowing if return_overflowing_tokens else ())]
        ]
        if length := self._padded_length([len(part) for _, part in rows], padding, limit, pad_to_multiple_of):
            for _, part in rows:
                part.pad(length, direction=self._side(padding_side), pad_id=self.pad_token_id, pad_token=self.pad_token)
        wanted = {
            "input_ids": ("ids", True),
            "token_type_ids": ("type_ids", return_token_type_ids),
            "attention_mask": ("attention_mask", return_attention_mask),
            "special_tokens_mask": ("special_tokens_mask", return_special_tokens_mask),
            "offset_mapping": ("offsets", return_offsets_mapping),
        }
        columns = {
            key: [getattr(part, attribute) for _, part in rows]
            for key, (attribute, is_wanted) in wanted.items()
            if (key in self.model_input_names if is_wanted is None else is_wanted)
        }
        if return_length:
            columns["length"] = list(map(len, columns["input_ids"]))
        if return_overflowing_tokens:
            columns["overflow_to_sample_mapping"] = [place for place, _ in rows]
        if not (is_batch or return_tensors or return_overflowing_tokens):
            columns = {key: column if key == "length" else column[0] for key, column in columns.items()}
        batch = as_tensors(columns, return_tensors)
        batch.encodings = [part for _, part in rows]
        return batch

    encode_plus = batch_encode_plus = __call__

    def pad(
        self,
        encoded_inputs: Mapping[str, Any] | Sequence[Mapping[str, Any]],
        padding: bool | str = True,
        max_length: int | None = None,
        pad_to_multiple_of: int | None = None,
        padding_side: str | None = None,
        return_attention_mask: bool | None = None,
        return_tensors: str | None = None,
    ) -> BatchEncoding:
        """Pad what was encoded before: one text's dict, a dict of lists, or a list of dicts."""
        if not isinstance(batch := encoded_inputs, Mapping):
            batch = {key: [row[key] for row in batch] for key in batch[0]}
        is_batch = not any(isinstance(plain(item), int) for item in batch["input_ids"][:1])
        columns = {key: list(map(plain, column if is_batch else [column])) for key, column in batch.items()}
        if return_attention_mask is not False:
            columns.setdefault("attention_mask", [[1] * len(row) for row in columns["input_ids"]])
        limit = self.model_max_length if max_length is None else max_length
        if length := self._padded_length(list(map(len, columns["input_ids"])), padding, limit, pad_to_multiple_of):
            columns = padded(columns, length, self.pad_token_id, self._side(padding_side))
        result = as_tensors(columns, return_tensors)
        return result if is_batch else BatchEncoding({key: column[0] for key, column in result.items()})

    def _padded_length(self, lengths: list[int], padding: bool | str, limit: int, multiple: int | None) -> int:
        """0 for no padding."""
        if padding not in (True, False, "longest", "max_length", "do_not_pad"):
            raise ValueError(f"padding is {padding!r}. It takes True, False, longest, max_length or do_not_pad.")
        if padding in (False, "do_not_pad") or (padding == "max_length" and limit >= NO_LIMIT):
            return 0
        if self.pad_token_id is None:
            raise ValueError(
                "This tokenizer has no padding token. Choose one: tokenizer.pad_token = tokenizer.eos_token"
            )
        length = limit if padding == "max_length" else max(lengths, default=0)
        return math.ceil(length / (multiple or 1)) * (multiple or 1)

    def _side(self, given: str | None) -> str:
        if (side := given or self.padding_side) not in ("left", "right"):
            raise ValueError(f"padding_side is {side!r}. It takes left or right.")
        return side

    def encode(self, text: str, add_special_tokens: bool | str = True, **options: Any) -> Any:
        """With the keywords of a call. A second text, for a pair, may stand in the place of `add_special_tokens`."""
        if isinstance(add_special_tokens, str):
            return self(text, add_special_tokens, **options)["input_ids"]
        return self(text, add_special_tokens=add_special_tokens, **options)["input_ids"]

    def tokenize(self, text: str, pair: str | None = None, add_special_tokens: bool = False) -> Any:
        return self.convert_ids_to_tokens(self(text, pair, add_special_tokens=add_special_tokens)["input_ids"])

    def num_special_tokens_to_add(self, pair: bool = False) -> int:
        return int(self._tokenizer.backend.num_special_tokens_to_add(pair))

    def decode(
        self,
        token_ids: Any,
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = None,
        spaces_between_special_tokens: bool = True,
    ) -> Any:
        """One id or several, or a batch of such lists, which gives a list of texts.

        As with transformers' fast tokenizers, `spaces_between_special_tokens` has no effect.
        """
        token_ids = plain(token_ids["input_ids"] if isinstance(token_ids, Mapping) else token_ids)
        if isinstance(token_ids, str):
            raise ValueError(f"decode takes token ids, not the text {token_ids!r:.40}.")
        tokens = [token_ids] if isinstance(token_ids, int) else list(map(plain, token_ids))
        if tokens and not isinstance(tokens[0], int):
            return self.batch_decode(tokens, skip_special_tokens, clean_up_tokenization_spaces)
        text = self._tokenizer.decode(tokens, skip_special_tokens)
        if clean_up_tokenization_spaces is None:
            clean_up_tokenization_spaces = self._tokenizer.settings.get("clean_up_tokenization_spaces")
        # BPE keeps a text's own spaces, so it has none to clean up.
        if clean_up_tokenization_spaces and type(self._tokenizer.backend.model).__name__ != "BPE":
            text = text.replace(" ' ", "'")
            for ending in CLINGING:
                text = text.replace(f" {ending}", ending)
        return text

    def batch_decode(self, sequences: Any, *options: Any, **named: Any) -> list[str]:
        """With the arguments of `decode`."""
        return [self.decode(tokens, *options, **named) for tokens in plain(sequences)]

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        """A token that the vocabulary lacks becomes the unknown token's id, or None if there is no such token."""
        if not isinstance(tokens, str):
            return [self.convert_tokens_to_ids(token) for token in tokens]
        return self.unk_token_id if (found := self._tokenizer.token_id(tokens)) is None else found

    def convert_ids_to_tokens(self, ids: int | Iterable[int], skip_special_tokens: bool = False) -> Any:
        spell, listed = self._tokenizer.backend.id_to_token, plain(ids)
        if isinstance(listed, int):
            return spell(listed)
        skipped = set(self.all_special_ids if skip_special_tokens else ())
        return [spell(token) for token in map(int, listed) if token not in skipped]

    def convert_tokens_to_string(self, tokens: Sequence[str]) -> str:
        decoder = self._tokenizer.backend.decoder
        return str(decoder.decode(list(tokens))) if decoder else " ".join(tokens)

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        tools: list[dict[str, Any]] | None = None,
        documents: list[dict[str, str]] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        padding: bool | str = False,
        truncation: bool = False,
        max_length: int | None = None,
        return_tensors: str | None = None,
        return_dict: bool = False,
        return_assistant_tokens_mask: bool = False,
        tokenizer_kwargs: Mapping[str, Any] | None = None,
        **variables: Any,
    ) -> Any:
        """One conversation or a list. As in transformers 4, it gives the ids alone unless `return_dict` is set."""
        if any(map(callable, tools or ())):
            raise ValueError("Give each tool as a JSON schema. transformers.utils.get_json_schema makes one.")
        if return_assistant_tokens_mask:
            raise ValueError("return_assistant_tokens_mask is not supported. Use transformers' tokenizer for that.")
        conversations, is_batch = as_conversations(conversation)
        own = None if self.chat_template == self._template.source() else self.chat_template
        texts = [
            self._template.render(
                normalize(messages),
                tools=tools,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                variables=self.special_tokens_map | {"documents": documents} | variables,
                source=chat_template or own,
            )
            for messages in conversations
        ]
        text = texts if is_batch else texts[0]
        if not tokenize:
            return text
        options = {"padding": padding, "truncation": truncation, "max_length": max_length, **(tokenizer_kwargs or {})}
        encoded = self(text, add_special_tokens=False, return_tensors=return_tensors, **options)
        return encoded if return_dict else encoded["input_ids"]
