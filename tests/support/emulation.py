"""Runs the native library in a process under qemu, while Python stays on the host.

Both processes map one file at one address, so the pointers inside a tape mean the same to both. Arrays come from that
file, and each call copies its other arguments into it.
"""

import ctypes
import functools
import math
import mmap
import subprocess
from contextlib import contextmanager

import numpy as np

from firstlight.backends.cpu import abi, layouts, tape
from firstlight.backends.cpu.memory import Arena

ADDRESS, SIZE = 0x2000_0000_00, 1 << 30
GUEST = r"""
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <cstdio>
int main(int, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  void* memory = mmap((void*)ADDRESS, SIZE, 3, MAP_SHARED | MAP_FIXED, open(arguments[2], O_RDWR), 0);
  if (!library || memory == MAP_FAILED) return 1;
  long v[8];
  for (char name[64]; scanf("%63s", name) == 1; fflush(stdout)) {
    for (long& value : v) scanf("%ld", &value);
    printf("%ld\n", ((long (*)(long, ...))dlsym(library, name))(v[0], v[1], v[2], v[3], v[4], v[5], v[6], v[7]));
  }
}
"""


class Guest:
    def __init__(self, process):
        self._process, self._used, self._copies = process, 0, []
        self._memory = np.ctypeslib.as_array((ctypes.c_uint8 * SIZE).from_address(ADDRESS))

    def zeros(self, shape, dtype):
        size, start = math.prod(shape) * np.dtype(dtype).itemsize, self._used
        self._used += size + -size % 64
        return self._memory[start : start + size].view(dtype).reshape(shape)

    def share(self, address, size):
        copy = self.zeros((size,), np.uint8).ctypes.data
        ctypes.memmove(copy, address, size)
        return copy

    def address_of(self, array):
        """The address of a shared copy, which is copied back after the next step."""
        if ADDRESS <= array.ctypes.data < ADDRESS + SIZE:
            return array.ctypes.data
        self._copies.append((array, self.share(array.ctypes.data, array.nbytes)))
        return self._copies[-1][1]

    def call(self, name, *values):
        print(
            name, *(value or 0 for value in (*values, *[0] * (8 - len(values)))), file=self._process.stdin, flush=True
        )
        return int(self._process.stdout.readline())

    def fl_kernels(self, name):
        return self.call("fl_kernels", self.share(name, len(name) + 1))

    def fl_pool_create(self, threads):
        return self.call("fl_pool_create", threads)

    def fl_pool_pin(self, pool, cpus):
        self.call("fl_pool_pin", pool, self.share(cpus, ctypes.sizeof(cpus)))

    def fl_pool_destroy(self, pool):
        """The guest's end takes its pools along."""

    def _pack(self, name, pool, matrix, source, stride, rows, *rest):
        matrix = self.share(matrix, ctypes.sizeof(layouts.FlMatrix))
        self.call(name, pool, matrix, self.share(source, stride * rows), stride, rows, *rest)

    fl_pack, fl_pack_blocks = (
        functools.partialmethod(_pack, "fl_pack"),
        functools.partialmethod(_pack, "fl_pack_blocks"),
    )

    def fl_shorten(self, pool, kernels, matrix):
        return self.call("fl_shorten", pool, kernels, matrix and self.share(matrix, ctypes.sizeof(layouts.FlMatrix)))

    def fl_play(self, pool, ops, count, batch, _):
        largest = max(map(ctypes.sizeof, layouts.ARGUMENTS.values()))
        copies = (layouts.FlOp * count)(
            *(layouts.FlOp(op.kind, op.kernels, self.share(op.arguments, largest)) for op in ops)
        )
        shared = self.share(copies, ctypes.sizeof(copies)), count, self.share(batch, ctypes.sizeof(layouts.FlBatch))
        status = self.call("fl_play", pool, *shared)
        while self._copies:
            array, copy = self._copies.pop()
            ctypes.memmove(array.ctypes.data, copy, array.nbytes)
        return status


@contextmanager
def library_under(emulator, compiler, library, folder, monkeypatch):
    compile_guest = [compiler, "-xc++", "-", f"-DADDRESS={ADDRESS}", f"-DSIZE={SIZE}", "-ldl", "-o", folder / "guest"]
    subprocess.run(compile_guest, input=GUEST, text=True, check=True)
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    with (folder / "memory").open("w+b") as file:
        file.truncate(SIZE)
        assert libc.mmap(ctypes.c_void_p(ADDRESS), SIZE, 3, mmap.MAP_SHARED, file.fileno(), ctypes.c_long(0)) == ADDRESS
    command, pipe = [*emulator, folder / "guest", library, folder / "memory"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        guest = Guest(process)
        monkeypatch.setattr(abi, "library", lambda: guest)
        monkeypatch.setattr(Arena, "zeros", lambda _, shape, dtype: guest.zeros(shape, dtype))
        monkeypatch.setattr(tape, "_address", guest.address_of)
        try:
            yield
        finally:
            libc.munmap(ctypes.c_void_p(ADDRESS), SIZE)
