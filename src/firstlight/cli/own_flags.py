"""Flags whose values are a user's own text or paths, and so are taken exactly as they came."""

from typing import Any

from firstlight.config.command_line import parse_command_line
from firstlight.config.settings import Settings
from firstlight.errors import Cause, StartError


def parse_with_own(
    usage: str, arguments: list[str], own: dict[str, str], shorts: dict[str, str], needs_model: bool = True
) -> tuple[Settings, dict[str, Any]]:
    """Like `parse_command_line`, which would trim a prompt, or take one that starts with a dash for a flag."""
    flags = {f"--{name.split()[0]}" for name in own if " " in name}
    words, rest, exact = iter(arguments), [], {}
    for word in words:
        head, is_attached, value = word.partition("=")
        if (flag := shorts.get(head, head.replace("_", "-"))) not in flags:
            rest.append(word)
        elif (found := value if is_attached else next(words, None)) is None:
            raise StartError(Cause.BAD_ARGUMENT, f"{head} needs a value.")
        else:
            exact[flag[2:]] = found
    settings, given = parse_command_line(usage, rest, own, needs_model)
    return settings, given | exact
