import numpy as np
import pytest

from firstlight.backends import dispatch
from firstlight.backends.backend import Target
from firstlight.backends.cpu import abi
from firstlight.ir.ops import Linear
from firstlight.ir.values import Value
from firstlight.ir.weights import Projection
from firstlight.probing.cases import case_of
from firstlight.probing.compare import check

NATIVE = [f"cpu.{name}" for name in abi.INSTRUCTION_SETS if abi.kernel_set(name)]
ALL = [*NATIVE, "torch.plain"]


def tiers(kernels):
    """As parameters. The quick tier takes this CPU's best set and PyTorch; the others are the same templates."""
    return [pytest.param(name, marks=[pytest.mark.slow] * (name in NATIVE[1:])) for name in kernels]


def example(kind, steps, random=None, **shape):
    """`steps` holds each step's rows, or each sequence's rows in each step."""
    random = random or np.random.default_rng(0)
    return case_of(kind.example(random, **shape), [np.atleast_1d(step).tolist() for step in steps], random)


def linear_of(matrix, rows):
    op = Linear(Value(matrix.inputs, False), Projection((matrix,)), Value(matrix.outputs))
    return case_of([op], [[rows]], np.random.default_rng(0))


def _target(kernel, threads):
    return Target(kernel.split(".")[0], threads=threads)


def load(case, kernel, threads=2):
    return dispatch.load(
        case.program, _target(kernel, threads), dict.fromkeys(case.program.slots, kernel), case.capacity
    )


def agree(case, kernel, threads=2):
    check(case, _target(kernel, threads), dict.fromkeys(case.program.slots, kernel))
