"""An engine that the caller steps."""

from collections.abc import Iterable, Mapping
from typing import Any

from firstlight.config.lora import LoRARequest
from firstlight.config.pooling_params import PoolingParams
from firstlight.config.sampling import SamplingParams
from firstlight.console import log
from firstlight.offline.answer import Answer
from firstlight.offline.base_engine import BaseEngine, one_answer
from firstlight.offline.configs import ModelConfig
from firstlight.offline.prompts import PromptType, as_ids
from firstlight.offline.stepper import Stepper
from firstlight.startup.start import Started


class LLMEngine(BaseEngine):
    """Make one with `from_engine_args`, or take `LLM.llm_engine`. Requests may be added between any two steps."""

    def __init__(self, started: Started) -> None:
        super().__init__(started)
        self._stepper = Stepper(started.engines)
        self._owed: list[Answer] = []  # whose last output has not been returned

    def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams | PoolingParams,
        arrival_time: float | None = None,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        trace_headers: Mapping[str, str] | None = None,
        priority: int = 0,
    ) -> str:
        """A wrong request raises RequestError. `arrival_time` and `trace_headers` are not used."""
        self._submit(
            [one_answer(self._started, request_id, prompt, params, lora_request, tokenization_kwargs, priority)]
        )
        return request_id

    def _submit(self, answers: list[Answer]) -> None:
        with self._stepper.guarded():
            for answer in answers:
                self._stepper.add(answer)
            self._owed += answers

    def step(self) -> list[Any]:
        """Run one step, and return an output for each request that has news.

        A request that fails ends with the finish reason "error", and its cause is logged.
        """
        with self._stepper.guarded():
            self._stepper.step()
            due = [answer for answer in self._owed if answer.is_due]
            self._owed = [answer for answer in self._owed if answer.unfinished]
            outputs = [answer.take() for answer in due]
        for answer in due:
            if answer.error:
                log.error("Request %r failed: %s", answer.request.id, answer.error)
        return [output for output in outputs if output]

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """They give no more outputs. It is no mistake if one has ended."""
        ids = as_ids(request_ids)
        with self._stepper.guarded():
            for answer in self._owed:
                if answer.request.id in ids:
                    self._stepper.abort(answer)
            self._owed = [answer for answer in self._owed if answer.request.id not in ids]

    def get_num_unfinished_requests(self) -> int:
        return len(self._owed)

    def has_unfinished_requests(self) -> bool:
        return bool(self._owed)

    def get_model_config(self) -> ModelConfig:
        return self.model_config

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """Later prompts find nothing that is cached now. Running requests go on, whatever the arguments."""
        with self._stepper.guarded():
            for engine in self._started.engines:
                engine.forget_prefixes()
        return True

    def add_lora(self, lora_request: LoRARequest) -> bool:
        return self._started.adapters.add(lora_request)

    def remove_lora(self, lora_id: int) -> bool:
        return self._started.adapters.remove(lora_id)

    def pin_lora(self, lora_id: int) -> bool:
        return self._started.adapters.pin(lora_id)

    def list_loras(self) -> set[int]:
        return self._started.adapters.ids()
