"""One pass over a log, which cuts it into attempts to start and notes what matters in each."""

import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator

from firstlight.doctor.catalogue import ENTRIES
from firstlight.doctor.catalogue.entry import Sign
from firstlight.doctor.logs.attempt import Attempt, Sighting
from firstlight.doctor.logs.command import CONTINUATION, LAUNCH
from firstlight.doctor.logs.facts import SOURCES, Facts, Source
from firstlight.doctor.logs.milestones import HANDLED, MILESTONES, PROSE, Milestone
from firstlight.doctor.logs.phrases import PhraseIndex, contains, shape_of
from firstlight.doctor.logs.rebuilding import Line, Numbered, is_echoed_source, parse, stack_of
from firstlight.doctor.masking import mask
from firstlight.errors import Cause

Cue = Milestone | Source | tuple[Cause, Sign]

HISTORY = 600  # lines kept to rebuild a traceback, with the other workers' in between
REPEATS = 100  # after which lines of one shape can add nothing
PER_KIND = 12  # sightings of one kind kept in an attempt
NEAR = 2000  # characters around a phrase in which its conditions are sought
SHAPES = 200_000
_OWN_ERROR = re.compile(r"error\[([a-z\d-]+)\]: ")
_ALARM = re.compile(rb"e(?:rror|xception)|failed|timeout|notfound|outofres")
_SOURCES: frozenset[Cue] = frozenset(SOURCES)
_TURNS: frozenset[Cue] = frozenset((Milestone.START, Milestone.LOADED, Milestone.READY))  # these always count
_CAUSES = {cause.value: cause for cause in Cause}
_SIGNS: list[tuple[str, Cue]] = [
    (phrase, (entry.cause, sign)) for entry in ENTRIES.values() for sign in entry.signs for phrase in sign.phrases
]
_INDEX = PhraseIndex[Cue](
    [
        *_SIGNS,
        *((phrase, milestone) for milestone, phrases in MILESTONES.items() for phrase in phrases),
        *((cue, source) for source in SOURCES for cue in source.cues.split("|")),
    ]
)


