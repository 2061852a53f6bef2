"""Qwen3.5 and its successors: three gated delta-net layers to one of gated attention, dense or with experts."""

import dataclasses

import numpy as np

from firstlight.checkpoint.config import Config
from firstlight.ir.activations import Activation
from firstlight.models.layers.attention import attend, read_heads, rotate, write_cache
from firstlight.models.layers.builder import Module
from firstlight.models.layers.decoder import Decoder
from firstlight.models.layers.feed_forward import experts, gated_mlp, read_function, read_mixture, route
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


class Network(Decoder):
    defaults = {"head_dim": 256, "max_position_embeddings": 32768, "shared_expert_intermediate_size": 512}
    skipped: tuple[str, ...] = ("mtp",)  # the multi-token-prediction layer, unless `predict` runs it
    prediction_mark = "mtp.fc.weight"
    norm_offset = 1

    def __init__(self, architecture: str, whole: Config) -> None:
        super().__init__(architecture, whole)
        config = self.config
        for key, allowed in FIXED.items():
            config.require(key, *allowed)
        self.types = self.layer_types(LINEAR, config.count("full_attention_interval", 4))
        self.function, self.bias = read_function(config, "hidden_act", "silu"), config.get("attention_bias", False)
        self.queries, self.keys = read_heads(config)
        self.delta_keys, self.delta_values = _read_delta_heads(config)
        sizes = "num_experts", "num_experts_per_tok", "moe_intermediate_size"
        self.mixture = read_mixture(config, *sizes, Activation(self.function)) if "Moe" in architecture else None
        self.rotary = read_rotary(config, self.keys.size, partial=0.25)
        self.positions = self.rotary.max_positions
        if architecture.endswith("ForCausalLM"):
            self.skipped = (*self.skipped, "model.visual")
        else:
            config.rope.require("mrope_interleaved", True)
            self.vision = read_vision(whole, tokens=(248053, 248056, 248054))
            self.rotary = with_interleaved_axes(self.rotary, whole.section("text_config").rope, [11, 11, 10])

    def forward(self, model: Module) -> Tensor:
        x = self.embed(model)
        for index, layer in model.layers.each_layer(self.layers):
            x = self.layer(layer, x, self.types[index] == LINEAR)
        return self.logits(model, self.norm(model.norm, x))

    def predict(self, embedded: Tensor, hidden: Tensor) -> Tensor:
        mtp = Module(hidden.builder, "mtp")
        pair = self.norm(mtp.pre_fc_norm_embedding, embedded), self.norm(mtp.pre_fc_norm_hidden, hidden)
        return self.norm(mtp.norm, self.layer(mtp.layers[0], linear_of_pair(mtp.fc, *pair, self.hidden), False))

    def layer(self, layer: Module, x: Tensor, is_linear: bool) -> Tensor:
        normed = self.norm(layer.input_layernorm, x)
        x = x + (self.delta_net(layer.linear_attn, normed) if is_linear else self.attention(layer.self_attn, normed))
        return x + self.feed_forward(layer.mlp, self.norm(layer.post_attention_layernorm, x))

    def attention(self, attention: Module, x: Tensor) -> Tensor:
        q, gate = linears(attention.q_proj, x, self.queries, self.queries, bias=self.bias, interleaved=True)
        k, v = (linear(module, x, self.keys, self.bias) for module in (attention.k_proj, attention.v_proj))
        q, k = rotate(self.norm(attention.q_norm, q), self.rotary), rotate(self.norm(attention.k_norm, k), self.rotary)
        return linear(attention.o_proj, attend(q, write_cache(k, v)) * sigmoid(gate), self.hidden, self.bias)

    def delta_net(self, net: Module, x: Tensor) -> Tensor:
        keys, values = self.delta_keys, self.delta_values
        projected, taps = (
            linears(net.in_proj_qkv, x, keys, keys, values),
            self.config.count("linear_conv_kernel_dim", 4),
        )
        q, k, v = (part.apply(self.function) for part in convolve(net.conv1d, projected, taps))
        one_a_head = dataclasses.replace(values, size=1)
        a, b = (linear(module, x, one_a_head, precise=True) for module in (net.in_proj_a, net.in_proj_b))
        rates = net.A_log.vector(values.count).map(lambda stored: -np.exp(stored))
        log_decays = softplus(a + net.dt_bias.vector(values.count)) * rates
        read = delta_rule(unit_length(q, keys.size**-0.5), unit_length(k), v, log_decays, sigmoid(b))
        normed = read.normed(self.eps, net.norm.weight.vector(values.size))  # the one norm with no offset
        return linear(net.out_proj, normed * silu(linear(net.in_proj_z, x, values)), self.hidden)

    def feed_forward(self, mlp: Module, x: Tensor) -> Tensor:
        if self.mixture is None:
            return gated_mlp(mlp, x, self.config.count("intermediate_size"), self.function)
        routes = route(linear(mlp.gate, x, self.mixture.experts, precise=True), self.mixture)
        shared = gated_mlp(mlp.shared_expert, x, self.config.count("shared_expert_intermediate_size"), self.function)
        shared = shared * sigmoid(linear(mlp.shared_expert_gate, x, 1, precise=True))
        return shared + experts(mlp.experts, x, routes, self.mixture)


def _read_delta_heads(config: Config) -> tuple[Heads, Heads]:
    keys, values = config.count("linear_num_key_heads", 16), config.count("linear_num_value_heads", 32)
    if values % keys:
        raise config.invalid("linear_num_key_heads", f"it must divide the {values} value heads")
    return (
        Heads(keys, config.count("linear_key_head_dim", 128), "delta-net key heads", shared=True),
        Heads(values, config.count("linear_value_head_dim", 128), "delta-net value heads"),
    )
