"""What LLM returns, with vLLM's field names."""

from dataclasses import dataclass, field

from firstlight.config.lora import LoRARequest
from firstlight.engine.delta import Delta, Scored
from firstlight.frontend.tokenizer import Tokenizer


@dataclass
class Logprob:
    """A natural logarithm. Rank 1 is the likeliest token at its position."""

    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


@dataclass
class CompletionOutput:
    """One choice. `token_ids` includes the token that ended it; `text` does not.

    `finish_reason` is "stop", "length", "repetition", "abort" or "error", and None while it runs. `stop_reason` is
    the stop string or token id; None for the usual end.
    """

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    lora_request: LoRARequest | None = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestStateStats:
    """A request's times, in seconds. Those named `_ts` are of `time.monotonic()`, and 0 means not yet.

    Those named `_time` are of `time.time()`, as older releases of vLLM gave them, and None means not yet.
    """

    arrival_time: float
    queued_ts: float
    scheduled_ts: float = 0
    first_token_ts: float = 0
    last_token_ts: float = 0
    first_token_latency: float = 0
    num_generation_tokens: int = 0
    first_scheduled_time: float | None = None
    first_token_time: float | None = None
    last_token_time: float | None = None
    finished_time: float | None = None
    time_in_queue: float | None = None


@dataclass
class RequestOutput:
    """The answer to one prompt. The first entry of `prompt_logprobs` is None: nothing predicts the first token."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool = True
    metrics: RequestStateStats | None = field(default=None, compare=False)
    num_cached_tokens: int = 0
    lora_request: LoRARequest | None = None


@dataclass
class BeamSearchSequence:
    """`tokens` and `text` begin with the prompt's. `logprobs` and `cum_logprob` are of the generated tokens."""

    tokens: list[int]
    logprobs: list[dict[int, Logprob]]
    cum_logprob: float
    text: str
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    lora_request: LoRARequest | None = None


@dataclass
class BeamSearchOutput:
    """The best sequence comes first."""

    sequences: list[BeamSearchSequence]


def logprob_map(scored: Scored, tokenizer: Tokenizer | None) -> dict[int, Logprob]:
    """The token itself first, then the likeliest ones. Without a tokenizer they have no text."""
    return {
        token: Logprob(logprob, rank, tokenizer.piece_text(token) if tokenizer else None)
        for token, logprob, rank in scored.ranked
    }


def beam_sequence(beam: Delta, tokenizer: Tokenizer, lora_request: LoRARequest | None) -> BeamSearchSequence:
    tokens = beam.request.prompt.tokens + beam.tokens
    return BeamSearchSequence(
        tokens=tokens,
        logprobs=[logprob_map(scored, tokenizer) for scored in beam.logprobs],
        cum_logprob=sum(scored.logprob for scored in beam.logprobs),
        text=tokenizer.decode(tokens, beam.request.params.skip_special_tokens),
        finish_reason=beam.finish_reason,
        stop_reason=beam.stop_reason,
        lora_request=lora_request,
    )
