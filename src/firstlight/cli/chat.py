"""firstlight chat: a conversation in the terminal."""

import contextlib
import dataclasses
import sys

from firstlight.config.command_line import parse_command_line
from firstlight.config.sampling import SamplingParams
from firstlight.errors import RequestError
from firstlight.startup.start import Started, start

GREETING = "Type a message. /system TEXT sets the system prompt, /clear starts again, and Ctrl-D leaves."


def _answer(started: Started, messages: list[dict[str, str]]) -> str:
    """Print the reply as it comes. Ctrl-C ends it early."""
    intake, engine = started.intake, started.engines[0]
    params = dataclasses.replace(SamplingParams(max_tokens=None), **intake.defaults)
    request, reply = intake.request("chat", intake.chat_prompt(messages), params, stream=True), ""
    engine.add(request)
    with contextlib.suppress(KeyboardInterrupt):
        while engine.busy:
            for delta in engine.step():
                if delta.error:
                    raise delta.error
                reply += delta.text
                print(
                    delta.text + ("\n[cut at the length limit]" * (delta.finish_reason == "length")), end="", flush=True
                )
    engine.abort(request)
    print()
    return reply


def run(arguments: list[str]) -> int:
    started = start(parse_command_line("firstlight chat MODEL [flags]", arguments)[0])
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 - gives `input` line editing and history
    print(GREETING, file=sys.stderr)
    system: list[dict[str, str]] = []
    history: list[dict[str, str]] = []
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "").strip()
        except EOFError:
            return 0
        command, _, rest = line.partition(" ")
        if command in ("/exit", "/quit"):
            return 0
        if command == "/clear":
            history = []
        elif command == "/system":
            system = [{"role": "system", "content": rest}] if rest else []
        elif line:
            question = {"role": "user", "content": line}
            try:
                history += [question, {"role": "assistant", "content": _answer(started, [*system, *history, question])}]
            except RequestError as error:
                print(f"{error} /clear starts again.", file=sys.stderr)
