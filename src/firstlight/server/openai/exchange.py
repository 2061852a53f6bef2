"""What OpenAI's two generation routes share: the envelope, usage counts, streaming and logprob details."""

import dataclasses
import hashlib
import itertools
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator

import msgspec

from firstlight.config import limits
from firstlight.config.sampling import SamplingParams
from firstlight.engine.beams import BeamRequest
from firstlight.engine.delta import Delta
from firstlight.engine.stats import Timeline
from firstlight.errors import RequestError
from firstlight.frontend.grammars.constraint import Grammars
from firstlight.frontend.request import Prompt, Request
from firstlight.offline.outputs import logprob_map
from firstlight.server.openai.protocol import GenerationBody, StreamOptions
from firstlight.server.replies import DONE, KEEP_ALIVE, Json, error_body, event, written
from firstlight.server.service import Service
from firstlight.version import __version__

LOGPROB_BYTES, TOKEN_BYTES, CHOICE_BYTES = 80, 7, 200  # in a reply, roughly
LEAST_LOGPROB = -9999.0  # JSON has no minus infinity


def _check_logprobs(params: SamplingParams, requests: list[Request]) -> None:
    """Refuses a request that is certain to pass the limit. Any other is counted while it runs."""
    count = 0
    for request in requests:
        if params.prompt_logprobs is not None:
            count += len(request.prompt.tokens) * (1 + params.prompt_logprobs)
        if params.logprobs is not None and not request.stream:
            is_endless = not (request.stop_tokens or params.stop or request.grammars)
            count += (request.max_tokens if is_endless else params.min_tokens) * (1 + params.logprobs)
    limits.check_limit(count * params.n, limits.LOGPROBS, "logprobs in its reply", "logprobs")


def floored(logprob: float) -> float:
    return max(logprob, LEAST_LOGPROB)


def _timings(timeline: Timeline, tokens: int) -> Json:
    """As in vLLM, only queue_time_ms includes the wait in the queue."""
    decoding, inference = timeline.last_token - timeline.first_token, timeline.last_token - timeline.scheduled
    return {
        "queue_time_ms": 1000 * (timeline.scheduled - timeline.arrived),
        "time_to_first_token_ms": 1000 * (timeline.first_token - timeline.scheduled),
        "generation_time_ms": 1000 * decoding,
        "mean_itl_ms": 1000 * decoding / (tokens - 1) if tokens > 1 else None,
        "tokens_per_second": tokens / inference if inference else None,
    }


