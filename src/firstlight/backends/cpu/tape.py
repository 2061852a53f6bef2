"""Records a program once, and plays it in one native call a step with the GIL released."""

import ctypes
import itertools
import os
from typing import Any

import numpy as np

from firstlight.backends.backend import Advance, Capacity, Gate, ProcessGroup, Target
from firstlight.backends.cpu import abi, layouts
from firstlight.backends.cpu.adapters import AdapterTables
from firstlight.backends.cpu.cache import allocate_caches, allocate_states
from firstlight.backends.cpu.memory import CACHE_LINE, Arena, SpreadArena, round_up
from firstlight.backends.cpu.packing import Packer
from firstlight.backends.cpu.shared_group import RANK_GONE, SharedGroup
from firstlight.errors import Cause, LinkError, StartError
from firstlight.hardware.host import allowed_cpus
from firstlight.hardware.placement import place_threads
from firstlight.ir import ops
from firstlight.ir.activations import Activation
from firstlight.ir.adapters import AdapterOrder, Adapters
from firstlight.ir.batch import NO_INDICES, Batch, Result, Samples
from firstlight.ir.floats import BFLOAT16, Array
from firstlight.ir.ops.sample import report_listed
from firstlight.ir.passes.buffers import Buffer, buffers_of, plan_buffers
from firstlight.ir.program import Program
from firstlight.ir.state import KvCache, LatentCache, RecurrentState
from firstlight.ir.values import Value
from firstlight.ir.weights import Matrix, Projection, Projections, Vector
from firstlight.threads import on_release


def _address(array: Array) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


