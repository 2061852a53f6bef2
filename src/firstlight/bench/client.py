"""Times streamed completions."""

import json
import random
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.parse import urlsplit

from firstlight.errors import EngineError

WAIT_SECONDS = 3600
WORDS = ("the", "of", "and", "to", "in", "is", "that", "it", "was", "for", "on", "are", "as", "with", "his", "they")


class RefusedError(EngineError):
    pass


@dataclass(frozen=True)
class Timing:
    """Moments on one clock. Each entry of `arrivals` is a chunk of the stream."""

    sent: float
    arrivals: list[float]
    prompt_tokens: int
    new_tokens: int


class Client:
    def __init__(self, url: str, key: str | None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        direct = urlsplit(self.url).hostname in ("127.0.0.1", "localhost", "::1")
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if direct else None))
        self.sends_token_ids = True  # exact lengths; some servers take only text

    def _open(self, path: str, body: dict[str, Any] | None = None) -> HTTPResponse:
        content = None if body is None else json.dumps(body).encode()
        try:
            request = urllib.request.Request(self.url + path, content, self._headers)
            response: HTTPResponse = self._opener.open(request, timeout=WAIT_SECONDS)
        except urllib.error.HTTPError as error:
            raise RefusedError(
                f"{self.url}{path} answered {error.code}: {error.read(400).decode(errors='replace')}"
            ) from error
        except (OSError, ValueError, HTTPException) as error:
            raise EngineError(f"{self.url} did not answer: {getattr(error, 'reason', error)}") from error
        return response

    def models(self) -> list[dict[str, Any]]:
        with self._open("/v1/models") as response:
            try:
                return [dict(card, id=card["id"]) for card in json.load(response)["data"]]
            except (ValueError, KeyError, TypeError) as error:
                raise EngineError(f"{self.url}/v1/models did not answer with a list of models.") from error

    def complete(self, model: str, prompt_tokens: int, new_tokens: int) -> Timing:
        """The prompt is random, so that no prefix cache helps."""
        prompt = random.choices(range(100, 250), k=prompt_tokens)
        body = {
            "model": model,
            "prompt": prompt if self.sends_token_ids else " ".join(WORDS[token % len(WORDS)] for token in prompt),
            "max_tokens": new_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,  # so that a token with no text still makes a chunk
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        sent, arrivals, usage = time.perf_counter(), [], dict[str, int]()
        with self._open("/v1/completions", body) as response:
            for line in response:
                if line.startswith(b"data:") and b"[DONE]" not in line[:16]:
                    chunk = json.loads(line[5:])
                    if chunk.get("error"):
                        raise EngineError(f"{self.url} failed during a reply: {chunk['error']}")
                    arrivals += [time.perf_counter()] if chunk.get("choices") else []
                    usage = chunk.get("usage") or usage
        if not arrivals:
            raise EngineError(f"{self.url} did not stream its reply.")
        return Timing(
            sent, arrivals, usage.get("prompt_tokens", prompt_tokens), usage.get("completion_tokens", len(arrivals))
        )
