"""Gated MLPs, routers and experts."""

import functools
from dataclasses import dataclass

from firstlight.checkpoint.config import Config
from firstlight.checkpoint.formats.base import unsupported
from firstlight.ir import ops
from firstlight.ir.activations import Activation, Function
from firstlight.ir.values import Value
from firstlight.ir.weights import Projection, Projections, Vector
from firstlight.models.layers.builder import Module
from firstlight.models.layers.linear import column_parallel, linear, row_parallel
from firstlight.models.layers.sharding import Features
from firstlight.models.layers.tensor import Tensor

MAX_EXPERTS = 4096
FUNCTIONS = {
    **dict.fromkeys(("silu", "swish"), Function.SILU),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new"), Function.GELU_TANH),
    "gelu": Function.GELU,
}


def read_function(config: Config, key: str, default: str) -> Function:
    if (name := config.get(key, default)) not in FUNCTIONS:
        raise config.unsupported(key, f"these activations: {', '.join(FUNCTIONS)}")
    return FUNCTIONS[name]


def gated_mlp(mlp: Module, x: Tensor, inner: int, function: Function, bias: bool = False) -> Tensor:
    gate, up = (linear(module, x, Features(inner), bias) for module in (mlp.gate_proj, mlp.up_proj))
    return linear(mlp.down_proj, gate.apply(function) * up, x.width, bias)


@dataclass(frozen=True)
class Mixture:
    experts: int
    chosen: int
    inner: int
    activation: Activation
    bias: bool = False
    stacks: tuple[str, str] = ("gate_up_proj", "down_proj")  # the tensors that may hold all the experts' weights
    transposed: bool = False  # those tensors are [experts, inputs, outputs], and gate and up take turns


def read_mixture(config: Config, experts: str, chosen: str, inner: str, activation: Activation) -> Mixture:
    """From the keys that hold the three sizes."""
    count = config.count(experts, config.optional("num_local_experts", int) or config.optional("num_experts", int))
    if count > MAX_EXPERTS or config.count(chosen) > count:
        raise config.invalid(chosen, f"it must be within the {count} experts, of {MAX_EXPERTS} at most")
    return Mixture(count, config.count(chosen), config.count(inner), activation)


def route(logits: Tensor, mixture: Mixture, normalize: bool = True, scales: Vector | None = None) -> Tensor:
    """The best experts, weighted by their softmax. With `normalize` it is over the chosen ones alone."""
    out = Value(2 * mixture.chosen, selected=logits.value.selected)
    logits.builder.emit(ops.Route(logits.value, normalize, scales, out))
    return Tensor(logits.builder, out)


def _expert(expert: Module, width: int, mixture: Mixture, stacked: bool) -> tuple[Projection, Projection]:
    inner, bias, turned = Features(mixture.inner), mixture.bias, stacked and mixture.transposed
    if stacked:
        gate, up = column_parallel(expert.gate_up_proj, width, [inner] * 2, bias, interleaved=turned, transposed=turned)
    else:
        (gate,), (up,) = (column_parallel(expert[name], width, [inner], bias) for name in ("gate_proj", "up_proj"))
    down = row_parallel(expert.down_proj, inner, width, bias, transposed=turned)
    return Projection(gate.matrices + up.matrices, gate.biases + up.biases, gated=True), down


def experts(module: Module, x: Tensor, routes: Tensor, mixture: Mixture) -> Tensor:
    """Every rank holds a slice of every expert, so the work is even whichever are chosen."""
    stacked = [
        module.builder.weights.unstack(module[stack].path, mixture.experts, module["{}"][name].path)
        for stack, name in zip(mixture.stacks, ("gate_up_proj", "down_proj"), strict=True)
    ]
    expert = functools.cache(lambda number: _expert(module[number], x.width, mixture, any(stacked)))
    ups = Projections(mixture.experts, lambda number: expert(number)[0])
    downs = Projections(mixture.experts, lambda number: expert(number)[1])
    # A model is always built whole before it is built for a rank, so checking every expert once is enough.
    checked = range(mixture.experts if x.builder.weights.is_stored and x.builder.ranks == 1 else 1)
    matrices = [[matrix for side in expert(number) for matrix in side.matrices] for number in checked]
    if len({tuple(matrix.layout for matrix in own) for own in matrices}) > 1 or any(item.order for item in matrices[0]):
        raise unsupported(f"experts that are not all quantized alike, or have desc_act, in {module.path}")
    rounded = x.builder.product_input(x.value)
    return x.then(lambda out: ops.Experts(rounded, routes.value, ups, downs, mixture.activation, out)).summed()
