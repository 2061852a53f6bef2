"""Gathers one request's deltas, and reports them in the way that its `output_kind` asks for."""

import time
from collections.abc import Callable
from typing import Any

from firstlight.config.lora import LoRARequest
from firstlight.config.sampling import RequestOutputKind
from firstlight.engine.delta import Delta
from firstlight.engine.stats import Timeline
from firstlight.frontend.request import Request
from firstlight.frontend.tokenizer import Tokenizer
from firstlight.offline.outputs import CompletionOutput, Logprob, RequestOutput, RequestStateStats, logprob_map


class Answer:
    """A request whose deltas are wanted only at its end. `report` makes its output from them, if it has one."""

    def __init__(self, request: Request, report: Callable[[list[Delta]], Any] = list) -> None:
        self.request, self._report = request, report
        self.deltas = [Delta(request, index) for index in range(request.params.n)]  # of each choice, merged
        self.unfinished = request.params.n
        self.error: Exception | None = None

    @property
    def is_due(self) -> bool:
        return not self.unfinished

    def put(self, delta: Delta) -> None:
        whole = self.deltas[delta.index]
        whole.extend(delta)
        whole.pooled, whole.timeline = delta.pooled, delta.timeline
        self.unfinished -= delta.finish_reason is not None
        self.error = self.error or delta.error

    def abort(self) -> None:
        """End the choices that have not ended, with what they have."""
        for whole in self.deltas:
            if whole.finish_reason is None:
                self.put(Delta(self.request, whole.index, cached_tokens=whole.cached_tokens, finish_reason="abort"))

    def take(self) -> Any:
        """None for a request that pools, and was ended before it had its vector."""
        return None if self.request.pools and self.deltas[0].pooled is None else self._report(self.deltas)


class TextAnswer(Answer):
    def __init__(
        self, request: Request, tokenizer: Tokenizer, kind: RequestOutputKind, lora_request: LoRARequest | None
    ) -> None:
        super().__init__(request)
        self._kind, self._lora_request = kind, lora_request
        self._tokenizer = tokenizer if request.params.detokenize else None
        self._changed: set[int] = set()
        self._reported = [(0, 0)] * len(self.deltas)  # characters and tokens, of each choice
        self._logprobs: list[list[dict[int, Logprob]]] = [[] for _ in self.deltas]
        self._sums = [0.0] * len(self.deltas)
        self._prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        self._seen = Timeline(request.arrived)  # until a choice ends, and brings the engine's own times
        self._epoch = time.time() - time.monotonic()

    @property
    def is_due(self) -> bool:
        return not self.unfinished or (bool(self._changed) and self._kind is not RequestOutputKind.FINAL_ONLY)

    def put(self, delta: Delta) -> None:
        super().put(delta)
        self._changed.add(delta.index)
        if delta.tokens:
            self._seen.last_token = time.monotonic()
            self._seen.first_token = self._seen.first_token or self._seen.last_token

    def take(self) -> RequestOutput:
        """Each output is the caller's to keep: later tokens do not change it."""
        is_delta, request = self._kind is RequestOutputKind.DELTA, self.request
        indices = sorted(self._changed) if is_delta else range(len(self.deltas))
        begun = next((whole for whole in self.deltas if whole.tokens or whole.finish_reason), self.deltas[0])
        is_first = self._prompt_logprobs is None
        if is_first and request.params.prompt_logprobs is not None:
            self._prompt_logprobs = [None, *(logprob_map(scored, self._tokenizer) for scored in begun.prompt_logprobs)]
        self._changed = set()
        return RequestOutput(
            request_id=request.id,
            prompt=request.prompt.text,
            prompt_token_ids=list(request.prompt.tokens),
            prompt_logprobs=self._prompt_logprobs if is_first or not is_delta else None,
            outputs=[self._choice(index, is_delta) for index in indices],
            finished=not self.unfinished,
            metrics=self._metrics(),
            num_cached_tokens=begun.cached_tokens,
            lora_request=self._lora_request,
        )

    def _choice(self, index: int, is_delta: bool) -> CompletionOutput:
        whole, logprobs = self.deltas[index], self._logprobs[index]
        characters, tokens = self._reported[index] if is_delta else (0, 0)
        self._reported[index] = len(whole.text), len(whole.tokens)
        new = whole.logprobs[len(logprobs) :]
        logprobs += [logprob_map(scored, self._tokenizer) for scored in new]
        self._sums[index] = sum((scored.logprob for scored in new), self._sums[index])
        asked = self.request.params.logprobs is not None or bool(logprobs)
        return CompletionOutput(
            index=index,
            text=whole.text[characters:],
            token_ids=whole.tokens[tokens:],
            cumulative_logprob=self._sums[index] if asked else None,
            logprobs=logprobs[tokens:] if asked else None,
            finish_reason=whole.finish_reason,
            stop_reason=whole.stop_reason,
            lora_request=self._lora_request,
        )

    def _metrics(self) -> RequestStateStats:
        ended, arrived = [whole.timeline for whole in self.deltas if whole.timeline], self.request.arrived
        timelines = ended if len(ended) == len(self.deltas) else [*ended, self._seen]
        scheduled = min((item.scheduled for item in ended), default=0)
        first = min((item.first_token for item in timelines if item.first_token), default=0)
        last = max(item.last_token for item in timelines)

        def wall(moment: float) -> float | None:
            return self._epoch + moment if moment else None

        return RequestStateStats(
            arrival_time=self._epoch + arrived,
            queued_ts=arrived,
            scheduled_ts=scheduled,
            first_token_ts=first,
            last_token_ts=last,
            first_token_latency=first - arrived if first else 0,
            num_generation_tokens=sum(len(whole.tokens) for whole in self.deltas),
            first_scheduled_time=wall(scheduled),
            first_token_time=wall(first),
            last_token_time=wall(last),
            finished_time=None if self.unfinished else wall(last or time.monotonic()),
            time_in_queue=scheduled - arrived if scheduled else None,
        )
