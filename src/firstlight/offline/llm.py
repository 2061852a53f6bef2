"""Generation inside the caller's own process, with vLLM's interface."""

import contextlib
import dataclasses
import itertools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeVar

from firstlight.config.resolve import resolve
from firstlight.config.sampling import SamplingParams
from firstlight.console import print_plainly_if_uncaught, progress
from firstlight.engine.delta import Delta
from firstlight.engine.routing import Router
from firstlight.errors import RequestError, StartError
from firstlight.frontend.request import Prompt, Request
from firstlight.offline.outputs import RequestOutput, request_output
from firstlight.offline.tokenizer import ScriptTokenizer
from firstlight.startup.start import start

PromptInput = str | Sequence[int] | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
PROMPT_KEYS = ("prompt", "prompt_token_ids", "cache_salt", "multi_modal_data")
Item = TypeVar("Item")


def _one_each(given: Item | Sequence[Item], count: int, name: str) -> Sequence[Item]:
    if not isinstance(given, Sequence):
        return [given] * count
    if len(given) != count:
        raise RequestError(f"There are {count} prompts but {len(given)} entries in {name}.", name)
    return given


def _refuse_adapter(lora_request: object) -> None:
    if lora_request is not None:
        raise RequestError("firstlight has no LoRA support: merge the adapter into the checkpoint.", "lora_request")


def _pictures(data: object) -> Sequence[object]:
    if not isinstance(data, Mapping) or any(key != "image" and value is not None for key, value in data.items()):
        raise RequestError('multi_modal_data takes {"image": ...} alone. firstlight takes no video or audio.', "prompt")
    pictures = data.get("image")
    return [] if pictures is None else pictures if isinstance(pictures, (list, tuple)) else [pictures]


class LLM:
    """Loads a model and generates from it.

    `model` is a checkpoint's folder or a hub id. The keywords are the flags of `firstlight serve`, with underscores.
    A start that cannot work raises StartError, which names the cause and the fix.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        try:
            started = start(resolve({"model": model, **settings}))
        except StartError as error:
            if not settings.get("debug"):
                print_plainly_if_uncaught(error)
            raise
        self._plan, self._intake, self._engines = started.plan, started.intake, started.engines
        self._ids = itertools.count()
        self._lock = threading.Lock()

    def generate(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: None = None,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Continue each prompt: text, token ids, or a dict with "prompt" or "prompt_token_ids".

        A dict's "multi_modal_data" is {"image": a picture or a list}, with one <|image_pad|> in the prompt for each.

        Returns a list in the prompts' order. Every prompt is checked before any runs.
        """
        _refuse_adapter(lora_request)
        items: list[Any] = [prompts] if isinstance(prompts, (str, Mapping)) else list(prompts)
        items = [items] if items and isinstance(items[0], Integral) else items
        return self._run([self._prompt(item) for item in items], sampling_params, use_tqdm, priority)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        lora_request: None = None,
        chat_template: str | None = None,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list, through the model's chat template."""
        _refuse_adapter(lora_request)
        several = isinstance(messages, (list, tuple)) and messages and isinstance(messages[0], (list, tuple))
        prompts = [
            self._intake.chat_prompt(
                conversation,
                tools=tools,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                variables=chat_template_kwargs,
                source=chat_template,
            )
            for conversation in (messages if several else [messages])
        ]
        return self._run(prompts, sampling_params, use_tqdm, None)

    def get_default_sampling_params(self) -> SamplingParams:
        """The defaults of the model's generation_config.json, which apply when no SamplingParams is given."""
        return SamplingParams(**self._intake.defaults)

    def get_tokenizer(self) -> ScriptTokenizer:
        """An object with transformers' `encode`, `decode`, `apply_chat_template` and special tokens."""
        return ScriptTokenizer(self._intake)

    def reset_prefix_cache(self) -> bool:
        with self._lock:
            for engine in self._engines:
                with engine.interruptible():
                    engine.forget_prefixes()
        return True

    def _prompt(self, item: Any) -> Prompt:
        fields = item if isinstance(item, Mapping) else {"prompt": item}
        content = fields.get("prompt_token_ids", fields.get("prompt"))
        if unknown := [key for key in fields if key not in PROMPT_KEYS]:
            raise RequestError(f"A prompt has the key {unknown[0]!r}; the known ones are {PROMPT_KEYS}.", "prompt")
        if not hasattr(content, "__iter__") or content is None:
            raise RequestError("A prompt must be text or a list of token ids.", "prompt")
        prompt = self._intake.add_pictures(
            self._intake.prompt(content), _pictures(fields.get("multi_modal_data") or {})
        )
        return dataclasses.replace(prompt, cache_salt=fields.get("cache_salt"))

    def _run(
        self, prompts: list[Prompt], params: Params, use_tqdm: bool, priorities: Sequence[int] | None
    ) -> list[RequestOutput]:
        each_params = _one_each(params or self.get_default_sampling_params(), len(prompts), "sampling_params")
        if not all(isinstance(item, SamplingParams) for item in each_params):
            raise RequestError(
                "sampling_params must be firstlight's SamplingParams, or a list of them.", "sampling_params"
            )
        each_priority = _one_each(priorities or 0, len(prompts), "priority")
        distinct = {id(item): item for item in each_params}
        intake = self._intake
        patterns = {
            key: intake.pattern(item, intake.compile_structure(item.structured_outputs))
            for key, item in distinct.items()
        }
        answers: dict[Request, list[Delta]] = {
            intake.request(str(next(self._ids)), prompt, patterns[id(own_params)], priority): []
            for prompt, own_params, priority in zip(prompts, each_params, each_priority, strict=True)
        }
        with self._lock, contextlib.ExitStack() as stack:
            advance = stack.enter_context(progress("Processed prompts", len(prompts), "prompt")) if use_tqdm else None
            for engine in self._engines:
                stack.enter_context(engine.interruptible())
            error = self._collect(answers, advance or (lambda _: None))
        if error:
            raise error
        return [request_output(choices, intake.tokenizer) for choices in answers.values()]

    def _collect(self, answers: dict[Request, list[Delta]], advance: Callable[[int], object]) -> Exception | None:
        """One choice's error ends them all. It is returned, since the engines and their caches are still sound."""
        router, error = Router(len(self._engines)), None
        homes = {request: self._engines[router.assign(request)] for request in answers}
        for request, engine in homes.items():
            engine.add(request)
        while busy := [engine for engine in self._engines if engine.busy]:
            for engine in busy:
                engine.launch()
            for delta in [delta for engine in busy for delta in engine.step()]:
                answers[delta.request].append(delta)
                advance(len(answers[delta.request]) == delta.request.params.n)
                error = error or delta.error
            while error and homes:
                request, engine = homes.popitem()
                engine.abort(request)
        return error