class Tape:
    def __init__(
        self,
        program: Program,
        target: Target,
        kernels: dict[str, str],
        capacity: Capacity,
        advance: Advance,
        process_group: ProcessGroup | None,
    ) -> None:
        self._library = abi.library()
        self._threads, self._pid, self._own_pool = target.threads, 0, 0
        self._placement = place_threads(target.threads, allowed_cpus())
        self._inputs, self._outputs, self._windows = program.inputs, program.outputs, program.windows
        self._logits = next((op.logits for op in program.ops if isinstance(op, ops.Sample)), None)
        self._arena, places = Arena(), plan_buffers(program)
        buffers = {buffer: self._allocate(buffer, capacity) for buffer in buffers_of(places)}
        self._arrays = {value: buffers[place.buffer][:, place.first :] for value, place in places.items()}
        self._caches = allocate_caches(program, capacity.blocks, self._arena, target.fp8_cache)
        self._states = allocate_states(program, capacity.slots, self._arena)
        self._weights = SpreadArena(self._placement) if len(self._placement.nodes) > 1 else self._arena
        packer = Packer(self._pool, self._weights, advance, target.int8_inputs)
        self._process_group, self._arguments = process_group, list[ctypes.Structure]()
        self._adapters = AdapterTables(self._arena)
        self._parts: list[Any] = []  # runs of native ops, cut wherever Python has to act
        active = [op for op in program.ops if not isinstance(op, ops.Slice)]
        self.native_ops = list(filter(self._is_native, active))
        for is_native, run in itertools.groupby(active, self._is_native):
            group = list(run)
            entries = [self._entry(op, kernels, packer) for op in group if is_native]
            self._parts += [(layouts.FlOp * len(entries))(*entries)] if is_native else group
        self.seconds: Array | None = None  # set to an array of float64, one a native op, to collect a profile

    @property
    def _pool(self) -> int:
        """A forked child has none of its parent's threads, so it starts its own."""
        if self._pid != os.getpid():
            if not (pool := self._library.fl_pool_create(self._threads)):
                message = f"The system would not start {self._threads} threads."
                raise StartError(Cause.HOST_OUT_OF_MEMORY, message, "pass a smaller --threads, or raise `ulimit -u`")
            # Not at exit: a daemon thread may still be inside a step then.
            on_release(self, self._library.fl_pool_destroy, pool).atexit = False
            if cpus := self._placement.cpus:
                self._library.fl_pool_pin(pool, (ctypes.c_int32 * len(cpus))(*cpus))
            self._own_pool, self._pid = pool, os.getpid()
        return self._own_pool

    def load_adapter(self, order: AdapterOrder) -> None:
        self._adapters.follow(order)

    def set_gate(self, gate: Gate) -> None:
        self._library.fl_pool_gate(self._pool, gate)

    @property
    def scratch_bytes(self) -> int:
        """What the kernels have borrowed so far."""
        return int(self._library.fl_scratch_bytes(self._pool))

    def count_tasks(self, batch: Batch) -> list[list[int]]:
        """Runs a step, and gives for each native op how many tasks each of its jobs had."""
        log = np.zeros(1 << 16, np.int64)
        self._library.fl_pool_record(self._pool, _address(log), len(log))
        try:
            self.run(batch)
        finally:
            self._library.fl_pool_record(self._pool, None, 0)
        entries = log[1 : 1 + log[0]]
        return [jobs[1:].tolist() for jobs in np.split(entries, np.flatnonzero(entries == 0)[1:])]

    def run(self, batch: Batch) -> Result:
        for name, value in self._inputs.items():
            self._rows(value, batch)[:] = batch.inputs[name]
        sampling, top_width = batch.sampling, batch.sampling.top_width
        out = Samples.empty(len(batch.selected), top_width)
        tables = np.concatenate([NO_INDICES, *(batch.tables[window] for window in self._windows)])
        native = layouts.FlBatch(
            len(batch.tokens),
            len(batch.selected),
            len(batch.computed),
            top_width,
            *map(_address, (batch.tokens, batch.selected, batch.starts, batch.computed, batch.table_starts, tables)),
            *map(_address, (batch.state_sources, batch.state_slots, batch.state_saves)),
            *map(_address, (sampling.rows, sampling.edits, sampling.masks)),
            *map(_address, (out.tokens, out.ranks, out.top_tokens, out.logprobs, out.top_logprobs)),
        )
        played = 0
        for part in self._parts:
            if isinstance(part, ops.Op):
                self._act(part, batch)
                continue
            seconds = None if self.seconds is None else _address(self.seconds[played:])
            if status := self._library.fl_play(self._pool, part, len(part), ctypes.byref(native), seconds):
                raise MemoryError("the kernels could not get scratch memory") if status == 1 else LinkError(RANK_GONE)
            played += len(part)
        if sampling.listed and self._logits:
            report_listed(out, sampling, self._rows(self._logits, batch))
        outputs = {name: self._rows(value, batch).astype(np.float32) for name, value in self._outputs.items()}
        return Result(out, outputs)

    def _is_native(self, op: ops.Op) -> bool:
        return op.has_kernel or (isinstance(op, ops.Collective) and isinstance(self._process_group, SharedGroup))

    def _act(self, op: ops.Op, batch: Batch) -> None:
        if isinstance(op, ops.Collective) and self._process_group:
            self._process_group.exchange(op, lambda value: self._rows(value, batch))
        elif isinstance(op, ops.Inject):
            out, added = self._rows(op.out, batch), batch.input_for(op.source, op.out.selected)
            out[:] = self._rows(op.x, batch)  # NumPy skips this where both are one array
            if added is not None:
                out += added
        else:
            raise NotImplementedError(op.name)

    def _rows(self, value: Value, batch: Batch) -> Array:
        return self._arrays[value][: len(batch.selected if value.selected else batch.tokens), : value.width]

    def _allocate(self, buffer: Buffer, capacity: Capacity) -> Array:
        dtype = np.dtype(np.float32) if buffer.float32 else BFLOAT16
        # A strip to spare, in an odd number of cache lines, so that the rows of a tile fall into different sets.
        lines = round_up((buffer.width + layouts.STRIP) * dtype.itemsize, CACHE_LINE) // CACHE_LINE | 1
        rows = capacity.selected if buffer.selected else capacity.tokens
        return self._arena.zeros((rows, lines * CACHE_LINE // dtype.itemsize), dtype)

    def _entry(self, op: ops.Op, kernels: dict[str, str], packer: Packer) -> Any:
        if isinstance(op, ops.Collective) and isinstance(self._process_group, SharedGroup):
            return self._process_group.entry(op, self._buffer, self._arena.keep)
        kernel = kernels[op.slot]
        if not (kernel_set := abi.kernel_set(kernel.removeprefix("cpu."))):
            raise StartError(Cause.CPU_INSTRUCTION_UNSUPPORTED, f"This CPU cannot run {kernel}.")
        given = {
            name: self._argument(part, packer, kernel_set) for name, part in op.arguments.items() if part is not None
        }
        self._arguments.append(layouts.ARGUMENTS[op.name](**given))
        return layouts.FlOp(layouts.OP_KINDS[op.name], kernel_set, ctypes.addressof(self._arguments[-1]))

    def _buffer(self, value: Value) -> Any:
        array = self._arrays[value]
        return layouts.FlBuffer(_address(array), array.strides[0], value.width, value.float32, value.selected)

    def _argument(self, part: object, packer: Packer, kernel_set: int) -> object:
        """A field of an op, as layouts.C_TYPES has it."""
        match part:
            case Value():
                return self._buffer(part)
            case Vector():
                return packer.vector(part)
            case Matrix():
                return packer.matrix((part,))
            case Projection():
                return packer.projection(part, kernel_set)
            case Projections():
                return packer.projections(part, kernel_set)
            case Adapters():
                return self._adapters.argument(part)
            case Activation(function, limit, alpha):
                return layouts.FlActivation(function, limit, alpha)
            case KvCache() | LatentCache():
                return self._caches[part]
            case RecurrentState():
                return self._states[part]
        return part
