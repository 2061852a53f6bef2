from firstlight.backends import backend
from firstlight.backends.backend import Target
from firstlight.backends.cpu import abi
from firstlight.probing.compare import check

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
