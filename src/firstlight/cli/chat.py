"""firstlight chat: a conversation in the terminal."""

import contextlib
import dataclasses
import sys

from firstlight.config.command_line import parse_command_line
from firstlight.config.sampling import SamplingParams
from firstlight.errors import RequestError
from firstlight.frontend.parsers.reply import ParserConfig, ReplyParser
from firstlight.startup.start import Started, start

GREETING = "Type a message. /system TEXT sets the system prompt, /clear starts again, and Ctrl-D leaves."


def _answer(started: Started, messages: list[dict[str, str]]) -> str:
    """Print the reply as it comes. Ctrl-C ends it early."""
    intake, engine = started.intake, started.engines[0]
    params = dataclasses.replace(SamplingParams(max_tokens=None), **intake.defaults)
    request, reply = intake.request("chat", intake.chat_prompt(messages), intake.pattern(params)), ""
    config = ParserConfig.after(request.prompt.text or "", intake.reply_format)
    markers = config.special_tokens(intake.tokenizer)
    # Reasoning between visible tags is printed as it is. Special tokens would vanish, and run it into the answer.
    parser = ReplyParser(config if markers else ParserConfig(), tuple(markers.values()))
    request.visible, request.stream, kind = frozenset(markers), True, "content"
    with contextlib.suppress(KeyboardInterrupt), engine.interruptible():
        engine.add(request)
        while engine.busy:
            for delta in engine.step():
                if delta.error:
                    raise delta.error
                for piece in parser.feed(delta.text, last=delta.finish_reason is not None):
                    if piece.kind != kind:
                        print("[reasoning] " if kind == "content" else "\n\n", end="", file=sys.stderr, flush=True)
                    kind = piece.kind
                    reply += piece.text if kind == "content" else ""
                    print(piece.text, end="", file=sys.stdout if kind == "content" else sys.stderr, flush=True)
                if delta.finish_reason == "length":
                    print("\n[cut at the length limit]", end="", flush=True)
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
