"""Gives each value its memory. Values whose lives do not overlap share a buffer."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from firstlight.ir.ops import Op, Slice
from firstlight.ir.program import Program
from firstlight.ir.values import Value


@dataclass(frozen=True, eq=False)
class Buffer:
    width: int
    float32: bool
    selected: bool


class Place(NamedTuple):
    buffer: Buffer
    first: int = 0  # column


def _kind(item: Value | Buffer) -> tuple[int, bool, bool]:
    return item.width, item.float32, item.selected


def _owners(program: Program) -> dict[Value, Value]:
    """For each slice, the value whose memory it lies in."""
    owners: dict[Value, Value] = {}
    for op in program.ops:
        if isinstance(op, Slice):
            owners[op.out] = owners.get(op.x, op.x)
    return owners


def _overwritten(op: Op, dying: list[Value], owners: dict[Value, Value]) -> Value | None:
    """An input whose memory the result can take: it dies here, and the op reads no slice of it."""
    sliced = {owners[value] for value in op.reads if value in owners}
    offered = (op.operands[name] for name in op.in_place if name in op.operands)
    fitting = (value for value in offered if op.result and _kind(value) == _kind(op.result))
    return next((value for value in fitting if value in dying and value not in sliced), None)


def plan_buffers(program: Program) -> dict[Value, Place]:
    """The buffer that was freed last is taken first, because it is the likeliest to be in the processor's cache."""
    owners, last_use = _owners(program), dict[Value, Op | None]()
    for op in program.ops:
        last_use |= {owners.get(value, value): op for value in (*op.reads, op.result) if value}
    last_use |= {owners.get(value, value): None for value in (*program.inputs.values(), *program.outputs.values())}
    deaths: dict[Op | None, list[Value]] = defaultdict(list)
    for value, last in last_use.items():
        deaths[last].append(value)

    places = {value: Place(Buffer(*_kind(value))) for value in program.inputs.values()}
    free: dict[tuple[int, bool, bool], list[Buffer]] = defaultdict(list)
    for op in program.ops:
        dying = deaths[op]
        if isinstance(op, Slice):
            places[op.out] = Place(places[op.x].buffer, places[op.x].first + op.first)
        elif op.result and (taken := _overwritten(op, dying, owners)):
            places[op.result] = places[taken]
            dying.remove(taken)
        elif op.result:
            spare = free[_kind(op.result)]
            places[op.result] = Place(spare.pop() if spare else Buffer(*_kind(op.result)))
        for value in dying:
            free[_kind(value)].append(places[value].buffer)
    return places


def buffers_of(places: dict[Value, Place]) -> list[Buffer]:
    return list(dict.fromkeys(place.buffer for place in places.values()))
