"""MiniMax M2: Mixtral with sigmoid scores, part of each head rotated, and query and key norms that span all heads."""

import dataclasses

from firstlight.checkpoint.config import Config
from firstlight.ir.activations import Activation, Function
from firstlight.models.families import mixtral
from firstlight.models.layers.builder import Module
from firstlight.models.layers.family import MAX_LAYERS
from firstlight.models.layers.feed_forward import Routing, route
from firstlight.models.layers.norm import norm_across_heads
from firstlight.models.layers.rotary import Rotary, read_rotary
from firstlight.models.layers.tensor import Tensor

# Settings that published configs carry, and for which only these values are implemented.
FIXED: dict[str, tuple[object, ...]] = {
    "use_qk_norm": (True,),
    "qk_norm_type": ("per_layer",),
    "use_routing_bias": (True,),
    "scoring_func": ("sigmoid",),
    "shared_intermediate_size": (0,),
    "sliding_window": (),
}


class Network(mixtral.Network):
    defaults = {"head_dim": 128, "max_position_embeddings": 196608, "num_experts_per_tok": 8}

    def __init__(self, architecture: str, whole: Config) -> None:
        super().__init__(architecture, whole)
        for key, allowed in FIXED.items():
            self.config.require(key, *allowed)
        if set(self.config.optional("attn_type_list", list[int]) or ()) - {1}:
            raise self.config.unsupported("attn_type_list", "this family only with full attention (1) in every layer")
        self.mixture = dataclasses.replace(self.mixture, routing=Routing(Activation(Function.SIGMOID)))

    def read_rotary(self) -> Rotary:
        size = self.keys.size
        if (rotated := self.config.count("rotary_dim", size)) > size or rotated % 2:
            raise self.config.invalid("rotary_dim", f"it must be an even part of a head of {size}")
        return read_rotary(self.config, size, theta=5e6, partial=rotated / size)

    def forward(self, model: Module) -> Tensor:
        for extra in range(min(self.config.get("num_mtp_modules", 0), MAX_LAYERS)):
            model.layers[self.layers + extra].skip()  # multi-token prediction
        return super().forward(model)

    def head_norm(self, module: Module, x: Tensor) -> Tensor:
        return norm_across_heads(x, self.eps, module.weight.vector(x.width))

    def route(self, block: Module, logits: Tensor) -> Tensor:
        return route(logits, self.mixture, bias=block.e_score_correction_bias.vector(self.mixture.experts))
