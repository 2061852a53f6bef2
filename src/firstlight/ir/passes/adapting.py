"""Makes room for LoRA adapters in a program's products and embeddings. It follows fusion, and undoes none of it."""

import dataclasses
from collections.abc import Container

import numpy as np

from firstlight.ir import ops
from firstlight.ir.adapters import SLOTS, Adapters
from firstlight.ir.program import Program
from firstlight.ir.values import Value
from firstlight.ir.weights import Matrix, Origin

HEAD = "lm_head"


def _of_product(matrix: Matrix) -> Origin:
    if (origin := matrix.origin) is None:
        return Origin.whole("", matrix.outputs, matrix.inputs)
    if origin.is_embedding:  # a tied output layer has factors of its own
        return dataclasses.replace(origin, module=HEAD, is_embedding=False)
    return origin.of_columns(np.frombuffer(matrix.order, np.int32)) if matrix.order else origin


def origins(op: ops.Op) -> list[tuple[Origin, Matrix]]:
    """What an op multiplies by, if adapters can change that."""
    if isinstance(op, ops.Linear):
        return [(_of_product(matrix), matrix) for matrix in op.projection.matrices]
    if isinstance(op, ops.Embed) and (own := op.table.origin):
        return [(Origin(own.module, own.shape[::-1], own.columns, own.rows, is_embedding=True), op.table)]
    return []


def with_adapters(program: Program, modules: Container[str], count: int, rank: int) -> Program:
    slots, selected, adapted = Value(1), Value(1, selected=True), list[ops.Op]()
    for op in program.ops:
        parts = tuple(origin for origin, _ in origins(op))
        if not isinstance(op, (ops.Linear, ops.Embed)) or not any(part.module in modules for part in parts):
            adapted.append(op)
            continue
        adapters = Adapters(parts, count, rank, isinstance(op, ops.Linear) and op.projection.gated)
        adapted.append(dataclasses.replace(op, adapters=adapters, slots=selected if op.out.selected else slots))
    if any(selected in op.reads for op in adapted):
        adapted.insert(0, ops.Select(slots, selected))
    return Program(adapted, program.inputs | {SLOTS: slots}, program.outputs)
