"""Drops the rows that need no logits as early as possible: in a prompt, nearly all of the last layer's work."""

import dataclasses

from firstlight.ir.ops import Op, Select
from firstlight.ir.program import Program
from firstlight.ir.values import Value


def _is_plain_select(op: Op) -> bool:
    return isinstance(op, Select) and op.span == 1


def _prunable(program: Program) -> set[Op]:
    """The row-wise ops whose results are read only in the selected rows."""
    needed_whole, found = set(program.outputs.values()), set()
    for op in reversed(program.ops):
        if op.rowwise and op.result and not op.result.selected and op.result not in needed_whole:
            found.add(op)
        elif not _is_plain_select(op):
            needed_whole.update(op.reads)
    return found


def prune_rows(program: Program) -> Program:
    prunable, ops = _prunable(program), list[Op]()
    selected: dict[Value, Value] = {}  # each value's selected rows
    renamed: dict[Value, Value] = {}  # the results of the selections that moved
    for op in program.ops:
        if op not in prunable and not _is_plain_select(op):
            ops.append(op.rewired(renamed))
            continue
        for value in op.reads:
            if value not in selected:
                selected[value] = dataclasses.replace(value, selected=True)
                ops.append(Select(value, selected[value]))
        if isinstance(op, Select):
            renamed[op.out] = selected[op.x]
        elif op.result:
            selected[op.result] = dataclasses.replace(op.result, selected=True)
            ops.append(op.rewired(selected))
    return Program(ops, program.inputs, {name: renamed.get(value, value) for name, value in program.outputs.items()})
