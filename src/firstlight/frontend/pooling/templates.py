"""Lays out a text, or a query and a document, with the template of a language model that embeds or reranks."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from firstlight.config.pooling import Pooling
from firstlight.errors import RequestError
from firstlight.frontend import jinja
from firstlight.frontend.intake import Intake
from firstlight.frontend.pooling.options import InputOptions

PLACEHOLDERS = ("\U000f0000first\U000f0000", "\U000f0000second\U000f0000")
ONE_TEXT, PAIR = ("user",), ("query", "document")  # the roles of their messages
TURN_START, TURN_END = "<|im_start|>", "<|im_end|>"
# The prompt on which Qwen3-Reranker was trained, from its model card.
QWEN_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
QWEN_FORMAT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {}\n<Query>: {}\n<Document>: {}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


@dataclass(frozen=True)
class InputTemplate:
    source: str | None  # None for Qwen3-Reranker's format
    roles: tuple[str, ...]
    variables: dict[str, Any]
    instruction: str  # the system message, if there is one
    has_content_parts: bool  # a message's content is a list of parts, not a string
    needs_special_tokens: bool  # templates written for vLLM leave them to the tokenizer; a checkpoint's own do not

    def render(self, texts: Sequence[str]) -> str:
        if self._is_laid_out(texts):
            return "".join(texts)
        if self.source is None:
            return QWEN_FORMAT.format(self.instruction or QWEN_INSTRUCTION, *texts)
        contents = {"system": self.instruction} if self.instruction else {}
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if self.has_content_parts else text}
            for role, text in (contents | dict(zip(self.roles, texts, strict=True))).items()
        ]
        try:
            return jinja.render(self.source, self.variables | {"messages": messages})
        except RequestError:
            raise
        except Exception as error:  # a template is a program, and fails as any can
            raise RequestError(f"The chat template refused the input: {error}") from error

    def outline(self, texts: Sequence[str]) -> tuple[str, Sequence[str]]:
        """The prompt with placeholders, and the texts that fill them. Truncation may shorten only the latter."""
        if not self._is_laid_out(texts):
            return self.render(PLACEHOLDERS[: len(texts)]), texts
        query, document = texts
        end = document.rfind(TURN_END) if TURN_END in document else len(document)
        return "".join(PLACEHOLDERS) + document[end:], (query, document[:end])

    def _is_laid_out(self, texts: Sequence[str]) -> bool:
        """Qwen's own examples have the client wrap the query and the document in the prompt."""
        return self.roles == PAIR and texts[0].startswith(TURN_START)


def _checked_template(
    intake: Intake, pooling: Pooling, options: InputOptions, source: str | None, roles: tuple[str, ...], is_given: bool
) -> InputTemplate:
    given, declared = options.chat_template_kwargs, pooling.message_format
    instruction = given.get("instruction") or given.get("instruct") or options.instruction(pooling)
    if not isinstance(instruction, str):
        raise RequestError("instruction must be a string.", "instruction")
    defaults = declared.variables if declared and not is_given else {"add_generation_prompt": pooling.answers != ()}
    has_content_parts = bool(declared and declared.has_content_parts and not is_given)
    variables = intake.tokenizer.special_tokens | defaults | given
    template = InputTemplate(source, roles, variables, instruction, has_content_parts, is_given)
    rendered = template.render(placeholders := PLACEHOLDERS[: len(roles)])
    if not all(placeholder in rendered for placeholder in placeholders):
        lacking = "the query or the document" if roles == PAIR else "the text"
        fix = f"Pass a --chat-template that shows the messages with the role {' or '.join(roles)}."
        raise RequestError(f"The chat template leaves out {lacking}. {fix}")
    return template


def text_template(intake: Intake, pooling: Pooling, options: InputOptions) -> InputTemplate | None:
    """None unless the sentence-transformers files say that each text is a user's message."""
    if not (pooling.task == "embed" and pooling.message_format):
        return None
    if not (source := intake.template.source()):
        raise RequestError("This model embeds texts in its chat template, which is missing. Pass --chat-template.")
    return _checked_template(intake, pooling, options, source, ONE_TEXT, False)


def pair_template(intake: Intake, pooling: Pooling, options: InputOptions, has_flag: bool) -> InputTemplate | None:
    """None where the tokenizer joins the pair. `has_flag` is whether --chat-template was passed."""
    stored = intake.template.source() or ""
    # Many rerankers still have their base model's chat template, which is not meant for pairs.
    is_for_pairs = has_flag or pooling.message_format or all(re.search(f"""["']{role}["']""", stored) for role in PAIR)
    source = options.chat_template or (stored if is_for_pairs else None) or None
    if source is None and not (pooling.answers and intake.tokenizer.token_id(TURN_START) is not None):
        return None
    return _checked_template(intake, pooling, options, source, PAIR, has_flag or bool(options.chat_template))
