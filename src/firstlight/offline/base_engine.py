"""What LLMEngine and AsyncLLM share: the start, what it decided, and the checking of requests."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any, TypeVar

from firstlight.config.lora import LoRARequest
from firstlight.config.pooling_params import PoolingParams
from firstlight.config.resolve import resolve
from firstlight.config.sampling import RequestOutputKind, SamplingParams
from firstlight.console import print_plainly_if_uncaught
from firstlight.errors import Cause, RequestError, StartError
from firstlight.frontend.pooling.tasks import require_generation
from firstlight.frontend.request import Prompt
from firstlight.offline.answer import Answer, TextAnswer
from firstlight.offline.configs import describe
from firstlight.offline.engine_args import FIELDS, EngineArgs, given
from firstlight.offline.metrics import Metric, read_metrics
from firstlight.offline.pooling import Job, encode
from firstlight.offline.prompts import PromptType, map_prompts, one_each, read_prompt
from firstlight.offline.tokenizer import ScriptTokenizer
from firstlight.startup.start import Started, start

AdapterChoice = LoRARequest | Sequence[LoRARequest | None] | None
Priorities = int | Sequence[int] | None
Kind = TypeVar("Kind", bound="BaseEngine")


def start_with(settings: Mapping[str, Any]) -> Started:
    # `LLM(**vars(args))` passes None for each flag that was not given.
    settings = {key: value for key, value in settings.items() if value is not None or key not in FIELDS}
    try:
        if not (resolved := resolve(settings, needs_model=False)).model:
            fix = 'pass a folder or a hub id: model="Qwen/Qwen3-0.6B", or --model if the script has that flag'
            raise StartError(Cause.BAD_ARGUMENT, "No model was named.", fix)
        return start(resolved)
    except StartError as error:
        if not settings.get("debug"):
            print_plainly_if_uncaught(error)
        raise


def with_adapters(started: Started, prompts: Sequence[Prompt], requests: Sequence[LoRARequest | None]) -> list[Prompt]:
    # By identity: LoRARequests with one name are equal, even if their paths differ.
    adapters = {key: started.adapters.resolve(item) for key, item in {id(item): item for item in requests}.items()}
    return [
        prompt if item is None else dataclasses.replace(prompt, adapter=adapters[id(item)])
        for prompt, item in zip(prompts, requests, strict=True)
    ]


def each_priority(started: Started, priority: Priorities, count: int) -> Sequence[int]:
    """As in vLLM, they count only under the priority policy."""
    priorities = one_each(0 if priority is None else priority, count, "priority")
    if not all(isinstance(item, Integral) for item in priorities):
        raise RequestError("priority must be a whole number, or a list of them.", "priority")
    return priorities if started.plan.settings.scheduling_policy == "priority" else [0] * count


def text_answers(
    started: Started,
    ids: Sequence[str],
    prompts: Sequence[Prompt],
    params: SamplingParams | Sequence[SamplingParams],
    lora_request: AdapterChoice,
    priority: Priorities,
    streams: bool,
) -> list[Answer]:
    """Checks every request, and submits none. Unless it `streams`, each reports only at its end."""
    intake, count = started.intake, len(prompts)
    each_params, adapters = one_each(params, count, "sampling_params"), one_each(lora_request, count, "lora_request")
    if not all(isinstance(item, SamplingParams) for item in each_params):
        raise RequestError("sampling_params must be firstlight's SamplingParams, or a list of them.", "sampling_params")
    patterns = {
        key: intake.pattern(item, intake.compile_structure(item.structured_outputs))
        for key, item in {id(item): item for item in each_params}.items()
    }

    def answer(request_id: str, prompt: Prompt, own: SamplingParams, adapter: LoRARequest | None, level: int) -> Answer:
        request = intake.request(request_id, prompt, patterns[id(own)], level)
        request.stream = streams  # also for FINAL_ONLY, so that an abort has the tokens so far
        kind = request.params.output_kind if streams else RequestOutputKind.FINAL_ONLY
        return TextAnswer(request, intake.tokenizer, kind, adapter)

    prompts = with_adapters(started, prompts, adapters)
    return map_prompts(answer, ids, prompts, each_params, adapters, each_priority(started, priority, count))


def complete_job(
    started: Started, job: Job[Any], ids: Sequence[str], lora_request: AdapterChoice, priority: Priorities
) -> None:
    """Give the requests of a call that pools their ids, adapters and priorities."""
    adapters = one_each(lora_request, len(ids), "lora_request")
    prompts = with_adapters(started, [request.prompt for request in job.requests], adapters)
    priorities = each_priority(started, priority, len(ids))
    for place, request in enumerate(job.requests):
        request.id, request.prompt, request.priority = ids[place], prompts[place], priorities[place]


def one_answer(
    started: Started,
    request_id: str,
    prompt: PromptType,
    params: SamplingParams | PoolingParams,
    lora_request: LoRARequest | None,
    tokenization_kwargs: Mapping[str, Any] | None,
    priority: int,
) -> Answer:
    intake = started.intake
    if isinstance(params, PoolingParams):
        job = encode(intake, [prompt], params, tokenization_kwargs)
        complete_job(started, job, [request_id], [lora_request], [priority])
        return Answer(job.requests[0], lambda deltas: job.finish(deltas)[0])
    require_generation(intake.pooling)
    prompts = [read_prompt(intake, prompt, tokenization_kwargs)]
    return text_answers(started, [request_id], prompts, [params], [lora_request], [priority], streams=True)[0]


class BaseEngine:
    def __init__(self, started: Started) -> None:
        if not isinstance(started, Started):
            raise TypeError(f"Make one with {type(self).__name__}.from_engine_args(EngineArgs(model=...)).")
        self._started, self.vllm_config = started, describe(started)
        self.model_config, self.cache_config = self.vllm_config.model_config, self.vllm_config.cache_config
        self.parallel_config = self.vllm_config.parallel_config
        self.scheduler_config = self.vllm_config.scheduler_config

    @classmethod
    def from_engine_args(
        cls: type[Kind],
        engine_args: EngineArgs,
        start_engine_loop: bool = True,
        usage_context: object = None,
        stat_loggers: object = None,
        enable_multiprocessing: bool = False,
    ) -> Kind:
        """Load the model. The other arguments are vLLM's: they change no result, but for `stat_loggers`."""
        if not isinstance(engine_args, EngineArgs):
            raise TypeError(f"from_engine_args takes firstlight's EngineArgs, not {type(engine_args).__name__}.")
        if stat_loggers:
            raise RequestError("firstlight calls no stat_loggers. Read get_metrics() instead.", "stat_loggers")
        return cls(start_with(given(engine_args)))

    @cached_property
    def tokenizer(self) -> ScriptTokenizer:
        intake = self._started.intake
        return ScriptTokenizer(intake.tokenizer, intake.template, self.model_config.tokenizer)

    def get_tokenizer(self) -> ScriptTokenizer:
        """An object that works as transformers' tokenizer does. Changes to it do not reach the engine."""
        return self.tokenizer

    def get_metrics(self) -> list[Metric]:
        """What a server would show at /metrics."""
        return list(read_metrics(self.model_config.served_model_name, self._started.engines))
