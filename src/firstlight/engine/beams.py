"""Beam search, by the rules of transformers. Each step of each beam is a request for one token's logprobs.

The prefix cache spares those requests nearly all the work before their last token.
"""

import dataclasses
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from firstlight.config import limits
from firstlight.config.sampling import BeamSearchParams, SamplingParams
from firstlight.engine.delta import Delta, Scored
from firstlight.engine.generation import shown_bytes, stop_reason
from firstlight.engine.stats import Timeline
from firstlight.errors import RequestError
from firstlight.frontend.intake import Intake
from firstlight.frontend.parsers.reasoning import Reasoning
from firstlight.frontend.request import Prompt, Request
from firstlight.frontend.stream import TextStream
from firstlight.frontend.tokenizer import Tokenizer


@dataclass(eq=False)
class BeamRequest(Request):
    """Its `n` choices are the best beams. An EngineLoop takes it like any other request; an Engine does not."""

    tokenizer: Tokenizer = field(kw_only=True)
    length_penalty: float = field(kw_only=True)
    candidates: int = field(kw_only=True)  # tokens to look at after each beam, since those that end it leave a gap

    @classmethod
    def of(cls, request: Request, intake: Intake, length_penalty: float) -> "BeamRequest":
        width, allowed, grammars = request.params.n, request.params.allowed_token_ids or (), request.grammars
        limits.check_limit(len(allowed), limits.LISTED_TOKENS, "allowed_token_ids for beams", "allowed_token_ids")
        if grammars and (grammars.calls or grammars.instead or grammars.reasoning is Reasoning.OPEN):
            raise RequestError(
                "Beam search cannot constrain tool calls, or an answer after reasoning.", "use_beam_search"
            )
        candidates = min(intake.vocabulary, 2 * width + min(len(request.stop_tokens), limits.LISTED_TOKENS))
        request = dataclasses.replace(
            request, grammars=grammars and dataclasses.replace(grammars, reasoning=Reasoning.OFF)
        )
        return cls(**vars(request), tokenizer=intake.tokenizer, length_penalty=length_penalty, candidates=candidates)


def beam_request(
    intake: Intake, request_id: str, prompt: Prompt, params: BeamSearchParams, priority: int = 0
) -> BeamRequest:
    shared = "max_tokens", "ignore_eos", "include_stop_str_in_output", "skip_special_tokens", "allowed_token_ids"
    sampling = SamplingParams(n=params.beam_width, logprobs=0, **{name: getattr(params, name) for name in shared})
    pattern = intake.pattern(sampling, intake.compile_structure(params.structured_outputs))
    return BeamRequest.of(intake.request(request_id, prompt, pattern, priority), intake, params.length_penalty)


class _Beam(NamedTuple):
    scores: list[Scored]
    logprob: float
    text: TextStream
    finish_reason: str | None = None
    stop_reason: int | str | None = None


