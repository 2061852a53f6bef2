"""Generation inside the caller's own process, with vLLM's interface."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from firstlight.config.sampling import BeamSearchParams, SamplingParams
from firstlight.engine.beams import BeamSearch, beam_request
from firstlight.errors import RequestError
from firstlight.frontend.pooling.tasks import require_generation
from firstlight.frontend.request import Prompt
from firstlight.offline.answer import Answer
from firstlight.offline.base_engine import (
    AdapterChoice,
    Priorities,
    each_priority,
    start_with,
    text_answers,
    with_adapters,
)
from firstlight.offline.engine_args import EngineArgs, given
from firstlight.offline.metrics import Metric
from firstlight.offline.outputs import BeamSearchOutput, RequestOutput, beam_sequence
from firstlight.offline.pooling_llm import Bar, PoolingLLM, bar
from firstlight.offline.prompts import (
    PromptType,
    as_conversations,
    as_list,
    map_prompts,
    one_each,
    read_prompt,
    refuse_processor_settings,
    tokenization,
)
from firstlight.offline.tokenizer import ScriptTokenizer

Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM(PoolingLLM):
    """Loads a model and generates from it.

    `model` is a checkpoint's folder or a hub id. The keywords are the flags of `firstlight serve`, with underscores.
    A start that cannot work raises StartError, which names the cause and the fix.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        super().__init__(start_with({"model": model, **settings}))

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> "LLM":
        return cls(**{"model": engine_args.model} | given(engine_args))

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType] | None = None,
        sampling_params: Params = None,
        *,
        prompt_token_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        use_tqdm: Bar = True,
        lora_request: AdapterChoice = None,
        priority: Priorities = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Continue each prompt: text, token ids, or a dict with "prompt" or "prompt_token_ids".

        A dict's "multi_modal_data" is {"image": a picture or a list}, with one <|image_pad|> in the prompt for each.
        `sampling_params`, `lora_request` and `priority` are each one for all prompts, or a list with one for each.
        `prompt_token_ids` is how older releases of vLLM took token ids.

        Returns a list in the prompts' order. Every prompt is checked before any runs.
        """
        if (prompts is None) == (prompt_token_ids is None):
            raise RequestError("Pass either prompts or prompt_token_ids.", "prompt")
        prompts = prompt_token_ids if prompts is None else prompts
        refuse_processor_settings(mm_processor_kwargs)
        answers = self._answers(self._prompts(prompts, tokenization_kwargs), sampling_params, lora_request, priority)
        return [answer.take() for answer in self._wait_for(answers, use_tqdm)]

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: Bar = True,
        lora_request: AdapterChoice = None,
        chat_template: str | None = None,
        *,
        priority: Priorities = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list, through the model's chat template.

        `chat_template_content_format` is not needed: content goes to the template in the form that it reads.
        """
        require_generation(self._intake.pooling)
        refuse_processor_settings(mm_processor_kwargs)
        if chat_template and "{" not in self._intake.template.named(chat_template):
            message = f"chat_template is {chat_template!r:.80}, which is no Jinja template. Pass a file's text."
            raise RequestError(message, "chat_template")
        render = partial(
            self._intake.chat_prompt,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            variables=chat_template_kwargs,
            source=chat_template,
            **tokenization(tokenization_kwargs),
        )
        prompts = map_prompts(render, as_conversations(messages)[0])
        answers = self._answers(prompts, sampling_params, lora_request, priority)
        return [answer.take() for answer in self._wait_for(answers, use_tqdm)]

    def beam_search(
        self,
        prompts: PromptType | Sequence[PromptType],
        params: BeamSearchParams,
        lora_request: AdapterChoice = None,
        use_tqdm: Bar = False,
        concurrency_limit: int | None = None,
        priority: Priorities = None,
    ) -> list[BeamSearchOutput]:
        """The best continuations of each prompt. At most `concurrency_limit` prompts are searched at once."""
        if not isinstance(params, BeamSearchParams):
            raise RequestError("params must be firstlight's BeamSearchParams.", "params")
        if concurrency_limit is not None and concurrency_limit < 1:
            raise RequestError("concurrency_limit must be at least 1.", "concurrency_limit")
        plain = self._prompts(prompts)
        adapters = one_each(lora_request, len(plain), "lora_request")
        rows = zip(
            with_adapters(self._started, plain, adapters),
            each_priority(self._started, priority, len(plain)),
            strict=True,
        )
        searches = [
            BeamSearch(beam_request(self._intake, str(next(self._ids)), prompt, params, own)) for prompt, own in rows
        ]
        with bar(use_tqdm, "Beam search", len(searches), "prompt") as advance:
            for start in range(0, len(searches), width := concurrency_limit or len(searches) or 1):
                self._search(searches[start : start + width], advance)
        tokenizer = self._intake.tokenizer
        return [
            BeamSearchOutput([beam_sequence(beam, tokenizer, adapter) for beam in search.results()])
            for search, adapter in zip(searches, adapters, strict=True)
        ]

    def enqueue(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: Params = None,
        lora_request: AdapterChoice = None,
        priority: Priorities = None,
        use_tqdm: Bar = True,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[str]:
        """The first half of `generate`: check the prompts and queue them. Returns their request ids."""
        answers = self._answers(self._prompts(prompts, tokenization_kwargs), sampling_params, lora_request, priority)
        self.llm_engine._submit(answers)
        return [answer.request.id for answer in answers]

    def wait_for_completion(self, *, use_tqdm: Bar = True) -> list[Any]:
        """The second half: run all that is queued, and return the outputs in the order of their arrival."""
        answers, self.llm_engine._owed = self.llm_engine._owed, []
        return [answer.take() for answer in self._wait_for(answers, use_tqdm)]

    def get_default_sampling_params(self) -> SamplingParams:
        """The defaults of the model's generation_config.json, which apply when no SamplingParams is given."""
        return SamplingParams(**self._intake.defaults)

    def get_tokenizer(self) -> ScriptTokenizer:
        """An object that works as transformers' tokenizer does. Changes to it do not reach the engine."""
        return self.llm_engine.get_tokenizer()

    def get_metrics(self) -> list[Metric]:
        """What a server would show at /metrics."""
        return self.llm_engine.get_metrics()

    def get_world_size(self, include_dp: bool = True) -> int:
        return self.llm_engine.parallel_config.world_size * (len(self._engines) if include_dp else 1)

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        return self.llm_engine.reset_prefix_cache()

    def _prompts(self, prompts: Any, tokenization_kwargs: Mapping[str, Any] | None = None) -> list[Prompt]:
        require_generation(self._intake.pooling)
        return map_prompts(lambda item: read_prompt(self._intake, item, tokenization_kwargs), as_list(prompts))

    def _answers(
        self, prompts: list[Prompt], params: Params, lora_request: AdapterChoice, priority: Priorities
    ) -> list[Answer]:
        ids = [str(next(self._ids)) for _ in prompts]
        params = self.get_default_sampling_params() if params is None else params
        return text_answers(self._started, ids, prompts, params, lora_request, priority, streams=False)

    def _search(self, searches: list[BeamSearch], advance: Callable[[int], object]) -> None:
        while searches:
            rounds = {search: requests for search in searches if (requests := search.next_requests())}
            advance(len(searches) - len(rounds))
            ended = iter(self._finish([request for own in rounds.values() for request in own], use_tqdm=False))
            for search, requests in rounds.items():
                search.absorb([delta for _ in requests for delta in next(ended)])
            searches = list(rounds)
