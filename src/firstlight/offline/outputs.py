"""What LLM returns, with vLLM's field names."""

from dataclasses import dataclass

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

    `finish_reason` is "stop" or "length". `stop_reason` is the stop string or token id; None for the usual end.
    """

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None = None
    stop_reason: int | str | None = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    """The answer to one prompt. The first entry of `prompt_logprobs` is None: nothing predicts the first token."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool = True
    metrics: None = None
    num_cached_tokens: int = 0


def logprob_map(scored: Scored, tokenizer: Tokenizer) -> dict[int, Logprob]:
    """The token itself first, then the likeliest ones."""
    entries = {scored.token: Logprob(scored.logprob, scored.rank, tokenizer.piece_text(scored.token))}
    for rank, (token, logprob) in enumerate(scored.top, 1):
        entries[token] = Logprob(logprob, rank, tokenizer.piece_text(token))
    return entries


def _choice(delta: Delta, tokenizer: Tokenizer) -> CompletionOutput:
    asked = delta.request.params.logprobs is not None
    return CompletionOutput(
        index=delta.index,
        text=delta.text,
        token_ids=delta.tokens,
        cumulative_logprob=sum(scored.logprob for scored in delta.logprobs) if asked else None,
        logprobs=[logprob_map(scored, tokenizer) for scored in delta.logprobs] if asked else None,
        finish_reason=delta.finish_reason,
        stop_reason=delta.stop_reason,
    )


def request_output(choices: list[Delta], tokenizer: Tokenizer) -> RequestOutput:
    choices = sorted(choices, key=lambda delta: delta.index)
    first, request = choices[0], choices[0].request
    scores = [None, *(logprob_map(scored, tokenizer) for scored in first.prompt_logprobs)]
    return RequestOutput(
        request_id=request.id,
        prompt=request.prompt.text,
        prompt_token_ids=request.prompt.tokens,
        prompt_logprobs=None if request.params.prompt_logprobs is None else scores,
        outputs=[_choice(delta, tokenizer) for delta in choices],
        num_cached_tokens=first.cached_tokens,
    )