class BeamSearch:
    """It does no I/O: run what `next_requests` gives and `absorb` the deltas, until it gives nothing."""

    def __init__(self, request: BeamRequest) -> None:
        params = request.params
        self.request, self._width = request, params.n
        self.steps: dict[Request, _Beam] = {}  # those that are running
        self._live = [_Beam([], 0, TextStream(list(params.stop or ()), params.include_stop_str_in_output))]
        self._ended: list[_Beam] = []
        self._answers: dict[Request, Delta] = {}
        self._first = Delta(request, 0)  # of the step that read the prompt
        self._error: Exception | None = None
        listed = list(dict.fromkeys(params.allowed_token_ids or ()))
        self._step_params = SamplingParams(
            temperature=0,
            max_tokens=1,
            detokenize=False,
            logprobs=len(listed) or max(request.candidates, params.logprobs or 0),
            logprob_token_ids=listed,
        )

    @property
    def is_done(self) -> bool:
        return not (self._live or self.steps)

    def next_requests(self) -> list[Request]:
        """The next step of each beam. It is empty while the last steps are running, and once the search is done."""
        if self.steps:
            return []
        self.steps, self._live = {self._step(beam): beam for beam in self._live}, []
        return list(self.steps)

    def _step(self, beam: _Beam) -> Request:
        whole, tokens = self.request, [scored.token for scored in beam.scores]
        prompt = dataclasses.replace(whole.prompt, tokens=whole.prompt.tokens + tokens, text=None)
        kept = {name: getattr(whole, name) for name in ("priority", "allowed", "end_tokens", "grammars", "call")}
        return Request(whole.id, prompt, self._step_params, 1, begun=tokens, **kept)

    def absorb(self, deltas: Iterable[Delta]) -> None:
        """Takes in the answers to its steps, and ignores the deltas of other requests."""
        self._answers |= {delta.request: delta for delta in deltas if delta.request in self.steps}
        if not self.steps or len(self._answers) < len(self.steps):
            return
        answered = [(beam, self._answers[step]) for step, beam in self.steps.items()]
        self.steps, self._answers = {}, {}
        self._first = self._first if self._first.timeline else answered[0][1]
        self._error = next((delta.error for _, delta in answered if delta.error), None)
        if not self._error:
            self._advance([(beam, delta.logprobs[0]) for beam, delta in answered])

    def _advance(self, answered: list[tuple[_Beam, Scored]]) -> None:
        for place, beam in enumerate(self._candidates(answered)):
            if not beam.finish_reason:
                self._live.append(beam)
            elif place < self._width:
                self._ended.append(beam)
            if len(self._live) == self._width or (place + 1 >= self._width and beam.finish_reason == "length"):
                break
        self._ended = sorted(self._ended, key=self._score, reverse=True)[: self._width]
        if (
            self._live
            and len(self._ended) == self._width
            and self._score(self._live[0]) <= self._score(self._ended[-1])
        ):
            self._live = []  # the best live beam already scores below every ended one

    def _candidates(self, answered: list[tuple[_Beam, Scored]]) -> Iterator[_Beam]:
        """Every beam with every one of its next tokens, the likeliest first."""
        tokens, logprobs = zip(*(scored.top_arrays for _, scored in answered), strict=True)
        totals = np.array(logprobs, np.float64) + np.array([[beam.logprob] for beam, _ in answered])
        for flat in np.argsort(-totals, axis=None, kind="stable")[: np.isfinite(totals).sum()]:
            row, column = divmod(int(flat), totals.shape[1])
            beam, scored = answered[row]
            rank = 1 + int(np.sum(logprobs[row] > logprobs[row][column]))
            shown = np.argsort(-logprobs[row], kind="stable")[: self.request.params.logprobs or 0]
            top = tokens[row][shown].tobytes() + logprobs[row][shown].tobytes()
            chosen = Scored(int(tokens[row][column]), float(logprobs[row][column]), rank, top, scored.is_listed)
            yield self._extended(beam, chosen)

    def _extended(self, beam: _Beam, scored: Scored) -> _Beam:
        request = self.request
        longer = _Beam([*beam.scores, scored], beam.logprob + scored.logprob, beam.text.fork())
        stop = longer.text.push(shown_bytes(request, request.tokenizer, scored.token))
        if scored.token in request.stop_tokens:
            return longer._replace(finish_reason="stop", stop_reason=stop_reason(request, scored.token))
        if stop is not None:
            return longer._replace(finish_reason="stop", stop_reason=stop)
        return longer._replace(finish_reason="length") if len(longer.scores) >= request.max_tokens else longer

    def _score(self, beam: _Beam) -> float:
        return float(beam.logprob / len(beam.scores) ** self.request.length_penalty)

    def results(self) -> list[Delta]:
        """The best first. There are fewer than were asked for where a constraint allows no more."""
        first, request = self._first, self.request
        began = first.timeline or Timeline(request.arrived)
        timeline = dataclasses.replace(began, arrived=request.arrived, last_token=time.monotonic())
        if self._error:
            return [
                Delta(request, 0, finish_reason="error", error=self._error, timeline=timeline, unfound=self._width - 1)
            ]
        deltas = []
        for index, beam in enumerate(self._ended):
            beam.text.close()
            delta = Delta(request, index, beam.text.take(), [scored.token for scored in beam.scores], beam.scores)
            delta.finish_reason, delta.stop_reason = beam.finish_reason, beam.stop_reason
            delta.cached_tokens, delta.timeline = first.cached_tokens, timeline
            deltas.append(delta)
        deltas[-1].unfound = self._width - len(deltas)
        return deltas
