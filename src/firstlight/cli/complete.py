"""firstlight complete: each line is continued by itself, with no chat template."""

import sys

from firstlight.cli.terminal import note, open_terminal, print_reply, read_all, read_line
from firstlight.errors import EngineError, RequestError

USAGE = "firstlight complete MODEL [flags]\n       firstlight complete [--url URL] [--model-name NAME] [--api-key KEY]"


def run(arguments: list[str]) -> int:
    terminal = open_terminal(USAGE, arguments, {})
    speaker, shows_stats, has_failed = terminal.speaker, bool(terminal.given.get("stats")), False
    if "quick" in terminal.given:
        print_reply(speaker.reply(terminal.given["quick"], terminal.sampling), shows_stats, may_interrupt=False)
        return 0
    note("Type a text to continue. Ctrl-D leaves.")
    for line in filter(str.strip, read_all(read_line, "Ctrl-D")):
        try:
            print_reply(speaker.reply(line, terminal.sampling), shows_stats)
        except (RequestError, EngineError) as error:
            note(f"error: {error}")
            has_failed = True
    return int(has_failed and not sys.stdin.isatty())
