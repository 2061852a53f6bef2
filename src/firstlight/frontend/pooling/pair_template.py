"""A query and a document laid out as one text, for a language model that reranks."""

import re
from dataclasses import dataclass
from typing import Any

from firstlight.config.pooling import Pooling
from firstlight.errors import RequestError
from firstlight.frontend import jinja
from firstlight.frontend.intake import Intake
from firstlight.frontend.pooling.options import InputOptions

QUERY, DOCUMENT = "\U000f0000query\U000f0000", "\U000f0000document\U000f0000"
TURN_START, TURN_END = "<|im_start|>", "<|im_end|>"
# The prompt on which Qwen3-Reranker was trained, from its model card.
QWEN_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
QWEN_FORMAT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


@dataclass(frozen=True)
class PairTemplate:
    source: str | None  # None for Qwen's format
    variables: dict[str, Any]
    instruction: str
    needs_special_tokens: bool  # templates written for vLLM leave them to the tokenizer; a checkpoint's own do not

    def render(self, query: str, document: str) -> str:
        if query.startswith(TURN_START):  # the caller has laid both out, as Qwen's own examples do
            return query + document
        if self.source is None:
            return QWEN_FORMAT.format(instruction=self.instruction or QWEN_INSTRUCTION, query=query, document=document)
        contents = {"system": self.instruction} if self.instruction else {}
        contents |= {"query": query, "document": document}
        messages = [{"role": role, "content": content} for role, content in contents.items()]
        try:
            return jinja.render(self.source, self.variables | {"messages": messages})
        except RequestError:
            raise
        except Exception as error:  # a template is a program, and fails as any can
            raise RequestError(f"The chat template refused a query and a document: {error}") from error

    def outline(self, query: str, document: str) -> tuple[str, str, str]:
        """The text with marks where the two go, and what goes there: their parts that truncation may shorten."""
        if not query.startswith(TURN_START):
            return self.render(QUERY, DOCUMENT), query, document
        end = document.rfind(TURN_END) if TURN_END in document else len(document)
        return QUERY + DOCUMENT + document[end:], query, document[:end]


def _names_both_roles(source: str) -> bool:
    return all(re.search(f"""["']{role}["']""", source) for role in ("query", "document"))


def pair_template(intake: Intake, pooling: Pooling, options: InputOptions, is_flag: bool) -> PairTemplate | None:
    """None where the tokenizer joins the pair. Many rerankers keep their base model's template, which is of no use."""
    stored = intake.template.source()
    source = options.chat_template or (stored if stored and (is_flag or _names_both_roles(stored)) else None)
    if source is None and not (pooling.answers and intake.tokenizer.token_id(TURN_START) is not None):
        return None
    given = options.chat_template_kwargs
    instruction = given.get("instruction") or given.get("instruct") or options.instruction(pooling)
    if not isinstance(instruction, str):
        raise RequestError("instruction must be a string.", "instruction")
    variables = intake.tokenizer.special_tokens | {"add_generation_prompt": pooling.answers != ()} | given
    template = PairTemplate(source, variables, instruction, is_flag or bool(options.chat_template))
    if not all(mark in template.render(QUERY, DOCUMENT) for mark in (QUERY, DOCUMENT)):
        roles = 'It must show the messages whose roles are "query" and "document".'
        raise RequestError(f"The chat template leaves out the query or the document. {roles}")
    return template
