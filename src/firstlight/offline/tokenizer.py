"""The part of transformers' tokenizer interface that scripts use around LLM."""

from collections.abc import Iterable
from typing import Any

from firstlight.frontend.intake import Intake
from firstlight.frontend.messages import normalize


class ScriptTokenizer:
    def __init__(self, intake: Intake) -> None:
        self._tokenizer, self._template = intake.tokenizer, intake.template
        named = self._tokenizer.special_tokens
        self.bos_token, self.eos_token, self.pad_token = (named.get(f"{name}_token") for name in ("bos", "eos", "pad"))
        self.bos_token_id = self._tokenizer.token_id(self.bos_token)
        self.eos_token_id = self._tokenizer.token_id(self.eos_token)
        self.pad_token_id = self._tokenizer.token_id(self.pad_token)
        self.chat_template = self._template.source()

    def __len__(self) -> int:
        return int(self._tokenizer.backend.get_vocab_size())

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens)

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        return self._tokenizer.decode([token_ids] if isinstance(token_ids, int) else token_ids, skip_special_tokens)

    def convert_tokens_to_ids(self, tokens: str | list[str]) -> int | list[int | None] | None:
        find = self._tokenizer.token_id
        return find(tokens) if isinstance(tokens, str) else [find(token) for token in tokens]

    def apply_chat_template(
        self,
        conversation: list[dict[str, Any]],
        *,
        tools: list[dict[str, Any]] | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        **variables: Any,
    ) -> str | list[int]:
        text = self._template.render(
            normalize(conversation),
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            variables=variables,
        )
        return self.encode(text, add_special_tokens=False) if tokenize else text
