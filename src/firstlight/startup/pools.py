"""Shares the cache's memory among pools: one of blocks for each window, and one of slots for recurrent state."""

import bisect
from dataclasses import dataclass

from firstlight.backends.backend import Target
from firstlight.backends.dispatch import block_bytes, slot_bytes
from firstlight.ir.program import Program
from firstlight.ir.state import BLOCK_TOKENS, FULL, RecurrentState, blocks_for
from firstlight.scheduler.sizes import least_blocks, least_slots

SLOTS = -1  # the key of the recurrent state's pool; the others go by their window
USUAL_TOKENS = 2048  # the length of sequence for which the pools are balanced
FEW_SEQUENCES = 8  # that many can run, before a context that nobody asked for takes the rest
SPARE_SEQUENCES = 32  # beyond those that may run, for the prefix cache
Pools = dict[int, int]  # a number for each pool


def unit_bytes(program: Program, target: Target) -> Pools:
    """The size of a block or a slot."""
    units = {window: block_bytes(target, program.caches(window)) for window in program.windows}
    states = program.parts(RecurrentState)
    return units | ({SLOTS: max(1, slot_bytes(target, states))} if states else {})


def total_bytes(units: Pools, counts: Pools) -> int:
    return sum(size * counts[pool] for pool, size in units.items())


@dataclass(frozen=True)
class Demand:
    """What the scheduler will ask of the pools."""

    step_tokens: int
    sequences: int
    drafting: bool

    def least(self, units: Pools, context: int) -> Pools:
        """For one sequence of the whole context."""
        return {
            pool: least_slots(self.drafting) if pool == SLOTS else least_blocks(pool, context, self.step_tokens)
            for pool in units
        }

    def running(self, units: Pools, context: int) -> Pools:
        """What each sequence of that length holds while it decodes."""
        return Demand(1, 1, self.drafting).least(units, context)

    def comfortable_bytes(self, units: Pools, context: int) -> int:
        return total_bytes(units, self.least(units, context)) + self._few_bytes(units, context)

    def longest_context(self, units: Pools, budget: int, most: int, insists: bool) -> int:
        """Unless it `insists` on the length, some memory is first kept for other sequences' windows and state."""

        def longest(limit: int) -> int:
            def cost(blocks: int) -> int:
                return total_bytes(units, self.least(units, blocks * BLOCK_TOKENS))

            return min(most, bisect.bisect_right(range(1, blocks_for(most) + 1), limit, key=cost) * BLOCK_TOKENS)

        kept = 0 if insists or FULL not in units else min(budget // 4, self._few_bytes(units, most))
        return longest(budget - kept) or longest(budget)

    def sizes(self, units: Pools, budget: int, context: int) -> Pools:
        """Windows and state get room for as many usual sequences as all the pools can hold. The rest is FULL's."""
        counts, usual = self.least(units, context), self._usual(units, context)
        bounded = {pool: size for pool, size in units.items() if pool != FULL}
        if bounded:
            more = (budget - total_bytes(units, counts)) / total_bytes(bounded, usual)
            if FULL in units:
                balanced = (budget - total_bytes(bounded, counts)) / total_bytes(units, usual)
                more = min(more, balanced, self.sequences + SPARE_SEQUENCES)
            counts |= {pool: counts[pool] + int(more * usual[pool]) for pool in bounded}
        return counts | ({FULL: (budget - total_bytes(bounded, counts)) // units[FULL]} if FULL in units else {})

    def _usual(self, units: Pools, context: int) -> Pools:
        """A sequence with recurrent state also leaves a snapshot."""
        running = self.running(units, min(context, USUAL_TOKENS))
        return {pool: count + (pool == SLOTS) for pool, count in running.items()}

    def _few_bytes(self, units: Pools, context: int) -> int:
        usual = self._usual(units, context) | {FULL: 0}
        return min(self.sequences, FEW_SEQUENCES) * total_bytes(units, usual)
