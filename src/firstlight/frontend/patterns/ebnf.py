"""Reads grammars in GBNF, which is llama.cpp's notation, and in Lark's, as terms."""

import re
from collections.abc import Iterator

from firstlight.frontend.patterns import automata, regex_syntax, terms
from firstlight.frontend.patterns.regex_syntax import Scanner
from firstlight.frontend.patterns.terms import Term, UnsupportedError

Rules = dict[str, Term]
IGNORED = "%IGNORE"  # the name of a rule for Lark's ignored text

_NAME = re.compile(r"[\w-]+")
_TOKEN = re.compile(r"!?<(\[\d+\]|[^<>\s]+)>")
_SPACED_COUNTS = re.compile(r"\{\s*(\d{1,9})\s*(,\s*(\d{0,9})\s*)?\}|~\s*(\d{1,9})\s*(\.\.\s*(\d{1,9}))?")
_REGEX = re.compile(r"/((?:[^/\\]|\\.)+)/([imsxu]*)", re.DOTALL)
_ALIAS = re.compile(r"->\s*\w+")
_IMPORT = re.compile(r"%import +common *(?:\. *(\w+)(?: *-> *(\w+))?|\(([\w\s,]+)\))")
_FLOAT = r"\d+[eE][+-]?\d+|(?:\d+\.\d*|\.\d+)(?:[eE][+-]?\d+)?"
COMMON = {
    "DIGIT": r"\d",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": r"\d+",
    "SIGNED_INT": r"[+-]?\d+",
    "DECIMAL": r"\d+\.\d*|\.\d+",
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?(?:{_FLOAT})",
    "NUMBER": rf"\d+|{_FLOAT}",
    "SIGNED_NUMBER": rf"[+-]?(?:\d+|{_FLOAT})",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": r"[a-zA-Z_]\w*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
}


class _Gbnf(Scanner):
    """A rule ends where the next begins, so it may run over several lines."""

    BLANK = re.compile(r"(\s|#.*)*")
    HEAD = re.compile(r"([\w-]+)\s*::=")
    _rule = ""  # the one that is being read

    def rules(self) -> Rules:
        found: Rules = {}
        while self._next():
            if self._directive(found):
                continue
            if not (head := self.match(self.HEAD)):
                raise self.fault("a rule was expected")
            self._rule = head[1]
            found[head[1]] = self._alternatives()
        for term in found.values():
            if missing := next((name for name in names_in(term) if name not in found and name != IGNORED), None):
                raise ValueError(f"the rule {missing!r:.100} is not defined")
        return found

    def _directive(self, found: Rules) -> bool:
        return False

    def _next(self) -> str:
        self.match(self.BLANK)
        return self.peek()

    def _alternatives(self) -> Term:
        options = [self._sequence()]
        while self.accept("|"):
            options.append(self._sequence())
        return terms.either(*options)

    def _sequence(self) -> Term:
        parts = []
        while self._next() not in ("", "|", ")", "]", "%") and not self.HEAD.match(self.text, self.at):
            term = self._atom()
            while self._next() and not self.HEAD.match(self.text, self.at) and (counts := self._counts()):
                term = terms.repeat(term, *counts)
            parts.append(term)
        return terms.sequence(*parts)

    def _counts(self) -> tuple[int, int | None] | None:
        if not (found := self.match(_SPACED_COUNTS)):
            return self.counts()
        least, has_range, most = found.groups()[:3] if found[1] else found.groups()[3:]
        if most and int(most) < int(least):
            raise self.fault("a count is too large")
        return int(least), int(most) if most else None if has_range else int(least)

    def _group(self, closer: str) -> Term:
        term = self._alternatives()
        if not self.accept(closer):
            raise self.fault("a group is not closed")
        return term

    def _text(self) -> str:
        """From after its opening quote."""
        points = []
        while not self.accept('"'):
            points.append(self.escaped() if self.accept("\\") else ord(self.take()))
        return "".join(map(chr, points))

    def _atom(self) -> Term:
        if self.accept('"'):
            return terms.word(self._text())
        if self.accept("["):
            return self.bracketed()
        if self.accept("."):
            return terms.ANY
        if token := self.match(_TOKEN):
            return Term("token", name=token[0].removeprefix("!"), negated=token[0][0] == "!")
        return self._group(")") if self.accept("(") else self._reference()

    def _reference(self) -> Term:
        if not (name := self.match(_NAME)):
            raise self.fault(f"{self.peek()!r} is out of place")
        return Term("rule", name=name[0])


class _Lark(_Gbnf):
    BLANK = re.compile(r"(\s|(#|//).*)*")
    HEAD = re.compile(r"[?!]?([\w-]+)(?:\.-?\d+)?[ \t]*:")
    ignored: tuple[Term, ...] = ()

    def _directive(self, found: Rules) -> bool:
        if imported := self.match(_IMPORT):
            for name in (imported[1] or imported[3]).replace(",", " ").split():
                if name not in COMMON:
                    raise UnsupportedError(f"it imports common.{name:.40}")
                found[imported[2] or name] = regex_syntax.parse(COMMON[name])
        elif self.accept("%ignore"):
            self._rule = IGNORED
            self.ignored += (self._alternatives(),)
        elif self.peek() == "%":
            raise UnsupportedError("it has a directive other than %import common and %ignore")
        else:
            return False
        return True

    def _atom(self) -> Term:
        """Outside a terminal, what is ignored may come after each token."""
        is_token = self.peek() in '"/' or self.peek().isupper()
        term = self._bare_atom()
        return terms.sequence(term, Term("rule", name=IGNORED)) if is_token and not self._rule.isupper() else term

    def _bare_atom(self) -> Term:
        if self.accept('"'):
            text = self._text()
            if self.accept('.."'):
                return terms.chars([(ord(text), ord(self._text()))])
            return regex_syntax.parse(re.escape(text), "i") if self.accept("i") else terms.word(text)
        if regex := self.match(_REGEX):
            return automata.plain(regex_syntax.parse(regex[1], regex[2]))
        if self.match(_ALIAS):
            return terms.EMPTY
        if self.accept("["):
            return terms.repeat(self._group("]"), 0, 1)
        return self._group(")") if self.accept("(") else self._reference()


def names_in(term: Term) -> Iterator[str]:
    if term.kind == "rule":
        yield term.name
    for part in () if term.is_plain else term.parts:
        yield from names_in(part)


def read_gbnf(source: str) -> Rules:
    """Raises ValueError if it is malformed."""
    if "root" not in (rules := _Gbnf(source.removeprefix("\ufeff")).rules()):
        raise ValueError("it has no rule named root, as GBNF needs, nor one named start, as Lark does")
    return rules


def read_lark(source: str) -> Rules:
    """Raises ValueError if it is malformed."""
    reader = _Lark(source.removeprefix("\ufeff"))
    if "start" not in (rules := reader.rules()):
        raise ValueError("it has no rule named start")
    return rules | {IGNORED: terms.repeat(terms.either(*reader.ignored)) if reader.ignored else terms.EMPTY}
