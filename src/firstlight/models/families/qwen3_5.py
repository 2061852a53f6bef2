"""Qwen3.5 and its successors: three gated delta-net layers to one of gated attention, dense or with experts."""

import dataclasses

import numpy as np

from firstlight.checkpoint.config import Config
from firstlight.ir.activations import Activation
from firstlight.models.layers.attention import attend, read_heads, rotate, write_cache
from firstlight.models.layers.builder import Module
from firstlight.models.layers.family import Family
from firstlight.models.layers.feed_forward import (
    GATED,
    Mixture,
    experts_share,
    gated_mlp,
    mlp_share,
    read_function,
    read_mixture,
    route,
)
from firstlight.models.layers.linear import linear, linear_of_pair, linears
from firstlight.models.layers.recurrent import convolve, delta_rule, unit_length
from firstlight.models.layers.rotary import read_rotary, with_interleaved_axes
from firstlight.models.layers.sharding import Heads
from firstlight.models.layers.tensor import Tensor, sigmoid, silu, softplus
from firstlight.models.layers.vision_spec import read_vision

LINEAR = "linear_attention"
# Settings that published configs carry, and for which only these values are implemented.
FIXED: dict[str, tuple[object, ...]] = {
    "attn_output_gate": (True,),
    "output_gate_type": ("swish", "silu"),
    "norm_topk_prob": (True,),
    "mlp_only_layers": ([],),
    "decoder_sparse_step": (1,),
    "per_layer_config": ({},),
    "is_causal": (True,),
}


class Network(Family):
    defaults = {"head_dim": 256, "max_position_embeddings": 32768, "shared_expert_intermediate_size": 512}
    skipped: tuple[str, ...] = ("mtp",)  # the multi-token-prediction layer, unless `predict` runs it
    prediction_mark = "mtp.fc.weight"
    norm_offset = 1
    fixed = FIXED

    def __init__(self, architecture: str, whole: Config) -> None:
        super().__init__(architecture, whole)
        config = self.config
        for key, allowed in self.fixed.items():
            config.require(key, *allowed)
        self.types = self.layer_types(LINEAR, config.count("full_attention_interval", 4))
        self.function, self.bias = read_function(config, "hidden_act", "silu"), config.get("attention_bias", False)
        self.queries, self.keys = read_heads(config)
        self.delta_keys, self.delta_values = _read_delta_heads(config)
        self.mixtures = self.read_mixtures()
        self.rotary = read_rotary(config, self.keys.size, partial=0.25)
        self.positions = self.rotary.max_positions
        if architecture.endswith("ForCausalLM"):
            self.skipped = (*self.skipped, "model.visual")
        else:
            config.rope.require("mrope_interleaved", True)
            self.vision = read_vision(whole, tokens=(248053, 248056, 248054))
            self.rotary = with_interleaved_axes(self.rotary, whole.section("text_config").rope, [11, 11, 10])

    def read_mixtures(self) -> list[Mixture | None]:
        """Each layer's experts, if it has any."""
        return [self.read_mixture() if "Moe" in self.architecture else None] * self.layers

    def read_mixture(self) -> Mixture:
        sizes = "num_experts", "num_experts_per_tok", "moe_intermediate_size"
        return read_mixture(self.config, *sizes, Activation(self.function))

    def forward(self, model: Module) -> Tensor:
        x = self.embed(model)
        for index, layer in model.layers.each_layer(self.layers):
            x = self.layer(layer, x, self.types[index] == LINEAR, self.mixtures[index])
        return self.logits(model, self.norm(model.norm, x))

    def predict(self, embedded: Tensor, hidden: Tensor) -> Tensor:
        mtp = Module(hidden.builder, "mtp")
        pair = self.norm(mtp.pre_fc_norm_embedding, embedded), self.norm(mtp.pre_fc_norm_hidden, hidden)
        x = linear_of_pair(mtp.fc, *pair, self.hidden)
        return self.norm(mtp.norm, self.layer(mtp.layers[0], x, False, self.mixtures[0]))

    def layer(self, layer: Module, x: Tensor, is_linear: bool, mixture: Mixture | None) -> Tensor:
        normed = self.norm(layer.input_layernorm, x)
        x = x + (self.delta_net(layer.linear_attn, normed) if is_linear else self.attention(layer.self_attn, normed))
        return x + self.feed_forward(layer.mlp, self.norm(layer.post_attention_layernorm, x), mixture)

    def attention(self, attention: Module, x: Tensor) -> Tensor:
        q, gate = linears(attention.q_proj, x, self.queries, self.queries, bias=self.bias, turns=self.queries.count)
        k, v = (linear(module, x, self.keys, self.bias) for module in (attention.k_proj, attention.v_proj))
        q, k = rotate(self.norm(attention.q_norm, q), self.rotary), rotate(self.norm(attention.k_norm, k), self.rotary)
        return linear(attention.o_proj, attend(q, write_cache(k, v)) * sigmoid(gate), self.hidden, self.bias)

    def delta_inputs(self, net: Module, x: Tensor) -> list[Tensor]:
        """Queries, keys, values and the output's gate."""
        keys, values = self.delta_keys, self.delta_values
        return [*linears(net.in_proj_qkv, x, keys, keys, values), linear(net.in_proj_z, x, values)]

    def delta_gates(self, net: Module, x: Tensor, heads: Heads) -> list[Tensor]:
        """What sets each head's rate of writing, and then of decay."""
        return [linear(module, x, heads, precise=True) for module in (net.in_proj_b, net.in_proj_a)]

    def delta_net(self, net: Module, x: Tensor) -> Tensor:
        keys, values, taps = self.delta_keys, self.delta_values, self.config.count("linear_conv_kernel_dim", 4)
        *projected, gate = self.delta_inputs(net, x)
        q, k, v = (part.apply(self.function) for part in convolve(net.conv1d, projected, taps))
        b, a = self.delta_gates(net, x, dataclasses.replace(values, size=1))
        rates = net.A_log.vector(values.count).map(lambda stored: -np.exp(stored))
        log_decays = softplus(a + net.dt_bias.vector(values.count)) * rates
        read = delta_rule(unit_length(q, keys.size**-0.5), unit_length(k), v, log_decays, sigmoid(b))
        normed = read.normed(self.eps, net.norm.weight.vector(values.size))  # the one norm with no offset
        return linear(net.out_proj, normed * silu(gate), self.hidden)

    def feed_forward(self, mlp: Module, x: Tensor, mixture: Mixture | None) -> Tensor:
        config = self.config
        if mixture is None:
            return gated_mlp(mlp, x, config.count("intermediate_size"), self.function)
        routes = route(linear(mlp.gate, x, mixture.experts, precise=True), mixture, config.get("norm_topk_prob", True))
        inner = config.count("shared_expert_intermediate_size")
        shared = mlp_share(mlp.shared_expert, x, inner, mixture.activation, False, GATED)
        shared = shared * sigmoid(linear(mlp.shared_expert_gate, x, 1, precise=True))
        return (shared + experts_share(mlp.experts, x, routes, mixture)).summed()


def _read_delta_heads(config: Config) -> tuple[Heads, Heads]:
    keys, values = config.count("linear_num_key_heads", 16), config.count("linear_num_value_heads", 32)
    if values % keys:
        raise config.invalid("linear_num_key_heads", f"it must divide the {values} value heads")
    return (
        Heads(keys, config.count("linear_key_head_dim", 128), "delta-net key heads", shared=True),
        Heads(values, config.count("linear_value_head_dim", 128), "delta-net value heads"),
    )
