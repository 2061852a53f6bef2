"""Products whose inputs stay in the compute type. Quantized weights are decoded, exactly, inside the tile."""

from firstlight.backends.torch.state import Kernel, Launch, State, Step
from firstlight.backends.triton.product import product
from firstlight.ir import ops


def linear(op: ops.Linear, state: State) -> Launch:
    matrix, bias = state.matrix(op.matrices), state.vector(*op.biases)

    def run(step: Step) -> None:
        x, out = state.rows(op.x, step), state.rows(op.out, step)
        product(state, x, None, matrix, bias, out, op.activation, op.accumulate)

    return run


KERNELS: dict[str, Kernel] = {"linear": linear}