class Observer:
    def __init__(self) -> None:
        self.secrets: set[str] = set()
        self._attempt = Attempt(Facts())
        self._finished: list[Attempt] = []
        self._history: deque[Numbered] = deque(maxlen=HISTORY)
        self._kept: Counter[tuple[object, bool]] = Counter()
        self._order = 0
        self._in_command = False
        self._chained = False
        self._own: Sighting | None = None
        self._wrapped: Sighting | None = None

    def attempts(self, lines: Iterable[Numbered]) -> Iterator[Attempt]:
        remaining: dict[int, int] = {}  # how often each shape is still worth a look
        for numbered in lines:
            number, text = numbered
            if self._in_command or self._own or self._wrapped:
                self._continue(text)
            shape = shape_of(text)
            key = hash(shape)
            if looks := remaining.get(key, REPEATS):
                if len(remaining) > SHAPES:
                    remaining.clear()
                cues = _INDEX.candidates(shape)
                if not _SOURCES.issuperset(cue for _, cue in cues) or _ALARM.search(shape):
                    remaining[key] = looks - _TURNS.isdisjoint(cue for _, cue in cues)
                    self._look(number, text, cues)
                    yield from self._finished
                    self._finished.clear()
                else:
                    remaining[key] = looks - 1 if cues else 0
                    self._read_facts(text, cues)
            self._history.append(numbered)
        self._note_cut_traceback()
        yield self._attempt

    def _note_cut_traceback(self) -> None:
        """Frames alone, pasted without their first line or their exception, still show a failure."""
        lines = (Sighting(number, parse(text)) for number, text in self._history)
        frames = (sighting for sighting in lines if sighting.line.is_frame and not _handled(sighting.line))
        self._attempt.broken = self._attempt.broken or next(frames, None)

    def _next_attempt(self, facts: Facts) -> None:
        self._finished.append(self._attempt)
        self._attempt = Attempt(facts)
        self._kept.clear()
        self._chained = False

    def _continue(self, text: str) -> None:
        """Commands, firstlight's errors and wrapped messages go on over several lines."""
        line, facts = parse(text), self._attempt.facts
        if self._in_command:
            goes_on = facts.command_text.endswith("\\") or CONTINUATION.match(line.body)
            self._in_command = bool(goes_on) and not line.level and len(facts.command_text) < 4000
            if self._in_command:
                facts.command_text += " " + mask(line.body, self.secrets)
        if self._own and self._own.own_fixes is not None:
            if line.body.startswith("fix: ") and len(self._own.own_fixes) < PER_KIND:
                self._own.own_fixes.append(mask(line.body[5:2000], self.secrets))
            elif not line.indented and not text.startswith(" "):
                self._own = None
        if first := self._wrapped:
            self._wrapped = None
            is_own_message = line.level or line.raised or line.is_frame or _sign_cues(line.body)
            if line.process == first.line.process and not is_own_message:
                for gap in ("", " "):
                    joined = Line(line.process, first.line.level, first.line.body + gap + line.body, False)
                    self._match_signs(first.number, joined, _sign_cues(joined.body))

    def _read_facts(self, text: str, cues: list[tuple[str, Cue]]) -> None:
        for _, cue in cues:
            if isinstance(cue, Source) and 'File "' not in text:
                self._attempt.facts.read(cue, text)

    def _look(self, number: int, text: str, candidates: list[tuple[str, Cue]]) -> None:
        line, cues = parse(text), _present(text, candidates)
        if line.is_frame:
            return
        self._order += 1
        milestones = {cue for _, cue in cues if isinstance(cue, Milestone)}
        if milestones:
            self._pass(milestones, number, line)
        self._read_facts(text, candidates)
        own = _OWN_ERROR.search(line.body) if "error[" in text else None
        if own and own[1] in _CAUSES and not is_echoed_source(line, self._history):
            self._note_own(number, line, own)
        elif self._own or self._match_signs(number, line, cues):
            return
        elif milestones & {Milestone.FAILED, Milestone.CLOSED}:
            if not is_echoed_source(line, self._history) and not HANDLED.search(line.body) and "WARN" not in line.level:
                self._keep(self._attempt.aftermath, Sighting(number, line), "aftermath")
                self._attempt.closed |= Milestone.CLOSED in milestones
        elif line.raised and not _handled(line):
            self._wrapped = self._keep(self._attempt.unexplained, Sighting(number, line), "unexplained")

    def _pass(self, milestones: set[Milestone], number: int, line: Line) -> None:
        launch = LAUNCH.search(line.body[:2000]) if Milestone.COMMAND in milestones else None
        if launch and (line.level or "usage:" in line.body or "error:" in line.body or line.body.endswith("`.")):
            launch = None
        if launch or Milestone.START in milestones:
            if self._attempt.ended or (launch and self._attempt.failed):
                self._next_attempt(Facts(self._attempt.facts))
            self._attempt.begun = True
        if launch:
            self._attempt.facts.command_text = mask(line.body[launch.start() :][:4000], self.secrets)
            self._in_command = True
        came_up = milestones & {Milestone.LOADED, Milestone.READY}
        if came_up and not self._attempt.closed and not is_echoed_source(line, self._history):
            self._attempt.ready = self._order
            self._attempt.serving |= Milestone.READY in milestones
        if Milestone.TRACEBACK in milestones and not _handled(line):
            self._attempt.broken = self._attempt.broken or Sighting(number, line)
        self._chained |= Milestone.CHAIN in milestones

    def _note_own(self, number: int, line: Line, own: re.Match[str]) -> None:
        if self._attempt.failed:
            self._next_attempt(Facts(self._attempt.facts))
        message, *fixes = mask(line.body[own.start() :][:4000], self.secrets).split(" fix: ")
        line = Line(line.process, "", message.strip(), False)
        self._own = Sighting(number, line, cause=_CAUSES[own[1]], own_fixes=[fix.strip() for fix in fixes])
        self._keep(self._attempt.sightings, self._own, "own")

    def _match_signs(self, number: int, line: Line, cues: list[tuple[str, Cue]]) -> bool:
        signs = [(phrase, *cue) for phrase, cue in cues if isinstance(cue, tuple)]
        if not signs or is_echoed_source(line, self._history):
            return False
        handled = _handled(line)
        if all(self._kept[sign, handled] >= PER_KIND for _, _, sign in signs):
            return True
        stack = stack_of(line, self._history)
        at = max(line.body.lower().find(signs[0][0].partition(" * ")[0]), 0)
        near = line.body[max(at - NEAR, 0) : at + NEAR]
        fitting = [found for found in signs if found[2].fits(near, [text for _, text in stack])]
        if not fitting:
            return False
        phrase, cause, sign = max(fitting, key=lambda found: (found[2].weight, found[2].conditions, len(found[0])))
        before = line.body[max(at - 300, 0) : at]
        quoted = not (line.raised or line.level or line.process) and bool(PROSE.search(before))
        if self._attempt.closed and line.raised and not self._chained:
            self._next_attempt(self._attempt.facts)
        sighting = Sighting(number, line, stack, cause, sign, phrase, handled or sign.warning, quoted, self._chained)
        self._chained = False
        self._keep(self._attempt.sightings, sighting, sign)
        return True

    def _keep(self, kept: list[Sighting], sighting: Sighting, kind: object) -> Sighting | None:
        sighting.serving, sighting.order = self._attempt.serving, self._order
        self._kept[kind, sighting.handled] += 1
        if self._kept[kind, sighting.handled] > PER_KIND:
            return None
        kept.append(sighting)
        return sighting


def _present(text: str, candidates: list[tuple[str, Cue]]) -> list[tuple[str, Cue]]:
    lowered = " ".join(text.lower().split()) if candidates else ""
    return [(phrase, cue) for phrase, cue in candidates if contains(lowered, phrase)]


def _sign_cues(text: str) -> list[tuple[str, Cue]]:
    return [found for found in _present(text, _INDEX.candidates(shape_of(text))) if isinstance(found[1], tuple)]


def _handled(line: Line) -> bool:
    return not (line.raised and not line.level) and (
        line.level in ("DEBUG", "INFO", "WARNING", "WARN") or bool(HANDLED.search(line.body[:1000]))
    )
