"""How the calls in a reply are marked."""

from dataclasses import dataclass
from typing import Any, Literal

from firstlight.frontend.parsers.lark import tokens_in
from firstlight.frontend.parsers.syntax import CallSyntax

IdStyle = Literal["any", "short", "numbered"]  # see call_ids.py


@dataclass(frozen=True)
class Group:
    """What stands around and between the calls, where one pair of markers holds them all."""

    start: str = ""
    separator: str = ""
    end: str = ""


@dataclass(frozen=True)
class ToolFormat:
    syntax: CallSyntax
    opener: str = ""
    closer: str = ""
    signs: tuple[str, ...] = ()  # patterns, all of which a template in this format matches
    turn_ends: tuple[str, ...] = ()  # tokens that end a reply, though a checkpoint's configs may not list them
    group: Group | None = None
    others: tuple["ToolFormat", ...] = ()  # other spellings that its models use, which are read too
    family: str = ""  # the name that asks for it, if it is one of several forms under that name
    ids: IdStyle = "any"
    ends_reasoning: bool = False  # its models may open a call without closing their reasoning
    ends_reply: bool = False  # only calls may follow a call, since its models would go on to make up the next turn

    @property
    def spellings(self) -> tuple["ToolFormat", ...]:
        return self, *self.others

    @property
    def bracket(self) -> str:
        return self.group.start.strip() if self.group else ""

    @property
    def lead(self) -> str:
        """The first text of a call."""
        return self.opener or self.bracket or "{"

    @property
    def markers(self) -> tuple[str, ...]:
        """All that a tokenizer may hold as special tokens."""
        found = (
            part for form in self.spellings for part in (*tokens_in(form.opener, form.closer), *form.syntax.markers)
        )
        return tuple(dict.fromkeys(found))

    def write(self, name: str, arguments: Any) -> str:
        return self.write_all([(name, arguments)])

    def write_all(self, calls: list[tuple[str, Any]]) -> str:
        written = [self.syntax.write(name, arguments) for name, arguments in calls]
        if self.group and written:
            written = [self.group.start + self.group.separator.join(written) + self.group.end]
        separator = "" if self.opener and not self.closer else "\n"
        return separator.join(self.opener + text + self.closer for text in written)
