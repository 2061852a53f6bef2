"""Compiles the launches of a program for a GPU that need not be here."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from firstlight.backends.backend import Capacity, Target
from firstlight.backends.torch.executable import TorchExecutable
from firstlight.backends.triton.launching import Call
from firstlight.hardware.gpu_catalogue import Capability
from firstlight.ir.batch import Batch
from firstlight.ir.program import Program

TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.int16: "i16",
    torch.int32: "i32",
}
OPTIONAL = ("x_scales", "zeros", "weight", "bias", "residual", "norms", "partials", "tiles")
ALIGNED = [["tt.divisibility", 16]]


@dataclass(frozen=True)
class Variant:
    """What one compilation depends on."""

    kernel: Any
    types: tuple[tuple[str, str], ...]
    constants: tuple[tuple[str, Any], ...]
    aligned: tuple[int, ...]
    options: tuple[tuple[str, int], ...]

    @property
    def title(self) -> str:
        constants = [
            f"{name.lower()}={value}"
            for name, value in self.constants
            if name.isupper() and value not in (False, None, "none", "identity")
        ]
        optional = [f"+{name}" for name, kind in self.types if name in OPTIONAL and kind != "constexpr"]
        return " ".join([self.kernel.__name__, *constants, *optional])

    def compile(self, capability: Capability) -> tuple[int, int]:
        """The size of the cubin, and the shared memory that it needs."""
        attributes = {(index,): ALIGNED for index in self.aligned}
        source = ASTSource(self.kernel, dict(self.types), dict(self.constants), attributes)
        target = GPUTarget("cuda", capability[0] * 10 + capability[1], 32)
        compiled = triton.compile(source, target, dict(self.options))
        return len(compiled.asm["cubin"]), compiled.metadata.shared


def _variant(call: Call) -> Variant:
    """Specialized as a real launch is, since alignment decides how loads are pipelined."""
    types, constants, aligned = dict.fromkeys(call.kernel.arg_names, "constexpr"), dict(call.constants), []
    for index, (parameter, value) in enumerate(zip(call.kernel.params, call.arguments, strict=False)):
        special = type(value) is int and not parameter.do_not_specialize
        if value is None or (special and value == 1):
            constants[parameter.name] = value
            continue
        is_tensor = isinstance(value, torch.Tensor)
        types[parameter.name] = f"*{TYPES[value.dtype]}" if is_tensor else "i32" if type(value) is int else "fp32"
        aligned += [index] if is_tensor or (special and value % 16 == 0) else []
    return Variant(
        call.kernel, tuple(types.items()), tuple(constants.items()), tuple(aligned), tuple(call.options.items())
    )


def variants(
    program: Program, target: Target, kernels: dict[str, str], capacity: Capacity, batches: Iterable[Batch]
) -> list[Variant]:
    """Runs the batches on tensors that have shapes and no memory, and lists what Triton would compile."""
    executable = TorchExecutable(
        program, dataclasses.replace(target, device="meta"), kernels, capacity, lambda _: None, None
    )
    for batch in batches:
        executable.rehearse(batch)
    return list(dict.fromkeys(map(_variant, executable.runtime.noted)))
