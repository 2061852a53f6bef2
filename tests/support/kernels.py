import numpy as np
import pytest

from firstlight.backends import dispatch
from firstlight.backends.backend import Target
from firstlight.backends.chains import PARTIAL_SETS, chain
from firstlight.backends.cpu import abi
from firstlight.ir.ops import Linear
from firstlight.ir.values import Value
from firstlight.ir.weights import Projection
from firstlight.probing.cases import case_of
from firstlight.probing.compare import check

_HERE = [f"cpu.{name}" for name in abi.INSTRUCTION_SETS if abi.kernel_set(name)]
NATIVE = [name for name in _HERE if name not in PARTIAL_SETS]
ALL = [*NATIVE, "torch.plain"]
PRODUCTS = [*_HERE, "torch.plain"]  # with the sets that have nothing else
if "cpu.avx512bf16" not in NATIVE:  # AMX's stand-ins run without the set that would do the other ops
    PARTIAL_SETS["cpu.amx"] = NATIVE[0]


def tiers(kernels):
    """As parameters. The quick tier takes this CPU's best set and PyTorch; the others are the same templates."""
    return [pytest.param(name, marks=[pytest.mark.slow] * (name in _HERE and name != NATIVE[0])) for name in kernels]


def quick_only(values, *quick):
    """As parameters, with all but `quick` in the slow tier."""
    return [pytest.param(value, marks=[pytest.mark.slow] * (value not in quick)) for value in values]


# For whole models, on which PyTorch is slow without BF16 instructions.
every_kernel = pytest.mark.parametrize("kernel", quick_only(ALL, NATIVE[0]))


def example(kind, steps, random=None, **shape):
    """`steps` holds each step's rows, or each sequence's rows in each step."""
    random = random or np.random.default_rng(0)
    return case_of(kind.example(random, **shape), [np.atleast_1d(step).tolist() for step in steps], random)


def linear_of(matrix, rows):
    op = Linear(Value(matrix.inputs, False), Projection((matrix,)), Value(matrix.outputs))
    return case_of([op], [[rows]], np.random.default_rng(0))


def _choice(case, kernel, threads, settings):
    target = Target(kernel.split(".")[0], threads=threads, only=kernel, **settings)
    return target, {slot: chain(slot, target)[0] for slot in case.program.slots}


def load(case, kernel, threads=2, **settings):
    return dispatch.load(case.program, *_choice(case, kernel, threads, settings), case.capacity)


def agree(case, kernel, threads=2, **settings):
    check(case, *_choice(case, kernel, threads, settings))
