"""The half of LLM that runs requests to their ends, with the methods for models that pool."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from firstlight.config.pooling_params import PoolingParams
from firstlight.console import progress
from firstlight.engine.delta import Delta
from firstlight.frontend.request import Request
from firstlight.offline import pooling
from firstlight.offline.answer import Answer
from firstlight.offline.base_engine import AdapterChoice, complete_job
from firstlight.offline.llm_engine import LLMEngine
from firstlight.offline.pooling import Job, Keywords, Params
from firstlight.offline.pooling_outputs import (
    ClassificationRequestOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
    ScoringRequestOutput,
)
from firstlight.startup.start import Started

Bar = bool | Callable[..., Any]  # or something that makes one, as tqdm does
Output = TypeVar("Output")


@contextlib.contextmanager
def bar(use_tqdm: Bar, title: str, total: int, unit: str) -> Iterator[Callable[[int], object]]:
    if callable(use_tqdm):
        with contextlib.closing(use_tqdm(total=total, desc=title)) as own:
            yield own.update
    else:
        with progress(title, total, unit) if use_tqdm else contextlib.nullcontext(int) as advance:
            yield advance


def _keywords(tokenization_kwargs: Keywords, keep: int | None) -> Keywords:
    """`truncate_prompt_tokens` was a keyword of its own in older releases of vLLM."""
    return tokenization_kwargs if keep is None else {"truncate_prompt_tokens": keep, **(tokenization_kwargs or {})}


class PoolingLLM:
    def __init__(self, started: Started) -> None:
        self._started, self._ids = started, itertools.count()
        self._plan, self._intake, self._engines = started.plan, started.intake, started.engines
        self.llm_engine = LLMEngine(started)
        self.model_config = self.llm_engine.model_config

    def embed(
        self,
        prompts: Any,
        *,
        use_tqdm: Bar = True,
        pooling_params: Params = None,
        lora_request: AdapterChoice = None,
        tokenization_kwargs: Keywords = None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """A vector for each prompt, in `outputs.embedding`."""
        keywords = _keywords(tokenization_kwargs, truncate_prompt_tokens)
        return self._pool(pooling.embed(self._intake, prompts, pooling_params, keywords), lora_request, use_tqdm)

    def classify(
        self,
        prompts: Any,
        *,
        use_tqdm: Bar = True,
        pooling_params: Params = None,
        lora_request: AdapterChoice = None,
        tokenization_kwargs: Keywords = None,
    ) -> list[ClassificationRequestOutput]:
        """The probability of each label for each prompt, in `outputs.probs`."""
        job = pooling.classify(self._intake, prompts, pooling_params, tokenization_kwargs)
        return self._pool(job, lora_request, use_tqdm)

    def score(
        self,
        data_1: Any,
        data_2: Any,
        /,
        *,
        use_tqdm: Bar = True,
        pooling_params: PoolingParams | None = None,
        lora_request: AdapterChoice = None,
        tokenization_kwargs: Keywords = None,
        chat_template: str | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[ScoringRequestOutput]:
        """How well each document suits its query, in `outputs.score`: one query for all, or one for each."""
        keywords = _keywords(tokenization_kwargs, truncate_prompt_tokens)
        job = pooling.score(self._intake, self._plan.settings, data_1, data_2, pooling_params, keywords, chat_template)
        return self._pool(job, lora_request, use_tqdm)

    def encode(
        self,
        prompts: Any,
        pooling_params: Params = None,
        *,
        use_tqdm: Bar = True,
        lora_request: AdapterChoice = None,
        pooling_task: str | None = None,
        tokenization_kwargs: Keywords = None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """What `embed` or `classify` would give, as a NumPy array in `outputs.data`."""
        keywords = _keywords(tokenization_kwargs, truncate_prompt_tokens)
        job = pooling.encode(self._intake, prompts, pooling_params, keywords, pooling_task)
        return self._pool(job, lora_request, use_tqdm)

    def _pool(self, job: Job[Output], lora_request: AdapterChoice, use_tqdm: Bar) -> list[Output]:
        complete_job(self._started, job, [str(next(self._ids)) for _ in job.requests], lora_request, None)
        return job.finish(delta for (delta,) in self._finish(job.requests, use_tqdm))

    def _wait_for(self, answers: list[Answer], use_tqdm: Bar) -> list[Answer]:
        with bar(use_tqdm, "Processed prompts", len(answers), "prompt") as advance:
            self.llm_engine._stepper.finish(answers, advance)
        return answers

    def _finish(self, requests: list[Request], use_tqdm: Bar) -> list[list[Delta]]:
        return [answer.deltas for answer in self._wait_for([*map(Answer, requests)], use_tqdm)]
