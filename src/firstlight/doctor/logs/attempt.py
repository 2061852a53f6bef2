"""What was seen in one attempt to start."""

from dataclasses import dataclass, field

from firstlight.doctor.catalogue.entry import Sign, Weight
from firstlight.doctor.logs.facts import Facts
from firstlight.doctor.logs.rebuilding import Line, Numbered
from firstlight.errors import Cause


@dataclass
class Sighting:
    """A line that bears on a failure."""

    number: int
    line: Line
    stack: tuple[Numbered, ...] = ()
    cause: Cause = Cause.UNKNOWN
    sign: Sign | None = None
    phrase: str = ""
    handled: bool = False  # only a warning: the program carried on
    quoted: bool = False  # in a person's sentence
    chained: bool = False  # raised while another exception was being handled
    serving: bool = False  # after the server was ready
    own_fixes: list[str] | None = None  # of firstlight's own error
    order: int = 0  # among all that was noted; line numbers repeat where breaks were lost

    @property
    def weight(self) -> Weight:
        if self.sign:
            return self.sign.weight
        return Weight.GUESS if self.own_fixes is None else Weight.PROOF


@dataclass
class Attempt:
    facts: Facts
    begun: bool = False  # the log shows its start
    ready: int = 0  # the order of the last line that says that the engine came up
    serving: bool = False
    sightings: list[Sighting] = field(default_factory=list)
    unexplained: list[Sighting] = field(default_factory=list)  # exceptions that the catalogue does not know
    aftermath: list[Sighting] = field(default_factory=list)  # lines that say only that it failed
    broken: Sighting | None = None  # where a traceback began
    closed: bool = False

    @property
    def failed(self) -> bool:
        return bool(self.aftermath or self.unexplained) or any(not (s.handled or s.quoted) for s in self.sightings)

    @property
    def ended(self) -> bool:
        """Whether a start-up banner must belong to another attempt. A logged error alone may have been survived."""
        errors = [s for s in (*self.sightings, *self.unexplained) if not (s.handled or s.quoted)]
        return bool(self.ready or self.aftermath) or any(not s.line.level or s.weight is Weight.PROOF for s in errors)
