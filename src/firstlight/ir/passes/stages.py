"""Cuts a program into the stages of a pipeline."""

from collections.abc import Sequence

from firstlight.ir.ops import Attention, Op, Receive, Send, WriteCache
from firstlight.ir.program import Program
from firstlight.ir.values import Value


def _with_borrowed_caches(ops: list[Op], start: int, end: int) -> list[Op]:
    """A stage that reads the cache of an earlier one writes a copy of its own."""
    read = {op.cache for op in ops[start:end] if isinstance(op, Attention)}
    read -= {op.cache for op in ops[start:end] if isinstance(op, WriteCache)}
    return [op for op in ops[:start] if isinstance(op, WriteCache) and op.cache in read] + ops[start:end]


def stage_of(program: Program, cuts: Sequence[int], stage: int) -> Program:
    """`cuts` holds the index of the first op of each stage but the first. Whatever a later stage reads is passed on."""
    edges = [0, *cuts, len(program.ops)]
    stages = [_with_borrowed_caches(program.ops, *edges[index : index + 2]) for index in range(len(edges) - 1)]

    def crossing(into: int) -> list[Value]:
        if into in (0, len(stages)):
            return []
        needed = {value for ops in stages[into:] for op in ops for value in op.reads}
        return [op.result for op in program.ops[: edges[into]] if op.result and op.result in needed]

    ops = [*map(Receive, crossing(stage)), *stages[stage], *map(Send, crossing(stage + 1))]
    read = {value for op in ops for value in op.reads}
    inputs = {name: value for name, value in program.inputs.items() if value in read}
    return Program(ops, inputs, program.outputs if stage == len(cuts) else {})
