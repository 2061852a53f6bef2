"""How much of each pool one sequence needs."""

from firstlight.ir.state import blocks_for


def least_blocks(window: int, context: int, step_tokens: int) -> int:
    """The pool in which one sequence of up to `context` tokens runs to its end. Window 0 is full attention.

    A windowed group holds a step's tokens, and the window that the first of them looks back on.
    """
    whole = blocks_for(context)
    return min(whole, blocks_for(window - 1) + blocks_for(step_tokens)) if window else whole


def least_slots(drafting: bool) -> int:
    """One sequence's own state and, with drafts, the copy that it returns to. Snapshots need slots beyond these."""
    return 2 if drafting else 1
