"""Generation for asyncio programs: each request is an async iterator, and all of them share the engine's steps."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from functools import partial
from typing import Any

from firstlight.config.lora import LoRARequest
from firstlight.config.pooling_params import PoolingParams
from firstlight.config.sampling import SamplingParams
from firstlight.errors import EngineError, RequestError
from firstlight.offline.answer import Answer
from firstlight.offline.base_engine import BaseEngine, one_answer
from firstlight.offline.configs import ModelConfig
from firstlight.offline.outputs import RequestOutput
from firstlight.offline.pooling_outputs import PoolingRequestOutput
from firstlight.offline.prompts import PromptType, as_ids
from firstlight.offline.relay import Relay
from firstlight.startup.start import Started
from firstlight.threads import on_release

PAUSE_MODES = ("abort", "wait", "keep")


class AsyncLLM(BaseEngine):
    """Make one with `from_engine_args`, inside an event loop or outside. Any number of loops may then use it."""

    def __init__(self, started: Started) -> None:
        super().__init__(started)
        self._relay = Relay(started.engines)
        self._close = on_release(self, self._relay.close)

    def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        lora_request: LoRARequest | None = None,
        *,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        trace_headers: Mapping[str, str] | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Outputs as `sampling_params.output_kind` asks: all so far, only what is new, or only the last.

        A slow reader gets fewer and larger outputs. Cancelling the task or closing the iterator aborts the request.
        A wrong request raises RequestError, and a stopped engine EngineError. `trace_headers` is not used.
        """
        if not isinstance(sampling_params, SamplingParams):
            raise RequestError("sampling_params must be firstlight's SamplingParams.", "sampling_params")
        details = prompt, sampling_params.clone(), lora_request, tokenization_kwargs, priority
        return self._outputs(request_id, partial(one_answer, self._started, request_id, *details))

    def encode(
        self,
        prompt: PromptType,
        pooling_params: PoolingParams,
        request_id: str,
        lora_request: LoRARequest | None = None,
        trace_headers: Mapping[str, str] | None = None,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[PoolingRequestOutput[Any], None]:
        """One output, with the vector of a model that pools. An aborted request has none."""
        if not isinstance(pooling_params, PoolingParams):
            raise RequestError("pooling_params must be firstlight's PoolingParams.", "pooling_params")
        details = prompt, pooling_params, lora_request, tokenization_kwargs, priority
        return self._outputs(request_id, partial(one_answer, self._started, request_id, *details))

    async def _outputs(self, request_id: str, prepare: Callable[[], Answer]) -> AsyncGenerator[Any, None]:
        relay = self._relay
        reader = relay.enter(request_id)
        try:
            relay.submit(reader, answer := await asyncio.to_thread(prepare))
            while True:
                with relay.lock:
                    if answer.error:
                        raise answer.error
                    if not (is_last := not answer.unfinished):
                        relay.check()
                    output = answer.take() if answer.is_due else None
                    reader.changed.clear()
                if output:
                    yield output
                if is_last:
                    return
                await reader.changed.wait()
        finally:
            relay.end(reader)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Each gives a last output, with the finish reason "abort". It is no mistake if one has ended."""
        self._relay.abort(as_ids(request_id))

    async def pause_generation(self, *, mode: str = "abort", clear_cache: bool = True) -> None:
        """New requests wait until `resume_generation`. Open ones are aborted, waited for, or kept where they are."""
        if mode not in PAUSE_MODES:
            raise RequestError(f"mode must be one of {', '.join(PAUSE_MODES)}.", "mode")
        await self._relay.pause(mode)
        if clear_cache:
            await self.reset_prefix_cache()

    async def resume_generation(self) -> None:
        await self._relay.resume()

    async def is_paused(self) -> bool:
        return self._relay.is_paused

    async def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """Later prompts find nothing that is cached now. Running requests go on, whatever the arguments."""
        await self._relay.on_engines(lambda engine, _: engine.forget_prefixes())
        return True

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        return await asyncio.to_thread(self._started.adapters.add, lora_request)

    async def remove_lora(self, lora_id: int) -> bool:
        return await asyncio.to_thread(self._started.adapters.remove, lora_id)

    async def pin_lora(self, lora_id: int) -> bool:
        return await asyncio.to_thread(self._started.adapters.pin, lora_id)

    async def list_loras(self) -> set[int]:
        return await asyncio.to_thread(self._started.adapters.ids)

    async def get_model_config(self) -> ModelConfig:
        return self.model_config

    async def check_health(self) -> None:
        """Raises EngineError if the engine has stopped."""
        self._relay.check()

    def get_num_unfinished_requests(self) -> int:
        return self._relay.open

    @property
    def is_running(self) -> bool:
        return self._relay.failure is None

    @property
    def errored(self) -> bool:
        return not self.is_running

    is_stopped = errored

    @property
    def dead_error(self) -> EngineError:
        return self._relay.failure or EngineError("The engine has stopped.")

    def shutdown(self, timeout: float | None = None) -> None:
        """Stop at the end of this step, and free the model. Open requests, and later ones, raise EngineError."""
        self._close()
        self._started.engines.clear()


AsyncLLMEngine = AsyncLLM
