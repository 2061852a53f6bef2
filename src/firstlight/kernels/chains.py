"""Each op's kernels in order of preference, and the reasons for which one declines before it is tried."""

from firstlight.kernels.backend import Target
from firstlight.kernels.cpu import abi

SLOTS = ("embed", "norm", "linear", "linear_fp8", "rope", "attention", "select", "sample")
NATIVE = tuple(f"cpu.{name}" for name in abi.INSTRUCTION_SETS)
LAST_RESORT = "torch.plain"
ON_GPU = {
    "norm": ("triton.norm",),
    "linear": ("torch.cublas",),
    "linear_fp8": ("torch.scaled_mm", "triton.w8a8", "triton.w8a16"),
    "rope": ("triton.rope",),
    "attention": ("triton.attention",),
}
FP8_TENSOR_CORES = (8, 9)
KERNEL_NAMES = (*NATIVE, *(name for names in ON_GPU.values() for name in names), LAST_RESORT)


def chain(slot: str, target: Target) -> list[str]:
    if target.backend == "cpu":
        return [target.only] if target.only else list(NATIVE)
    return [*(ON_GPU.get(slot, ()) if target.capability else ()), LAST_RESORT]


def declines(kernel: str, target: Target) -> str | None:
    """Why a kernel cannot apply, where that is known without running it."""
    if kernel in NATIVE:
        return None if abi.kernel_set(kernel.removeprefix("cpu.")) else "this CPU lacks the instructions"
    if kernel in ("torch.scaled_mm", "triton.w8a8") and (target.capability or (0, 0)) < FP8_TENSOR_CORES:
        return "this GPU has no FP8 tensor cores"
    if kernel == "torch.scaled_mm" and target.grouped_scales:
        return "it takes one scale an output, not blocks"
    return None
