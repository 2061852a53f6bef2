"""A mixture of experts as two grouped products. Routing stays on the device, so a graph can replay it."""

import torch

from firstlight.backends.torch.runtime import Kernel, Launch, Runtime, Step
from firstlight.backends.triton.product import Routing, product
from firstlight.ir import ops


def experts(op: ops.Experts, runtime: Runtime) -> Launch:
    (ups, up_biases), (downs, down_biases) = runtime.projections(*op.ups), runtime.projections(*op.downs)
    numbers = torch.arange(op.downs.count, device=runtime.device)

    def run(step: Step) -> None:
        x, out = runtime.rows(op.x, step), runtime.rows(op.out, step)
        if not len(x):
            return
        weights, choices = runtime.rows(op.routes, step).chunk(2, dim=1)
        ordered, pairs = choices.long().flatten().sort()
        pairs, ends = pairs.int(), torch.searchsorted(ordered, numbers, right=True, out_int32=True)
        inner = runtime.empty((len(pairs), op.ups.first.outputs), x.dtype)
        results = runtime.empty((len(pairs), op.x.width), torch.float32)
        product(
            runtime, x, None, ups, up_biases, inner, op.activation, gated=True, routing=Routing(pairs, ends, op.chosen)
        )
        product(runtime, inner, None, downs, down_biases, results, routing=Routing(pairs, ends, 1))
        total = results.unflatten(0, weights.shape).mul_(weights[..., None]).sum(1)
        torch.add(runtime.rows(op.residual, step), total, out=out) if op.residual else out.copy_(total)

    return run


KERNELS: dict[str, Kernel] = {"experts": experts}
