"""firstlight chat: a conversation in the terminal."""

import re
import sys
from collections.abc import Iterator

from firstlight.cli.speakers import Messages
from firstlight.cli.terminal import Terminal, note, open_terminal, print_reply, read_lines
from firstlight.errors import EngineError, RequestError

USAGE = "firstlight chat MODEL [flags]\n       firstlight chat [--url URL] [--model-name NAME] [--api-key KEY]"
FLAGS = {"system-prompt TEXT": "Start the conversation with this system message."}
GREETING = "Type a message. /help lists the commands, and /bye leaves."
QUOTES = '"""'
HELP = f"""/clear        Forget the conversation.
/system TEXT  Set the system prompt; with no text, remove it.
/bye          Leave. So do /exit, /quit and Ctrl-D.
/help         Show this.
{QUOTES}           Begin or end a message of several lines.
Ctrl-C        Stop a reply."""
# How firstlight, vLLM, OpenAI and llama.cpp say that a prompt does not fit.
TOO_LONG = re.compile(r"context (length|size|window)|maximum model length", re.IGNORECASE)


class Conversation:
    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal
        self.system: str | None = terminal.given.get("system-prompt")
        self.history: Messages = []

    def answer(self, text: str, may_interrupt: bool = True) -> None:
        """The oldest turns are dropped, aloud, until the rest fits. A message that fails leaves the history alone."""
        system = [{"role": "system", "content": self.system}] if self.system else []
        question, kept, terminal = {"role": "user", "content": text}, self.history, self._terminal
        while True:
            events = terminal.speaker.reply([*system, *kept, question], terminal.sampling)
            try:
                reply = print_reply(events, bool(terminal.given.get("stats")), may_interrupt)
                break
            except RequestError as error:
                if not (kept and TOO_LONG.search(str(error))):
                    raise
                kept = kept[2 * max(1, len(kept) // 4) :]  # half, to leave room for the reply
        if dropped := len(self.history) - len(kept):
            note(f"[The conversation outgrew the model's context, so its oldest {dropped} messages were dropped.]")
        self.history = [*kept, question, {"role": "assistant", "content": reply}] if reply else kept

    def obey(self, command: str, rest: str) -> None:
        if command == "/clear":
            self.history = []
            note("The conversation is forgotten.")
        elif command == "/system":
            self.system = rest
            note("The system prompt is set." if rest else "There is no system prompt now.")
        else:
            note(HELP if command in ("/help", "/?") else f"There is no command {command}. /help lists them.")


def _quoted(text: str, lines: Iterator[str]) -> str:
    """From after the opening quotes to the closing ones."""
    while not text.rstrip().endswith(QUOTES) and (line := next(lines, None)) is not None:
        text += f"\n{line}"
    return text.rstrip().removesuffix(QUOTES).strip("\n")


def run(arguments: list[str]) -> int:
    terminal = open_terminal(USAGE, arguments, FLAGS)
    conversation, has_failed = Conversation(terminal), False
    if "quick" in terminal.given:
        conversation.answer(terminal.given["quick"], may_interrupt=False)
        return 0
    note(GREETING)
    for line in (lines := read_lines("/bye or Ctrl-D")):
        command, _, rest = (text := line.strip()).partition(" ")
        if command in ("/bye", "/exit", "/quit"):
            break
        # A message may start with a path, or with a model's own switch, such as /no_think.
        if command == "/system" or (re.fullmatch(r"/([a-z]+|\?)", command) and not rest):
            conversation.obey(command, rest.strip())
        elif text := _quoted(text[len(QUOTES) :], lines) if text.startswith(QUOTES) else text:
            try:
                conversation.answer(text)
            except (RequestError, EngineError) as error:
                note(f"error: {error}")
                has_failed = True
    return int(has_failed and not sys.stdin.isatty())
