"""Records a program once, and plays it in one native call a step with the GIL released."""

import ctypes
import itertools
import weakref
from functools import singledispatchmethod

import numpy as np

from firstlight.backends.backend import Advance, Capacity, ProcessGroup
from firstlight.backends.cpu import abi
from firstlight.backends.cpu.cache import allocate_cache
from firstlight.backends.cpu.memory import CACHE_LINE, Arena, round_up
from firstlight.backends.cpu.packing import Packer
from firstlight.backends.cpu.screen import allocate_screen, screened_layer
from firstlight.errors import Cause, StartError
from firstlight.ir import ops
from firstlight.ir.batch import Batch, Result, Samples
from firstlight.ir.floats import BFLOAT16, Array, to_bfloat16, to_float32


def _address(array: Array) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


class Tape:
    def __init__(
        self,
        program: ops.Program,
        threads: int,
        kernels: dict[str, str],
        capacity: Capacity,
        advance: Advance,
        process_group: ProcessGroup | None,
    ) -> None:
        self._library = abi.library()
        self._pool = self._library.fl_pool_create(threads)
        if not self._pool:
            message = f"The system would not start {threads} threads."
            raise StartError(Cause.HOST_OUT_OF_MEMORY, message, "pass a smaller --threads, or raise `ulimit -u`")
        # Not at exit: a daemon thread may still be inside a step then.
        weakref.finalize(self, self._library.fl_pool_destroy, self._pool).atexit = False
        self._inputs, self._outputs = program.inputs, program.outputs
        self._arena = Arena()
        self._arrays = {buffer: self._allocate(buffer, capacity) for buffer in program.buffers}
        self._cache = allocate_cache(program, capacity.blocks, self._arena)
        self._screened = screened_layer(program)
        packer = Packer(self._pool, self._arena, advance)
        self._process_group, self._arguments = process_group, list[ctypes.Structure]()
        self._parts: list[ctypes.Array[abi.Op] | ops.Op] = []  # the tape is cut wherever Python has to act
        for has_kernel, run in itertools.groupby(program.ops, lambda op: op.has_kernel):
            group = list(run)
            entries = [self._entry(op, kernels[op.slot], packer) for op in group if has_kernel]
            self._parts += [(abi.Op * len(entries))(*entries)] if has_kernel else group
        self.seconds: Array | None = None  # set to an array of float64, one an op with a kernel, to collect a profile

    def _entry(self, op: ops.Op, kernel: str, packer: Packer) -> abi.Op:
        if not (kernel_set := abi.kernel_set(kernel.removeprefix("cpu."))):
            raise StartError(Cause.CPU_INSTRUCTION_UNSUPPORTED, f"This CPU cannot run {kernel}.")
        self._arguments.append(self._record(op, packer))
        return abi.Op(abi.OP_KINDS.index(op.name), kernel_set, ctypes.addressof(self._arguments[-1]))

    def run(self, batch: Batch) -> Result:
        for name, buffer in self._inputs.items():
            self._rows(buffer, batch)[:] = batch.inputs[name] if buffer.wide else to_bfloat16(batch.inputs[name])
        sampling, top_width = batch.sampling, batch.sampling.top_width
        out = Samples.empty(len(batch.selected), top_width)
        native = abi.Batch(
            len(batch.tokens),
            len(batch.selected),
            len(batch.computed),
            *map(_address, (batch.tokens, batch.selected, batch.starts, batch.computed, batch.table_starts)),
            *map(_address, (batch.tables, sampling.rows, sampling.edits, sampling.masks)),
            top_width,
            *map(_address, (out.tokens, out.logprobs, out.ranks, out.top_tokens, out.top_logprobs)),
        )
        played = 0
        for part in self._parts:
            if isinstance(part, ops.Op):
                self._act(part, batch)
                continue
            seconds = None if self.seconds is None else _address(self.seconds[played:])
            if self._library.fl_play(self._pool, part, len(part), ctypes.byref(native), seconds):
                raise MemoryError("the kernels could not get scratch memory")
            played += len(part)
        outputs = {name: to_float32(self._rows(buffer, batch)) for name, buffer in self._outputs.items()}
        return Result(out, outputs)

    def _act(self, op: ops.Op, batch: Batch) -> None:
        if isinstance(op, ops.Collective) and self._process_group:
            self._process_group.exchange(op, lambda buffer: self._rows(buffer, batch))
        elif not isinstance(op, ops.Inject):
            raise NotImplementedError(op.name)
        elif (values := batch.input_for(op.source, op.out.selected)) is not None:
            self._rows(op.out, batch)[:] += values

    def _rows(self, buffer: ops.Buffer, batch: Batch) -> Array:
        return self._arrays[buffer][: len(batch.selected if buffer.selected else batch.tokens), : buffer.width]

    def _allocate(self, buffer: ops.Buffer, capacity: Capacity) -> Array:
        dtype = np.dtype(np.float32) if buffer.wide else BFLOAT16
        # An odd number of cache lines, so that the rows of a tile fall into different sets.
        lines = round_up(round_up(buffer.width, abi.STRIP) * dtype.itemsize, CACHE_LINE) // CACHE_LINE | 1
        rows = capacity.selected if buffer.selected else capacity.tokens
        return self._arena.zeros((rows, lines * CACHE_LINE // dtype.itemsize), dtype)

    def _buffers(self, *buffers: ops.Buffer) -> list[abi.Buffer]:
        return [
            abi.Buffer(
                _address(self._arrays[item]), self._arrays[item].strides[0], item.width, item.wide, item.selected
            )
            for item in buffers
        ]

    @singledispatchmethod
    def _record(self, op: ops.Op, packer: Packer) -> ctypes.Structure:
        raise NotImplementedError(op.name)

    @_record.register
    def _embed(self, op: ops.Embed, packer: Packer) -> ctypes.Structure:
        return abi.Embed(packer.matrix((op.table,)), *self._buffers(op.out), op.first_token, op.table.outputs)

    @_record.register
    def _norm(self, op: ops.Norm, packer: Packer) -> ctypes.Structure:
        return abi.Norm(*self._buffers(op.x, op.out), packer.vector(op.weight), packer.vector(op.bias), op.eps)

    @_record.register
    def _linear(self, op: ops.Linear, packer: Packer) -> ctypes.Structure:
        weights = packer.matrix(op.matrices, op.gated), packer.vector(*op.biases, gated=op.gated)
        screen = allocate_screen(op, self._arena) if op is self._screened else abi.Screen()
        return abi.Linear(*self._buffers(op.x, op.out), *weights, op.activation, op.accumulate, screen)

    @_record.register
    def _rope(self, op: ops.Rope, packer: Packer) -> ctypes.Structure:
        norms = packer.vector(op.query_norm), packer.vector(op.key_norm)
        return abi.Rope(*self._buffers(op.qkv, op.rotary, op.queries), self._cache[op.layer], *norms, op.eps)

    @_record.register
    def _attention(self, op: ops.Attention, packer: Packer) -> ctypes.Structure:
        return abi.Attention(*self._buffers(op.queries, op.out), self._cache[op.layer], op.window, op.causal)

    @_record.register
    def _select(self, op: ops.Select, packer: Packer) -> ctypes.Structure:
        return abi.Select(*self._buffers(op.x, op.out))

    @_record.register
    def _sample(self, op: ops.Sample, packer: Packer) -> ctypes.Structure:
        return abi.Sample(*self._buffers(op.logits))

    @_record.register
    def _experts(self, op: ops.Experts, packer: Packer) -> ctypes.Structure:
        weights = packer.matrices(zip(op.gates, op.ups, strict=True), gated=True), packer.matrices(zip(op.downs))
        return abi.Experts(*self._buffers(op.x, op.logits, op.out), *weights, op.chosen, op.normalize, op.accumulate)

    @_record.register
    def _reorder(self, op: ops.Reorder, packer: Packer) -> ctypes.Structure:
        return abi.Reorder(*self._buffers(op.x, op.out), packer.vector(op.order))
