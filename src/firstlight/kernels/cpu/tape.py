"""Records a program once, and plays it in one native call a step with the GIL released."""

import ctypes
import weakref
from functools import singledispatchmethod

import numpy as np

from firstlight.errors import Cause, StartError
from firstlight.kernels import ops
from firstlight.kernels.backend import Advance, Capacity
from firstlight.kernels.batch import Batch, Result, Samples
from firstlight.kernels.cpu import abi
from firstlight.kernels.cpu.cache import allocate_cache
from firstlight.kernels.cpu.memory import CACHE_LINE, Arena, round_up
from firstlight.kernels.cpu.packing import Packer
from firstlight.kernels.floats import BFLOAT16, Array, to_bfloat16, to_float32


def _address(array: Array) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


class Tape:
    def __init__(
        self, program: ops.Program, threads: int, kernels: dict[str, str], capacity: Capacity, advance: Advance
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
        packer = Packer(self._pool, self._arena, advance)
        self._arguments = [self._record(op, packer) for op in program.ops]
        self._ops = (abi.Op * len(program.ops))()
        for entry, op, arguments in zip(self._ops, program.ops, self._arguments, strict=True):
            entry.kind, entry.arguments = abi.OP_KINDS[op.name], ctypes.addressof(arguments)
            entry.kernels = abi.kernel_set(kernels[op.slot].removeprefix("cpu."))
            if not entry.kernels:
                raise StartError(Cause.CPU_INSTRUCTION_UNSUPPORTED, f"This CPU cannot run {kernels[op.slot]}.")
        self.seconds: Array | None = None  # set to an array of float64, one an op, to collect a profile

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
        seconds = None if self.seconds is None else _address(self.seconds)
        if self._library.fl_play(self._pool, self._ops, len(self._ops), ctypes.byref(native), seconds):
            raise MemoryError("the kernels could not get scratch memory")
        outputs = {name: to_float32(self._rows(buffer, batch)) for name, buffer in self._outputs.items()}
        return Result(out, outputs)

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
        return abi.Norm(*self._buffers(op.x, op.out), packer.vector(op.weight), op.eps)

    @_record.register
    def _linear(self, op: ops.Linear, packer: Packer) -> ctypes.Structure:
        weights = packer.matrix(op.matrices, op.gated), packer.vector(*op.biases, gated=op.gated)
        return abi.Linear(*self._buffers(op.x, op.out), *weights, op.gated, op.accumulate)

    @_record.register
    def _rope(self, op: ops.Rope, packer: Packer) -> ctypes.Structure:
        norms = packer.vector(op.query_norm), packer.vector(op.key_norm)
        return abi.Rope(*self._buffers(op.qkv, op.rotary, op.queries), self._cache[op.layer], *norms, op.eps)

    @_record.register
    def _attention(self, op: ops.Attention, packer: Packer) -> ctypes.Structure:
        return abi.Attention(*self._buffers(op.queries, op.out), self._cache[op.layer], op.window)

    @_record.register
    def _select(self, op: ops.Select, packer: Packer) -> ctypes.Structure:
        return abi.Select(*self._buffers(op.x, op.out))

    @_record.register
    def _sample(self, op: ops.Sample, packer: Packer) -> ctypes.Structure:
        return abi.Sample(*self._buffers(op.logits))