class OpenAiExchange(ABC):
    reply_object: str
    chunk_object: str
    cuts_max_tokens = False  # whether a max_tokens above the whole context is cut to fit, rather than refused

    def __init__(
        self,
        service: Service,
        body: GenerationBody,
        reply_id: str,
        prompts: list[Prompt],
        params: SamplingParams,
        grammars: Grammars | None,
    ) -> None:
        self.streams, self._choices = bool(body.stream), params.n
        if body.best_of not in (None, params.n):
            if self.streams or (body.best_of or 0) < params.n:
                raise RequestError("best_of must be at least n, and cannot be streamed.", "best_of")
            params = dataclasses.replace(params, n=body.best_of or 0, logprobs=params.logprobs or 0)
        self._check(service, body)
        pattern = service.intake.pattern(params, grammars)
        pattern.stream = self.streams
        salt = body.cache_salt and hashlib.sha256(body.cache_salt.encode()).hexdigest()  # it may be long
        adapter = service.check_model(body.model)
        prompts = [dataclasses.replace(prompt, adapter=adapter) for prompt in prompts]
        self.requests = [
            service.intake.request(reply_id, dataclasses.replace(prompt, cache_salt=salt), pattern, body.priority or 0)
            for prompt in prompts
        ]
        if body.use_beam_search:
            tokens = params.n * sum(len(prompt.tokens) for prompt in prompts)
            limits.check_limit(tokens, limits.BEAM_TOKENS, "prompt tokens over its beams", "use_beam_search")
            penalty = 1 if body.length_penalty is None else body.length_penalty
            self.requests = [BeamRequest.of(request, service.intake, penalty) for request in self.requests]
        _check_logprobs(pattern.params, self.requests)
        self.tokenizer = service.intake.tokenizer
        self._options, self._settings = body, service.settings
        self._first_index = {request: place * self._choices for place, request in enumerate(self.requests)}
        self._envelope = {
            "id": reply_id,
            "created": int(time.time()),
            "model": service.name_of(adapter),
            "system_fingerprint": f"firstlight-{__version__}",
        }
        self.prompt_tokens = sum(len(prompt.tokens) for prompt in prompts)
        self.generated = 0
        self.cached: dict[Request, int] = {}
        self._generated: Counter[int] = Counter()  # by choice
        self._timeline: Timeline | None = None
        self._echoed: dict[Request, int] = {}
        self._sized: set[int] = set()
        self._opened = False
        self._usage_options = body.stream_options or StreamOptions()
        if service.settings.enable_force_include_usage:
            self._usage_options = StreamOptions(include_usage=True, continuous_usage_stats=True)

    def _check(self, service: Service, body: GenerationBody) -> None:
        if (body.asked_tokens or 0) > service.intake.context and not self.cuts_max_tokens:
            limit = f"This model's maximum context length is {service.intake.context} tokens"
            name = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
            raise RequestError(f"{limit}, but {name} is {body.asked_tokens}.", name)
        if body.priority and service.settings.scheduling_policy != "priority":
            raise RequestError("priority needs an engine started with --scheduling-policy priority.", "priority")

    def note_echoes(self, sizes: list[int]) -> None:
        """For each prompt, the bytes of the request that each of its choices repeats."""
        limits.check_limit(sum(sizes) * self._choices, limits.ECHO_BYTES, "bytes to echo over its choices", "echo")
        self._echoed = dict(zip(self.requests, sizes, strict=True))

    def size_of(self, delta: Delta) -> int:
        echoed = 0 if self.index(delta) in self._sized else self._echoed.get(delta.request, 0)
        self._sized.add(self.index(delta))
        own = len(delta.text) + TOKEN_BYTES * len(delta.tokens) + LOGPROB_BYTES * delta.logprob_count
        return CHOICE_BYTES + echoed + own

    @abstractmethod
    def whole_choice(self, delta: Delta) -> Json:
        """A choice of the reply, from a delta that holds all of it."""

    @abstractmethod
    def choice_pieces(self, delta: Delta) -> Iterator[Json]:
        """The choices of the chunks that a delta becomes."""

    def opening(self, delta: Delta) -> list[Json]:
        """The choices of the chunks that come before a choice's first tokens."""
        return []

    def extras(self, first: Delta) -> Json:
        """Further fields at the top of the reply, or of the first chunk."""
        return {}

    def reply(self, deltas: list[Delta]) -> Json:
        deltas = self._best([self.count(delta) for delta in deltas])
        choices = [written(self.whole_choice(delta)) for delta in deltas]
        return self.enveloped(choices) | self._totals() | self.extras(deltas[0])

    def enveloped(self, choices: list[msgspec.Raw]) -> Json:
        unused = dict.fromkeys(("service_tier", "kv_transfer_params"))  # clients of vLLM find them null
        return self._envelope | {"object": self.reply_object, "choices": choices} | unused

    def events(self, delta: Delta) -> Iterator[bytes]:
        yield from self._chunks(self.opening(delta), delta)
        yield from self._chunks(self.choice_pieces(self.count(delta)), delta)

    def keep_alive(self) -> bytes:
        return KEEP_ALIVE

    def _chunks(self, choices: Iterable[Json], delta: Delta) -> Iterator[bytes]:
        for choice in choices:
            chunk = self._chunk([choice]) | ({} if self._opened else self.extras(delta))
            self._opened = True
            if self._usage_options.include_usage:
                chunk["usage"] = self.usage(delta) if self._usage_options.continuous_usage_stats else None
            yield event(chunk)

    def last_events(self, error: Exception | None) -> Iterator[bytes]:
        if error:
            yield event(error_body(error))
        elif self._usage_options.include_usage:
            yield event(self._chunk([]) | self._totals())
        yield DONE

    def _totals(self) -> Json:
        is_timed = self._settings.enable_per_request_metrics and len(self._generated) == 1
        timings = _timings(self._timeline, self.generated) if is_timed and self._timeline else None
        if timings and self.streams:  # vLLM's streams leave out what its whole replies give as null
            timings = {name: value for name, value in timings.items() if value is not None}
        return {"usage": self.usage(), "metrics": timings}

    def _chunk(self, choices: list[Json]) -> Json:
        return self._envelope | {"object": self.chunk_object, "choices": choices}

    def _best(self, deltas: list[Delta]) -> list[Delta]:
        """The choices in order. With best_of, each prompt's n whose tokens are likeliest on average."""
        if self.requests[0].params.n > self._choices and not self._options.use_beam_search:
            deltas.sort(key=lambda delta: -sum(item.logprob for item in delta.logprobs) / max(1, len(delta.logprobs)))
            places = {request: itertools.count() for request in self.requests}
            deltas = [dataclasses.replace(delta, index=next(places[delta.request])) for delta in deltas]
        return sorted((delta for delta in deltas if delta.index < self._choices), key=self.index)

    def index(self, delta: Delta) -> int:
        return self._first_index[delta.request] + delta.index

    def common_fields(self, delta: Delta) -> Json:
        choice = {"index": self.index(delta), "finish_reason": delta.finish_reason, "stop_reason": delta.stop_reason}
        return choice | {"token_ids": delta.tokens if self._options.return_token_ids else None}

    def prompt_text(self, prompt: Prompt) -> str:
        """As the model got it."""
        is_cut = self._options.truncate_prompt_tokens
        return self.tokenizer.decode(prompt.tokens) if prompt.text is None or is_cut else prompt.text

    def token_name(self, token: int) -> str:
        asked = self._options.return_tokens_as_token_ids
        as_id = self._settings.return_tokens_as_token_ids if asked is None else asked
        return f"token_id:{token}" if as_id else self.tokenizer.piece_text(token)

    def prompt_logprobs(self, delta: Delta) -> list[object] | None:
        if self._options.prompt_logprobs is None:
            return None
        maps = (logprob_map(scored, self.tokenizer).items() for scored in delta.prompt_logprobs)
        return [
            None,
            *(written({token: vars(item) | {"logprob": floored(item.logprob)} for token, item in own}) for own in maps),
        ]

    def count(self, delta: Delta) -> Delta:
        self.generated += len(delta.tokens)
        self._generated[self.index(delta)] += len(delta.tokens)
        self._timeline = delta.timeline or self._timeline
        if delta.index == 0:
            self.cached[delta.request] = delta.cached_tokens
        return delta

    def usage(self, choice: Delta | None = None) -> Json:
        """Of the whole reply; or, as vLLM counts in a stream's chunks, of one choice so far."""
        prompt, generated, cached = self.prompt_tokens, self.generated, sum(self.cached.values())
        if choice:
            prompt, generated = len(choice.request.prompt.tokens), self._generated[self.index(choice)]
            cached = choice.cached_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning_tokens(choice)},
        }

    def reasoning_tokens(self, choice: Delta | None = None) -> int:
        return 0
