"""POST /v1/completions."""

from collections.abc import Iterator
from typing import Any

from firstlight.config import limits
from firstlight.engine.delta import Delta, Scored
from firstlight.errors import RequestError
from firstlight.frontend.request import Prompt
from firstlight.server.openai.exchange import LEAST_LOGPROB, TOKEN_BYTES, OpenAiExchange, floored
from firstlight.server.openai.protocol import CompletionBody
from firstlight.server.parsing import convert
from firstlight.server.replies import Json, written
from firstlight.server.service import Service

DEFAULT_MAX_TOKENS = 16


def _prompts(prompt: str | list[Any]) -> list[Any]:
    if isinstance(prompt, str) or all(isinstance(item, int) for item in prompt):
        return [prompt]
    if any(isinstance(item, int) for item in prompt):
        raise RequestError("prompt mixes token ids with whole prompts.", "prompt")
    return prompt


class Completion(OpenAiExchange):
    reply_object = chunk_object = "text_completion"

    def __init__(self, service: Service, fields: Json, request_id: str) -> None:
        body = self._body = convert(fields, CompletionBody)
        service.check_model(body.model)
        settled: dict[str, int | None] = {"logprobs": body.logprobs}
        if body.echo and (body.logprobs is not None or body.asked_tokens == 0):
            if body.use_beam_search:
                raise RequestError("Beam search does not score the prompt, as echo with logprobs asks.", "echo")
            counts = body.logprobs or 0, body.prompt_logprobs or 0
            settled["prompt_logprobs"] = -1 if -1 in counts else max(counts)
        if body.logprob_token_ids and body.asked_tokens == 0:
            raise RequestError("logprob_token_ids needs tokens to be generated.", "logprob_token_ids")
        params = body.sampling(service.intake.defaults | {"max_tokens": DEFAULT_MAX_TOKENS}, **settled)
        contents, intake = _prompts(body.prompt), service.intake
        limits.check_limit(len(contents) * (body.best_of or params.n), limits.SEQUENCES, "sequences", "prompt")
        prompts, tokens, most = [], 0, service.settings.max_num_queued_tokens
        keep, side = body.truncate_prompt_tokens, body.truncation_side
        for item in contents:
            prompts.append(intake.prompt(item, body.add_special_tokens is not False, keep, side=side))
            tokens += len(prompts[-1].tokens)
            limits.check_limit(tokens, most, "or more prompt tokens", "prompt")
        super().__init__(
            service, body, f"cmpl-{request_id}", prompts, params, intake.compile_structure(body.structure())
        )
        self.note_echoes([self._echo_bytes(prompt) for prompt in prompts])
        self._offsets: dict[int, int] = {}  # by choice: the characters that its tokens so far stand for

    def _echo_bytes(self, prompt: Prompt) -> int:
        body, as_tokens = self._body, TOKEN_BYTES * len(prompt.tokens)
        as_text = as_tokens if prompt.text is None or body.truncate_prompt_tokens else len(prompt.text)
        return as_text * bool(body.echo) + as_tokens * bool(body.return_token_ids)

    def whole_choice(self, delta: Delta) -> Json:
        prompt, index = delta.request.prompt, self.index(delta)
        opens = index not in self._offsets
        self._offsets.setdefault(index, 0)
        choice = self.common_fields(delta) | {"text": delta.text, "logprobs": None}
        scores: list[Scored | None] = [*delta.logprobs]
        tokens = delta.tokens
        if opens and self._body.echo:
            choice["text"] = self.prompt_text(prompt) + delta.text
            tokens, scores = prompt.tokens + tokens, [None, *delta.prompt_logprobs, *scores]
        if self._body.logprobs is not None:
            choice["logprobs"] = self._logprobs(index, tokens, scores, self._body.logprobs)
        choice["prompt_token_ids"] = prompt.tokens if opens and self._body.return_token_ids else None
        choice["prompt_logprobs"] = self.prompt_logprobs(delta) if opens else None
        return choice

    def choice_pieces(self, delta: Delta) -> Iterator[Json]:
        choice = self.whole_choice(delta)
        if choice["text"] or delta.finish_reason or choice["logprobs"] or self._body.return_token_ids:
            yield choice

    def _logprobs(self, index: int, tokens: list[int], scores: list[Scored | None], count: int) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in self.tokenizer.piece(token))
        return {
            "tokens": [self.token_name(token) for token in tokens],
            "token_logprobs": [scored and floored(scored.logprob) for scored in scores],
            "top_logprobs": [scored and written(self._alternatives(scored, count)) for scored in scores],
            "text_offset": offsets,
        }

    def _alternatives(self, scored: Scored, count: int) -> dict[str, float]:
        """The token at this position comes first."""
        named: dict[str, float] = {}
        top = scored.top if scored.is_listed or count == -1 else scored.top[:count]
        for token, logprob in [(scored.token, scored.logprob), *top]:
            name = self.token_name(token)
            named[name] = max(logprob, named.get(name, LEAST_LOGPROB))  # of two that read alike, the likelier
        return named
