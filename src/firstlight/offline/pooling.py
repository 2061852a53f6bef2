"""The arguments of LLM's `embed`, `classify`, `score` and `encode` become requests, and their deltas become outputs."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Generic, TypeVar

import numpy as np

from firstlight.config.pooling import Pooling
from firstlight.config.pooling_params import PoolingParams
from firstlight.config.settings import Settings
from firstlight.engine.delta import Delta
from firstlight.errors import RequestError
from firstlight.frontend.intake import Intake
from firstlight.frontend.pooling.call import Input, Scoring, input_prompts, pooling_request, text_of
from firstlight.frontend.pooling.options import InputOptions
from firstlight.frontend.pooling.prompts import PromptMaker
from firstlight.frontend.pooling.results import Postprocessor
from firstlight.frontend.pooling.tasks import require_task
from firstlight.frontend.request import Request
from firstlight.ir.floats import Array
from firstlight.offline.pooling_outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)

Params = PoolingParams | Sequence[PoolingParams] | None
Keywords = Mapping[str, Any] | None
Answer = TypeVar("Answer")
PROMPT_KEYS = ("prompt", "prompt_token_ids", "cache_salt")
TOKENIZATION_KEYS = ("truncate_prompt_tokens", "truncation_side", "add_special_tokens", "truncation", "max_length")
EXTRA_KEYS = ("max_tokens_per_query", "max_tokens_per_doc", "chat_template_kwargs")


@dataclass
class Job(Generic[Answer]):
    """The caller names the requests and runs them. A cosine takes two, so there may be fewer outputs."""

    requests: list[Request]
    outputs: Callable[[list[Delta]], list[Answer]]  # from deltas in the requests' order

    def finish(self, deltas: Iterable[Delta]) -> list[Answer]:
        found = {delta.request: delta for delta in deltas}
        return self.outputs([found[request] for request in self.requests])


def _known(given: Keywords, keys: Sequence[str], name: str) -> dict[str, Any]:
    own = {key: value for key, value in (given or {}).items() if value is not None}
    if unknown := [key for key in own if key not in keys]:
        raise RequestError(f"{name} has the key {unknown[0]!r}; the known ones are {', '.join(keys)}.", name)
    return own


def _options(params: PoolingParams, keywords: Keywords, extra_keys: Sequence[str] = ()) -> InputOptions:
    given = _known(keywords, TOKENIZATION_KEYS, "tokenization_kwargs")
    # transformers' spelling, in which a length alone asks for truncation too.
    strategy, most = given.pop("truncation", "max_length" in given), given.pop("max_length", -1)
    if strategy not in (True, False, "longest_first", "do_not_truncate"):
        message = f"truncation={strategy!r} is not supported. Pass True, or max_tokens_per_doc in extra_kwargs."
        raise RequestError(message, "tokenization_kwargs")
    keep = most if strategy in (True, "longest_first") else params.truncate_prompt_tokens
    if params.extra_kwargs and not extra_keys:
        raise RequestError("extra_kwargs is for LLM.score.", "extra_kwargs")
    given |= _known(params.extra_kwargs, extra_keys, "extra_kwargs")
    given.setdefault("truncate_prompt_tokens", keep)
    return InputOptions(prompt_name=params.prompt_name, **given)


def _postprocessor(pooling: Pooling, params: PoolingParams) -> Postprocessor:
    if not isinstance(params, PoolingParams):
        raise RequestError("pooling_params must be firstlight's PoolingParams.", "pooling_params")
    require_task(pooling, params.task)
    older = params.normalize if pooling.task == "embed" else params.activation
    return Postprocessor(pooling, params.dimensions, older if params.use_activation is None else params.use_activation)


def _listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, (str, Mapping)) or not isinstance(given, Iterable) else list(given)


def _input(item: Any) -> tuple[Input, str]:
    fields = _known(item, PROMPT_KEYS, "A prompt") if isinstance(item, Mapping) else {"prompt": item}
    content = fields.get("prompt_token_ids", fields.get("prompt"))
    if not isinstance(content, Iterable) or isinstance(content, (bytes, Mapping)):
        raise RequestError(f"A prompt must be text or a list of token ids, not {content!r:.40}.", "prompt")
    if not isinstance(salt := fields.get("cache_salt", ""), str):
        raise RequestError("cache_salt must be a string.", "cache_salt")
    return content if isinstance(content, str) else list(content), salt


def _vectors(
    intake: Intake,
    task: str | None,
    prompts: Any,
    params: Params,
    keywords: Keywords,
    kind: Callable[..., Answer],
    content: Callable[[Array], object],
) -> Job[Answer]:
    pooling, items = require_task(intake.pooling, task), _listed(prompts)
    inputs = [_input(item) for item in ([items] if items and isinstance(items[0], Integral) else items)]
    each = params if isinstance(params, Sequence) else [params or PoolingParams()] * len(inputs)
    if len(each) != len(inputs):
        raise RequestError(f"There are {len(inputs)} prompts but {len(each)} pooling_params.", "pooling_params")
    requests: list[Request] = []
    postprocessors: list[Postprocessor] = []
    for own, run in itertools.groupby(each):
        start, count = len(requests), len(list(run))
        postprocessors += [_postprocessor(pooling, own)] * count
        maker = PromptMaker(intake, pooling, _options(own, keywords), "prompts")
        contents, salts = zip(*inputs[start : start + count], strict=True)
        for prompt, salt in zip(input_prompts(maker, contents, start), salts, strict=True):
            requests.append(pooling_request("", dataclasses.replace(prompt, cache_salt=salt) if salt else prompt))

    def output(delta: Delta, postprocess: Postprocessor) -> Answer:
        vector = postprocess(np.asarray(delta.pooled))
        return kind(delta.request.id, content(vector), delta.request.prompt.tokens, delta.cached_tokens)

    return Job(requests, lambda deltas: list(map(output, deltas, postprocessors)))


def encode(
    intake: Intake, prompts: Any, params: Params = None, keywords: Keywords = None, task: str | None = None
) -> Job[PoolingRequestOutput[PoolingOutput]]:
    def content(vector: Array) -> PoolingOutput:
        return PoolingOutput(vector.astype(np.float32))

    return _vectors(intake, task, prompts, params, keywords, PoolingRequestOutput, content)


def embed(
    intake: Intake, prompts: Any, params: Params = None, keywords: Keywords = None
) -> Job[EmbeddingRequestOutput]:
    def content(vector: Array) -> EmbeddingOutput:
        return EmbeddingOutput(vector.tolist())

    return _vectors(intake, "embed", prompts, params, keywords, EmbeddingRequestOutput, content)


def classify(
    intake: Intake, prompts: Any, params: Params = None, keywords: Keywords = None
) -> Job[ClassificationRequestOutput]:
    def content(vector: Array) -> ClassificationOutput:
        return ClassificationOutput(vector.tolist())

    return _vectors(intake, "classify", prompts, params, keywords, ClassificationRequestOutput, content)


def score(
    intake: Intake,
    settings: Settings,
    queries: Any,
    documents: Any,
    params: PoolingParams | None = None,
    keywords: Keywords = None,
    chat_template: str | None = None,
) -> Job[ScoringRequestOutput]:
    params = params or PoolingParams()
    postprocess = _postprocessor(require_task(intake.pooling, "score"), params)
    scoring = Scoring(
        [text_of(item, f"queries[{index}]") for index, item in enumerate(_listed(queries))],
        [text_of(item, f"documents[{index}]") for index, item in enumerate(_listed(documents))],
        postprocess,
    )
    options = dataclasses.replace(_options(params, keywords, EXTRA_KEYS), chat_template=chat_template)

    def output(value: float, sources: list[Delta]) -> ScoringRequestOutput:
        tokens = [token for delta in sources for token in delta.request.prompt.tokens]
        cached = sum(delta.cached_tokens for delta in sources)
        return ScoringRequestOutput(sources[-1].request.id, ScoringOutput(value), tokens, cached)

    def outputs(deltas: list[Delta]) -> list[ScoringRequestOutput]:
        scores = scoring.scores(np.array([delta.pooled for delta in deltas])).tolist()
        return list(map(output, scores, ([deltas[place] for place in places] for places in scoring.sources())))

    return Job([pooling_request("", prompt) for prompt in scoring.prompts(intake, settings, options)], outputs)
