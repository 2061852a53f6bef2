"""LFM2 and LFM2.5: most layers mix tokens with a short convolution between two gates. LFM2-MoE adds experts."""

import dataclasses

from firstlight.checkpoint.config import Config
from firstlight.ir.activations import Activation, Function
from firstlight.models.layers.attention import attend, read_heads, rotate, write_cache
from firstlight.models.layers.builder import Module
from firstlight.models.layers.family import GLOBAL, Family
from firstlight.models.layers.feed_forward import NUMBERED, Mixture, Routing, experts, gated_mlp, read_mixture, route
from firstlight.models.layers.linear import linear, linears
from firstlight.models.layers.recurrent import convolve
from firstlight.models.layers.rotary import read_rotary
from firstlight.models.layers.sharding import Features
from firstlight.models.layers.tensor import Tensor

CONVOLUTION = "conv"


class Network(Family):
    defaults = {"num_key_value_heads": 8, "max_position_embeddings": 128000, "tie_word_embeddings": True}

    def __init__(self, architecture: str, whole: Config) -> None:
        super().__init__(architecture, whole)
        config, is_sparse = self.config, architecture == "Lfm2MoeForCausalLM"
        config.require("block_use_swiglu", True)
        config.require("use_pos_enc", True)
        config.require("per_layer_config", {})
        self.eps, self.tied = config.positive("norm_eps", 1e-5), config.get("tie_embedding", self.tied)
        self.types = self.layer_types(CONVOLUTION, 1)
        if (
            not config.values.get("layer_types")
            and (chosen := config.optional("full_attn_idxs", list[int])) is not None
        ):
            self.types = [GLOBAL if index in chosen else CONVOLUTION for index in range(self.layers)]
        self.queries, self.keys = read_heads(config)
        self.inner = config.count("intermediate_size") if is_sparse else _dense_inner(config)
        self.mixture = _read_mixture(config) if is_sparse else None
        self.rotary = read_rotary(config, self.keys.size, theta=1e6)
        self.positions = self.rotary.max_positions

    def forward(self, model: Module) -> Tensor:
        x = self.embed(model)
        for index, layer in model.layers.each_layer(self.layers):
            normed, attends = self.norm(layer.operator_norm, x), self.types[index] == GLOBAL
            x = x + (self.attention(layer.self_attn, normed) if attends else self.convolution(layer.conv, normed))
            x = x + self.feed_forward(layer.feed_forward, self.norm(layer.ffn_norm, x), index)
        return self.logits(model, self.norm(model.embedding_norm, x))

    def attention(self, attention: Module, x: Tensor) -> Tensor:
        q = self.norm(attention.q_layernorm, linear(attention.q_proj, x, self.queries))
        k = self.norm(attention.k_layernorm, linear(attention.k_proj, x, self.keys))
        v = linear(attention.v_proj, x, self.keys)
        mixed = attend(rotate(q, self.rotary), write_cache(rotate(k, self.rotary), v))
        return linear(attention.out_proj, mixed, self.hidden)

    def convolution(self, block: Module, x: Tensor) -> Tensor:
        bias, channels = self.config.get("conv_bias", False), Features(self.hidden)
        before, after, u = linears(block.in_proj, x, channels, channels, channels, bias=bias)
        (mixed,) = convolve(block.conv, [before * u], self.config.count("conv_L_cache", 3), bias)
        return linear(block.out_proj, after * mixed, self.hidden, bias)

    def feed_forward(self, mlp: Module, x: Tensor, index: int) -> Tensor:
        config, mixture = self.config, self.mixture
        if mixture is None or index < config.get("num_dense_layers", 2):
            return gated_mlp(mlp, x, self.inner, Function.SILU, names=NUMBERED)
        bias = mlp.expert_bias.vector(mixture.experts) if config.get("use_expert_bias", True) else None
        logits = linear(mlp.gate, x, mixture.experts, precise=True)
        return experts(mlp.experts, x, route(logits, mixture, config.get("norm_topk_prob", True), bias=bias), mixture)


def _dense_inner(config: Config) -> int:
    """The config may give the size of an ungated MLP, of which a gated one takes two thirds."""
    inner = config.count("block_ff_dim" if config.values.get("block_ff_dim") else "intermediate_size")
    if not config.get("block_auto_adjust_ff_dim", True):
        return inner
    if config.values.get("block_ffn_dim_multiplier", 1) is None:  # here a null differs from no key: it is not rounded
        return 2 * inner // 3
    scaled = int(config.positive("block_ffn_dim_multiplier", 1) * (2 * inner // 3))
    return scaled + -scaled % config.count("block_multiple_of", 256)


def _read_mixture(config: Config) -> Mixture:
    sizes = "num_experts", "num_experts_per_tok", "moe_intermediate_size"
    routing = Routing(Activation(Function.SIGMOID), config.positive("routed_scaling_factor", 1), eps=1e-6)
    return dataclasses.replace(read_mixture(config, *sizes, Activation(Function.SILU)), names=NUMBERED, routing=routing)
