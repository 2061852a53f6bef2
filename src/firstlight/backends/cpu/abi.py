"""The native library, and the functions of csrc/abi.h."""

import ctypes
import functools
import os
import platform
from ctypes import c_char_p, c_double, c_int64, c_void_p
from importlib import resources
from pathlib import Path
from typing import Any

from firstlight.backends.cpu.layouts import VERSION
from firstlight.errors import Cause, StartError

LIBRARY_NAME = "libfirstlight_kernels.so"
# Best first. The library answers for those that it was built with and that this CPU has.
_OF_MACHINE: dict[str, tuple[str, ...]] = {"x86_64": ("amx", "avx512bf16", "avx512vnni", "avx512", "avxvnni", "avx2")}
_OF_MACHINE |= dict.fromkeys(("aarch64", "arm64"), ("i8mm", "dot", "neon"))
INSTRUCTION_SETS = (*_OF_MACHINE.get(platform.machine(), ()), "plain")
REINSTALL = "reinstall firstlight with pip's --force-reinstall --no-cache-dir, so that it compiles on this machine"
_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "fl_kernels": (c_void_p, [c_char_p]),
    "fl_pool_create": (c_void_p, [c_int64]),
    "fl_pool_destroy": (None, [c_void_p]),
    "fl_pool_gate": (None, [c_void_p, c_int64]),
    "fl_pool_pin": (None, [c_void_p, c_void_p]),
    "fl_pool_record": (None, [c_void_p, c_void_p, c_int64]),
    "fl_exchange_kernels": (c_void_p, []),
    "fl_scratch_bytes": (c_int64, [c_void_p]),
    "fl_pack": (None, [c_void_p] * 3 + [c_int64] * 5),
    "fl_pack_blocks": (None, [c_void_p] * 3 + [c_int64] * 5),
    "fl_stream": (c_double, [c_void_p] * 3 + [c_int64] * 2),
    "fl_spin": (c_double, [c_void_p, c_void_p, c_int64, c_int64]),
    "fl_shorten": (c_int64, [c_void_p] * 3),
    "fl_play": (c_int64, [c_void_p, c_void_p, c_int64, c_void_p, c_void_p]),
}


def library_path() -> Path:
    """FIRSTLIGHT_LIBRARY names another build, such as one with sanitizers."""
    path = Path(os.environ.get("FIRSTLIGHT_LIBRARY") or str(resources.files(__package__) / LIBRARY_NAME))
    if not path.is_file():
        raise StartError(
            Cause.COMPILER_MISSING,
            "firstlight was installed without its CPU kernels, because no C++ compiler was found at the time.",
            "install a compiler (Debian, Ubuntu: `apt install g++`; Fedora: `dnf install gcc-c++`; "
            "without root: `conda install cxx-compiler`)",
            f"then {REINSTALL}",
        )
    return path


@functools.cache
def library() -> ctypes.CDLL:
    path = library_path()
    try:
        native = ctypes.CDLL(str(path))
    except OSError as error:
        cause = Cause.SYSTEM_LIBRARY_TOO_OLD if "version `" in str(error) else Cause.PACKAGE_VERSION_CONFLICT
        raise StartError(cause, f"firstlight's CPU kernels do not load on this system: {error}", REINSTALL) from error
    native.fl_abi_version.restype = c_int64
    if (found := native.fl_abi_version()) != VERSION:
        message = f"{path} has interface version {found}, but this firstlight needs {VERSION}."
        raise StartError(Cause.PACKAGE_VERSION_CONFLICT, message, REINSTALL)
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(native, name)
        function.restype, function.argtypes = result, arguments
    return native


def kernel_set(instruction_set: str) -> int | None:
    """The address of an instruction set's kernels, or None if they cannot run here."""
    address: int | None = library().fl_kernels(instruction_set.encode())
    return address
