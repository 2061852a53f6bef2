"""The native library, and the structures of csrc/abi.h."""

import ctypes
import functools
import os
import platform
from ctypes import Structure, c_char_p, c_double, c_int64, c_void_p
from importlib import resources
from pathlib import Path
from typing import Any

from firstlight.errors import Cause, StartError

VERSION = 1
STRIP = 16
PANEL = 64
LIBRARY_NAME = "libfirstlight_kernels.so"
# Best first. The library answers for those that it was built with and that this CPU has.
_OF_MACHINE = {"x86_64": ("avx512bf16", "avx512", "avx2"), "aarch64": ("neon",), "arm64": ("neon",)}
INSTRUCTION_SETS = (*_OF_MACHINE.get(platform.machine(), ()), "plain")
FORMATS = {"float": 0, "fp8": 1, "int8": 2, "int4": 3}
OP_KINDS = ("embed", "norm", "linear", "rope", "attention", "select", "sample", "experts", "reorder")
REINSTALL = "reinstall firstlight with pip's --force-reinstall --no-cache-dir, so that it compiles on this machine"


def _each(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Buffer(Structure):
    _fields_ = (("data", c_void_p), *_each(c_int64, "stride width is_float is_selected"))


class Matrix(Structure):
    _fields_ = (*_each(c_void_p, "codes scales offsets"), *_each(c_int64, "format strips depth group"))


class Cache(Structure):
    _fields_ = (("data", c_void_p), *_each(c_int64, "block_stride heads kv_heads head_dim"))


class Embed(Structure):
    _fields_ = (("table", Matrix), ("out", Buffer), *_each(c_int64, "first_token tokens"))


class Norm(Structure):
    _fields_ = (*_each(Buffer, "x out"), *_each(c_void_p, "weight bias"), ("eps", c_double))


class Screen(Structure):
    _fields_ = tuple(_each(c_void_p, "codes facts built_panels"))


class Linear(Structure):
    _fields_ = (
        *_each(Buffer, "x out"),
        ("matrix", Matrix),
        ("bias", c_void_p),
        *_each(c_int64, "activation accumulate"),
        ("screen", Screen),
    )


class Rope(Structure):
    _fields_ = (
        *_each(Buffer, "qkv rotary queries"),
        ("cache", Cache),
        *_each(c_void_p, "query_norm key_norm"),
        ("eps", c_double),
    )


class Attention(Structure):
    _fields_ = (*_each(Buffer, "queries out"), ("cache", Cache), *_each(c_int64, "window causal"))


class Select(Structure):
    _fields_ = tuple(_each(Buffer, "x out"))


class Sample(Structure):
    _fields_ = (("logits", Buffer),)


class Experts(Structure):
    _fields_ = (
        *_each(Buffer, "x logits out"),
        *_each(c_void_p, "ups downs"),
        *_each(c_int64, "chosen normalize accumulate"),
    )


class Reorder(Structure):
    _fields_ = (*_each(Buffer, "x out"), ("order", c_void_p))


class Batch(Structure):
    _fields_ = (
        *_each(c_int64, "token_count selected_count sequence_count"),
        *_each(c_void_p, "tokens selected starts computed table_starts tables sample_rows edits masks"),
        ("top_width", c_int64),
        *_each(c_void_p, "out_tokens out_logprobs out_ranks out_top_tokens out_top_logprobs"),
    )


class Op(Structure):
    _fields_ = (("kind", c_int64), *_each(c_void_p, "kernels arguments"))


_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "fl_kernels": (c_void_p, [c_char_p]),
    "fl_pool_create": (c_void_p, [c_int64]),
    "fl_pool_destroy": (None, [c_void_p]),
    "fl_pack": (None, [c_void_p] * 3 + [c_int64] * 5),
    "fl_stream": (c_double, [c_void_p, c_void_p, c_void_p, c_int64]),
    "fl_spin": (c_double, [c_void_p, c_void_p, c_int64]),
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
