"""What `chat` and `complete` share: their flags, reading a line, and printing a reply."""

import contextlib
import dataclasses
import io
import os
import re
import sys
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

from firstlight.cli.own_flags import parse_with_own
from firstlight.cli.speakers import Event, ServerSpeaker, Speaker
from firstlight.config import values
from firstlight.config.compatibility import HONOURED_VARIABLES
from firstlight.config.resolve import parse_value
from firstlight.config.settings import Settings
from firstlight.console import inert
from firstlight.errors import Cause, RequestError, StartError

USUAL_URL = "http://localhost:8000/v1"
FLAGS = {
    "url URL": f"Use this server, and load no model. With no MODEL it is {USUAL_URL}.",
    "model-name NAME": "Which of the server's models, or of --lora-modules; by default the first.",
    "api-key KEY": "The server's key; by default VLLM_API_KEY or OPENAI_API_KEY.",
    "quick TEXT": "Also -q. Answer this one text, and leave.",
    "max-tokens N": "The longest reply.",
    "temperature T": "0 always takes the likeliest token.",
    "top-p P": "Draw from the likeliest tokens that together have this probability.",
    "stats": "After each reply, print the time to its first token and the tokens a second.",
}
# The settings of `serve` that also mean something when a server answers.
SERVER_SETTINGS = {"model", "served-model-name", "api-key", "debug", "log-level"}
# Beside a MODEL, -q is also the engine's flag --quantization, and then has one of these values.
QUANTIZATION = re.compile(
    r"(\w*(fp[48]|awq|gptq|modelopt|wna16|gguf)\w*|compressed[-_]tensors|auto[-_]round|inc|none)", re.IGNORECASE
)


def _temperature(value: Any) -> float:
    try:
        return values.seconds(value)
    except ValueError:
        raise ValueError("a number, 0 or more") from None


SAMPLING = {"max-tokens": values.whole(), "temperature": _temperature, "top-p": values.fraction}


@dataclasses.dataclass(frozen=True)
class Terminal:
    speaker: Speaker
    sampling: dict[str, Any]
    given: dict[str, Any]  # the command's own flags


def note(text: object) -> None:
    """All but the answers goes to stderr, so that a pipe gets those alone."""
    print(inert(str(text)), file=sys.stderr, flush=True)


def _server(settings: Settings, given: dict[str, Any]) -> ServerSpeaker:
    if idle := sorted(settings.given - SERVER_SETTINGS - set(HONOURED_VARIABLES.values())):
        message = f"--{idle[0]} is for a model that is loaded here, but a server is to answer."
        raise StartError(Cause.BAD_ARGUMENT, message, "name a MODEL, or drop the flag; --url gives a server's address")
    key = given.get("api-key", next(iter(settings.api_key), os.environ.get("OPENAI_API_KEY", ""))).strip()
    name = given.get("model-name") or next(iter(settings.served_model_name), settings.model)
    speaker = ServerSpeaker(given.get("url", USUAL_URL), key, name)
    note(f"Using model: {speaker.name}")
    return speaker


def _local(settings: Settings, name: str | None) -> Speaker:
    from firstlight.cli.local_speaker import LocalSpeaker
    from firstlight.startup.start import start

    names = [*(module.name for module in settings.lora_modules), *settings.model_names]
    if (name := name or names[0]) not in names:
        message = f"--model-name is {name!r}, which is neither the MODEL to load nor one of its --lora-modules."
        raise StartError(Cause.BAD_ARGUMENT, message, f"drop it, or use one of: {', '.join(names)}")
    speaker = LocalSpeaker(start(settings), name)
    note(f"Using model: {name}")
    return speaker


def open_terminal(usage: str, arguments: list[str], own: dict[str, str]) -> Terminal:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a reply may have characters that the locale lacks
    settings, given = parse_with_own(usage, arguments, FLAGS | own, {"-q": "--quick"}, needs_model=False)
    if settings.model.startswith(("http://", "https://")) and "url" not in given:
        given["url"], settings = settings.model, dataclasses.replace(settings, model="")
    is_local = bool(settings.model) and "url" not in given
    is_short = not any(word.startswith("--quick") for word in arguments)
    if is_local and is_short and QUANTIZATION.fullmatch(given.get("quick", "")):
        return open_terminal(usage, [re.sub(r"^-q(?=$|=)", "--quantization", word) for word in arguments], own)
    chosen = {name: parse_value(name, parse, given[name]) for name, parse in SAMPLING.items() if name in given}
    sampling = {name.replace("-", "_"): value for name, value in chosen.items()}
    speaker = _local(settings, given.get("model-name")) if is_local else _server(settings, given)
    return Terminal(speaker, sampling, given)


def read_line(prompt: str = "> ") -> str:
    line = input(prompt if sys.stdin.isatty() and sys.stdout.isatty() else "")
    line.encode()  # raises for bytes that are no text, which some locales let through
    return line.removeprefix("\ufeff").removesuffix("\r")


def read_all(read: Callable[[], str], leaving: str) -> Iterator[str]:
    """Until the input ends. At a terminal, Ctrl-C drops what is being typed, and a second one leaves."""
    is_typed, was_interrupted = sys.stdin.isatty(), False
    if is_typed:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 - gives `input` line editing and history
    while True:
        try:
            text = read()
        except EOFError:
            if is_typed:
                note("")
            return
        except UnicodeError as error:
            if not is_typed:
                raise RequestError("The input is not UTF-8 text.") from error
            note("error: That was not UTF-8 text.")
        except KeyboardInterrupt:
            if was_interrupted or not is_typed:
                raise
            note(f"\nTo leave, use {leaving}, or Ctrl-C again.")
            was_interrupted = True
        else:
            was_interrupted = False
            yield text


def print_reply(events: Generator[Event, None, None], shows_stats: bool, may_interrupt: bool = True) -> str:
    """Print it as it comes, and return its answer. Ctrl-C ends it early."""
    answer, is_reasoning, ending, tokens = "", False, None, None
    began, first = time.perf_counter(), 0.0
    try:
        with contextlib.closing(events):
            for event in events:
                ending, tokens = event.finish_reason or ending, event.tokens or tokens
                if not event.text:
                    continue
                first = first or time.perf_counter()
                if event.is_reasoning != is_reasoning:
                    print("[reasoning] " if event.is_reasoning else "\n\n", end="", file=sys.stderr, flush=True)
                is_reasoning = event.is_reasoning
                answer += "" if is_reasoning else event.text
                print(inert(event.text), end="", file=sys.stderr if is_reasoning else sys.stdout, flush=True)
    except KeyboardInterrupt:
        if not may_interrupt:
            raise
        ending = "interrupt"
    finally:
        if first or ending:
            print(flush=True)
    if ending in ("length", "interrupt"):
        note("[stopped]" if ending == "interrupt" else "[cut at the length limit: --max-tokens, or the context]")
    if shows_stats and first:
        seconds = time.perf_counter() - began
        speed = f" {tokens:,} tokens in {seconds:.2f} s: {tokens / seconds:,.1f} a second." if tokens else ""
        note(f"First token after {(first - began) * 1000:,.0f} ms.{speed}")
    return answer
