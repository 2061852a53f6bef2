"""Who answers in the terminal: a server. `local_speaker` has the other kind, a model in this process."""

import contextlib
import json
import urllib.error
import urllib.request
from collections.abc import Generator, Iterator
from http.client import HTTPException, HTTPResponse
from typing import Any, NamedTuple, Protocol
from urllib.parse import urlsplit

from firstlight.errors import Cause, EngineError, RequestError, StartError

Messages = list[dict[str, str]]
WAIT_SECONDS, GREETING_SECONDS = 3600, 20
ERROR_BYTES = 4096


class Event(NamedTuple):
    """A piece of a reply. The last ones bring the reason for its end, and its length."""

    text: str = ""
    is_reasoning: bool = False
    finish_reason: str | None = None
    tokens: int | None = None


class Speaker(Protocol):
    def reply(self, prompt: str | Messages, sampling: dict[str, Any]) -> Generator[Event, None, None]:
        """Continue a text, or answer a conversation. A refusal raises RequestError. Closing it ends the work."""


def _message_of(error: Any) -> str:
    """From the shapes in which servers report errors."""
    while isinstance(error, dict) and (inner := error.get("error") or error.get("message") or error.get("detail")):
        error = inner
    return f"{' '.join(str(error).split()):.600}"


def _events(chunk: dict[str, Any]) -> Iterator[Event]:
    if chunk.get("error"):
        raise EngineError(f"The server failed during the reply: {_message_of(chunk)}")
    for choice in chunk.get("choices") or ():
        delta = choice.get("delta") or {}
        yield Event(delta.get("reasoning") or delta.get("reasoning_content") or "", is_reasoning=True)
        yield Event(delta.get("content") or choice.get("text") or "", finish_reason=choice.get("finish_reason"))
    yield Event(tokens=(chunk.get("usage") or {}).get("completion_tokens"))


class ServerSpeaker:
    """Any server with OpenAI's API. Making one checks that it is up, and takes the key."""

    def __init__(self, url: str, key: str | None, name: str | None) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_sound = False
        if not is_sound:
            message = f"--url is {url!r}, which is no http or https address."
            raise StartError(Cause.BAD_ARGUMENT, message, "write it like http://localhost:8000/v1")
        if "@" in parts.netloc:
            raise StartError(Cause.BAD_ARGUMENT, "--url has a user name or a password.", "pass the key with --api-key")
        if key and not (key.isascii() and key.isprintable()):
            raise StartError(
                Cause.BAD_ARGUMENT, "The API key has a character that is not plain ASCII.", "copy it again"
            )
        path = parts.path.rstrip("/").removesuffix("/models").removesuffix("/completions").removesuffix("/chat")
        self.url, self._key = f"{parts.scheme}://{parts.netloc}{path or '/v1'}", key
        is_here = parts.hostname in ("127.0.0.1", "localhost", "::1")
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if is_here else None))
        self._chat_defaults: dict[str, Any] = {}
        self.name = name or ""
        self._greet()

    def _greet(self) -> None:
        try:
            with self._open(f"{self.url}/models") as response:
                cards = json.load(response)["data"]
            self.name = self.name or str(cards[0]["id"])
        except (ValueError, LookupError, TypeError, OSError, HTTPException) as error:
            if not self.name:
                cause = error if isinstance(error, RequestError) else "The answer is no list of models."
                fix = "Check --url, which usually ends in /v1, or pass --model-name."
                raise EngineError(f"Asking {self.url}/models for a model failed. {cause} {fix}") from error
            return
        # Other servers answer to names that they do not list, and have no /about.
        ours = [
            str(card.get("id")) for card in cards if isinstance(card, dict) and card.get("owned_by") == "firstlight"
        ]
        if not ours:
            return
        if self.name not in ours:
            raise RequestError(f"The model {self.name!r} does not exist. This server has: {', '.join(ours)}.")
        with (
            contextlib.suppress(EngineError, ValueError, LookupError, TypeError),  # a proxy may pass on only /v1
            self._open(f"{self.url.removesuffix('/v1')}/about") as response,
        ):
            self._chat_defaults = dict(json.load(response)["defaults"])

    def _open(self, url: str, body: dict[str, Any] | None = None) -> HTTPResponse:
        content = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(url, content, {"Content-Type": "application/json"})
        if self._key:
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
        try:
            response: HTTPResponse = self._opener.open(request, timeout=WAIT_SECONDS if body else GREETING_SECONDS)
        except urllib.error.HTTPError as error:
            raise self._refusal(error) from error
        except (OSError, ValueError, HTTPException) as error:
            fix = "Start it with `firstlight serve MODEL`, correct --url, or name a MODEL to load here."
            raise EngineError(f"No server answers at {self.url}: {getattr(error, 'reason', error)}. {fix}") from error
        return response

    def _refusal(self, error: urllib.error.HTTPError) -> Exception:
        if error.code == 401:
            problem = "refused the API key" if self._key else "wants an API key"
            return EngineError(f"The server at {self.url} {problem}. Pass --api-key, or set OPENAI_API_KEY.")
        with error:
            content = error.read(ERROR_BYTES).decode(errors="replace")
        try:
            message = _message_of(json.loads(content))
        except ValueError:
            message = str(error.reason)
        return RequestError(f"The server answered {error.code}: {message.rstrip('.')}.", status=error.code)

    def reply(self, prompt: str | Messages, sampling: dict[str, Any]) -> Generator[Event, None, None]:
        is_text = isinstance(prompt, str)
        fields = {"prompt": prompt} if is_text else {"messages": prompt} | self._chat_defaults
        fields |= sampling | {"model": self.name, "stream": True, "stream_options": {"include_usage": True}}
        has_ended = False
        with self._open(f"{self.url}/{'completions' if is_text else 'chat/completions'}", fields) as response:
            try:
                for line in response:
                    if line.startswith(b"data:") and line[5:].strip() == b"[DONE]":
                        return
                    for event in _events(json.loads(line[5:])) if line.startswith(b"data:") else ():
                        has_ended |= event.finish_reason is not None
                        yield event
            except (OSError, HTTPException, ValueError, AttributeError, TypeError) as error:
                raise EngineError(f"The reply from {self.url} broke off: {error}") from error
        if not has_ended:
            raise EngineError(f"The reply from {self.url} broke off before its end.")
