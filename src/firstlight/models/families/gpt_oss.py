"""gpt-oss: windowed and full attention in turn, both with sinks, and experts with biases and a clamped gate."""

import dataclasses

from firstlight.checkpoint.config import Config
from firstlight.ir.activations import Activation, Function
from firstlight.models.layers.attention import attend, read_heads, rotate, write_cache
from firstlight.models.layers.builder import Module
from firstlight.models.layers.family import SLIDING, Family
from firstlight.models.layers.feed_forward import experts, read_mixture, route
from firstlight.models.layers.linear import linear
from firstlight.models.layers.rotary import read_rotary
from firstlight.models.layers.tensor import Tensor

YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class Network(Family):
    defaults = {"head_dim": 64, "sliding_window": 128, "rms_norm_eps": 1e-5, "max_position_embeddings": 131072}

    def __init__(self, architecture: str, whole: Config) -> None:
        super().__init__(architecture, whole)
        config = self.config
        config.require("hidden_act", "silu")
        config.require("per_layer_config", {})
        config.require("is_causal", True)
        self.types, self.bias = self.layer_types(SLIDING, 2), config.get("attention_bias", True)
        self.queries, self.keys = read_heads(config)
        clamp = config.positive("swiglu_limit", 7.0), config.positive("swiglu_alpha", 1.702)
        sizes = "num_local_experts", "num_experts_per_tok", "intermediate_size"
        mixture = read_mixture(config, *sizes, Activation(Function.CLAMPED_SWIGLU, *clamp))
        self.mixture = dataclasses.replace(mixture, bias=True, transposed=True)
        has_rope = config.values.get("rope_parameters") or config.values.get("rope_scaling")
        rope = config.rope if has_rope else Config(config.rope.values | YARN)
        self.rotary = read_rotary(config, self.keys.size, rope, theta=150000)
        self.positions = self.rotary.max_positions

    def forward(self, model: Module) -> Tensor:
        x = self.embed(model)
        for index, layer in model.layers.each_layer(self.layers):
            x = x + self.attention(layer.self_attn, self.norm(layer.input_layernorm, x), self.types[index])
            x = x + self.feed_forward(layer.mlp, self.norm(layer.post_attention_layernorm, x))
        return self.logits(model, self.norm(model.norm, x))

    def attention(self, attention: Module, x: Tensor, kind: str) -> Tensor:
        q = rotate(linear(attention.q_proj, x, self.queries, self.bias), self.rotary)
        k = rotate(linear(attention.k_proj, x, self.keys, self.bias), self.rotary)
        cache = write_cache(k, linear(attention.v_proj, x, self.keys, self.bias), self.window(kind))
        mixed = attend(q, cache, sinks=attention.sinks.vector(self.queries.count))
        return linear(attention.o_proj, mixed, self.hidden, self.bias)

    def feed_forward(self, mlp: Module, x: Tensor) -> Tensor:
        logits = linear(mlp.router, x, self.mixture.experts, bias=True, precise=True)
        return experts(mlp.experts, x, route(logits, self.mixture), self.mixture)
