"""A mixture of experts as two grouped products. Routing stays on the device, so a graph can replay it."""

import torch

from firstlight.backends.torch.plain import expert_matrices, route
from firstlight.backends.torch.state import Kernel, Launch, State, Step
from firstlight.backends.triton.product import Routing, product
from firstlight.ir import ops


def experts(op: ops.Experts, state: State) -> Launch:
    (ups, downs), numbers = expert_matrices(op, state), torch.arange(len(op.downs), device=state.device)

    def run(step: Step) -> None:
        x, out = state.rows(op.x, step), state.rows(op.out, step)
        if not len(x):
            return
        weights, choices = route(op, state.rows(op.logits, step))
        ordered, pairs = choices.flatten().sort()
        pairs, ends = pairs.int(), torch.searchsorted(ordered, numbers, right=True, out_int32=True)
        inner = state.empty((len(pairs), op.gates[0].outputs), x.dtype)
        results = state.empty((len(pairs), op.x.width), torch.float32)
        product(state, x, None, ups, None, inner, ops.Activation.GATE, routing=Routing(pairs, ends, op.chosen))
        product(state, inner, None, downs, None, results, ops.Activation.NONE, routing=Routing(pairs, ends, 1))
        total = results.unflatten(0, weights.shape).mul_(weights[..., None]).sum(1)
        out.add_(total) if op.accumulate else out.copy_(total)

    return run


KERNELS: dict[str, Kernel] = {"experts": experts}
