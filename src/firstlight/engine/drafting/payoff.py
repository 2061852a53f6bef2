"""Whether a guess is worth its time, from how earlier guesses fared and how long steps take under this load."""

from collections import defaultdict
from collections.abc import Iterable

MEMORY = 24  # observations, roughly, in each average
USUAL_ACCEPTANCE = 0.6  # until there is evidence
FREE_ROWS = 10  # likewise: reading the weights takes as long as the arithmetic of this many rows
LEVELS = 5  # of confidence
OUTLIER = 2  # a time counts as at most this many times what was expected


class _Average:
    """Of everything so far at first, and later of the recent past. The first value counts `weight` times."""

    def __init__(self, value: float = 0, weight: int = 0) -> None:
        self.value, self._count = value, weight

    def add(self, sample: float) -> None:
        self._count = min(self._count + 1, MEMORY)
        self.value += (sample - self.value) / self._count


class _Load:
    """Steps that decode about the same number of sequences."""

    def __init__(self) -> None:
        self.seconds, self.rows, self._squares, self._products = (_Average() for _ in range(4))
        self.drafting, self.tokens = _Average(), _Average()
        self.one_pass = _Average()  # of the drafter

    def add(self, rows: int, seconds: float, drafting: float, tokens: int) -> None:
        if self.seconds.value:
            seconds = min(seconds, OUTLIER * self.seconds.value * max(1, rows / self.rows.value))
        self.seconds.add(seconds)
        self.rows.add(rows)
        self._squares.add(rows * rows)
        self._products.add(rows * seconds)
        self.drafting.add(min(drafting, seconds))
        self.tokens.add(tokens)

    @property
    def row_seconds(self) -> float:
        """The slope of time over rows. Where the rows have hardly varied, it leans on FREE_ROWS."""
        rows, seconds = self.rows.value, self.seconds.value
        leaning = (rows / 8) ** 2
        covariance = self._products.value - rows * seconds + leaning * seconds / (rows + FREE_ROWS)
        slope = covariance / (self._squares.value - rows * rows + leaning)
        return min(max(slope, seconds / (rows + 8 * FREE_ROWS)), seconds / rows)

    @property
    def token_seconds(self) -> float:
        return (self.seconds.value + self.drafting.value) / self.tokens.value


class Payoff:
    """A guess that stands saves the time that a token takes now. Any guess costs a row, and its share of a pass."""

    def __init__(self) -> None:
        self._acceptance = _Average(USUAL_ACCEPTANCE, 3)
        self._by_level = [_Average((level + 1) / (LEVELS + 0.5), 3) for level in range(LEVELS)]
        self._loads: dict[int, _Load] = defaultdict(_Load)
        self._load, self._sequences = _Load(), 0

    def set_load(self, sequences: int) -> None:
        self._load, self._sequences = self._loads[(sequences**2).bit_length()], sequences

    @property
    def is_measured(self) -> bool:
        return self._load.tokens.value > 0

    @property
    def row_seconds(self) -> float:
        return self._load.row_seconds

    def chance(self, confidence: float) -> float:
        """That a guess stands, if those before it do."""
        return self._level(confidence).value

    def is_worth_a_row(self, chance: float) -> bool:
        return self._gain(chance) > 0

    def is_worth_a_pass(self, chances: Iterable[float]) -> bool:
        """For drafts that stand so far with these chances."""
        gains = (self._gain(chance * self._acceptance.value) for chance in chances)
        return sum(gain for gain in gains if gain > 0) > self._load.one_pass.value

    def observe_guess(self, confidence: float, stood: bool) -> None:
        self._acceptance.add(stood)
        self._level(confidence).add(stood)

    def observe_pass(self, sequences: int, seconds: float) -> None:
        if 2 * sequences > self._sequences:
            usual = self._load.one_pass
            usual.add(min(seconds, OUTLIER * usual.value or self._load.seconds.value / 4))

    def observe_step(self, rows: int, seconds: float, drafting: float, tokens: int) -> None:
        """One that only decoded. `drafting` is the time that its drafts took."""
        self._load.add(rows, seconds, drafting, tokens)

    def _level(self, confidence: float) -> _Average:
        return self._by_level[min(int(confidence * LEVELS), LEVELS - 1)]

    def _gain(self, chance: float) -> float:
        return chance * self._load.token_seconds - self._load.row_seconds
