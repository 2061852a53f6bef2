"""What the server and LLM share: inputs become prompts and requests, and pairs become scores."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from firstlight.config.sampling import SamplingParams
from firstlight.config.settings import Settings
from firstlight.errors import RequestError
from firstlight.frontend.intake import Intake
from firstlight.frontend.pooling.options import QUERY_TYPES, InputOptions
from firstlight.frontend.pooling.prompts import PromptMaker
from firstlight.frontend.pooling.results import Postprocessor, unit
from firstlight.frontend.pooling.templates import pair_template
from firstlight.frontend.request import Prompt, Request
from firstlight.ir.floats import Array

NO_SAMPLING = SamplingParams()


@dataclass(frozen=True)
class Conversation:
    messages: Any


Input = str | Sequence[int] | Conversation


def pooling_request(request_id: str, prompt: Prompt, priority: int = 0) -> Request:
    return Request(request_id, prompt, NO_SAMPLING, 0, pools=True, priority=priority)


def input_prompts(maker: PromptMaker, inputs: Sequence[Input], index: int = 0) -> Iterator[Prompt]:
    """Runs of texts are tokenized together. Errors number the inputs from `index`."""
    for is_text, run in itertools.groupby(inputs, lambda item: isinstance(item, str)):
        items: list[Any] = list(run)
        if is_text:
            yield from maker.texts(items, first_index=index)
        else:
            for place, item in enumerate(items, index):
                is_chat = isinstance(item, Conversation)
                yield maker.conversation(item.messages, place) if is_chat else maker.token_ids(item, place)
        index += len(items)


def text_of(item: Any, where: str) -> str:
    """A query or a document: text, or an object with it, as Cohere's, Jina's and vLLM's clients send."""
    if isinstance(item, Mapping):
        parts = item.get("content")
        if isinstance(parts, list) and all(isinstance(part, Mapping) and "text" in part for part in parts):
            item = "\n".join(text_of(part["text"], where) for part in parts)
        elif not any(item.get(key) for key in ("image", "image_url", "multi_modal_data")):
            item = item.get("text", item.get("prompt", item if isinstance(parts, list) else parts))
    if not isinstance(item, str):
        pictures = " This model takes no pictures." if isinstance(item, Mapping) else ""
        problem = f"{where} must be a string, or an object with one as its text.{pictures}"
        raise RequestError(problem, where.partition("[")[0])
    return item


class Scoring:
    """Scores pairs: with a reranker's one output, or by the cosine of two embeddings."""

    def __init__(self, queries: Sequence[str], documents: Sequence[str], postprocess: Postprocessor) -> None:
        if not queries or not documents:
            raise RequestError("There must be at least one query and one document.", "documents")
        if len(queries) not in (1, len(documents)):
            counts = f"There are {len(queries)} queries and {len(documents)} documents"
            raise RequestError(f"{counts}. Send one query, or one for each document.", "queries")
        self._queries, self._documents, self._postprocess = queries, documents, postprocess
        # An embedding model gets a prompt for each query, before those of the documents.
        self._embedded_queries = len(queries) if postprocess.pooling.task == "embed" else 0

    def prompts(self, intake: Intake, settings: Settings, options: InputOptions) -> Iterator[Prompt]:
        pooling, queries, documents = self._postprocess.pooling, self._queries, self._documents
        maker = PromptMaker(intake, pooling, options, "documents")
        has_flag = bool(settings.chat_template)
        if not self._embedded_queries and (template := pair_template(intake, pooling, options, has_flag)):
            limits = options.max_tokens_per_query, options.max_tokens_per_doc
            pairs = enumerate(zip(itertools.cycle(queries), documents))
            return (maker.laid_out(template, pair, limits, index) for index, pair in pairs)
        if options.chat_template or any(options.chat_template_kwargs.values()):
            name = next(iter(options.chat_template_kwargs), "chat_template")
            raise RequestError(f"This model scores without a template, so it has no place for {name:.60}.", name[:60])
        if not self._embedded_queries:
            return maker.pairs(queries, documents)
        asked = PromptMaker(intake, pooling, options, "queries").texts(queries, options.max_tokens_per_query)
        if options.prompt_name in QUERY_TYPES:  # its instruction would spoil the documents' vectors
            maker = PromptMaker(intake, pooling, dataclasses.replace(options, prompt_name="document"), "documents")
        return itertools.chain(asked, maker.texts(documents, options.max_tokens_per_doc))

    def sources(self) -> Iterable[tuple[int, ...]]:
        """For each score, the places of the prompts that it comes from."""
        first = self._embedded_queries
        return ((index % first, first + index) if first else (index,) for index in range(len(self._documents)))

    def scores(self, vectors: Array) -> Array:
        """`vectors` has a row for each prompt."""
        if not (first := self._embedded_queries):
            return self._postprocess(vectors)[:, 0]
        units = unit(self._postprocess(vectors))
        cosines: Array = np.clip((units[:first] * units[first:]).sum(axis=1), -1, 1)
        return cosines
