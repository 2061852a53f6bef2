"""firstlight chat: a conversation in the terminal."""

import contextlib
import re
import sys

from firstlight.cli.speakers import Messages
from firstlight.cli.terminal import Terminal, note, open_terminal, print_reply, read_all, read_line
from firstlight.errors import EngineError, RequestError

USAGE = "firstlight chat MODEL [flags]\n       firstlight chat [--url URL] [--model-name NAME] [--api-key KEY]"
FLAGS = {"system-prompt TEXT": "Start the conversation with this system message."}
GREETING = "Type a message. /help lists the commands, and /bye leaves."
QUOTES = '"""'
COMMANDS = ("/clear", "/system", "/bye", "/exit", "/quit", "/help", "/?")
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


def _read_message() -> str:
    """One line or, if it opens triple quotes, all up to the line that closes them."""
    text = read_line().lstrip()
    with contextlib.suppress(EOFError):
        while text.startswith(QUOTES) and not text[len(QUOTES) :].rstrip().endswith(QUOTES):
            text += "\n" + read_line("... ")
    return text.rstrip()


def _unquoted(text: str) -> str:
    return text[len(QUOTES) :].removesuffix(QUOTES).strip("\n") if text.startswith(QUOTES) else text


def run(arguments: list[str]) -> int:
    terminal = open_terminal(USAGE, arguments, FLAGS)
    conversation, has_failed = Conversation(terminal), False
    if "quick" in terminal.given:
        conversation.answer(terminal.given["quick"], may_interrupt=False)
        return 0
    note(GREETING)
    for text in filter(None, read_all(_read_message, "/bye or Ctrl-D")):
        word, *rest = text.split(maxsplit=1)
        if (command := word.lower()) in ("/bye", "/exit", "/quit"):
            break
        # A message may start with a path, or with a model's own switch, such as /no_think.
        if command in COMMANDS or re.fullmatch(r"/[a-z]+", text):
            conversation.obey(command, "".join(rest))
        elif text := _unquoted(text):
            try:
                conversation.answer(text)
            except (RequestError, EngineError) as error:
                note(f"error: {error}")
                has_failed = True
    return int(has_failed and not sys.stdin.isatty())
