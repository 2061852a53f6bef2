from firstlight.kernels import backend
from firstlight.kernels.backend import Target
from firstlight.kernels.compare import check
from firstlight.kernels.cpu import abi

NATIVE = [f"cpu.{name}" for name in abi.INSTRUCTION_SETS if abi.kernel_set(name)]
ALL = [*NATIVE, "torch.plain"]


def _target(kernel, threads):
    return Target(kernel.split(".")[0], threads=threads)


def load(case, kernel, threads=2):
    return backend.load(
        case.program, _target(kernel, threads), dict.fromkeys(case.program.slots, kernel), case.capacity
    )


def agree(case, kernel, threads=2):
    check(case, _target(kernel, threads), dict.fromkeys(case.program.slots, kernel))
