"""Phi-3 and Phi-4: Llama with fused projections. Rope may turn only part of a head, and may be longrope."""

from firstlight.checkpoint.config import Config
from firstlight.ir.state import FULL
from firstlight.models.layers.attention import attend, read_heads, rotate, write_cache
from firstlight.models.layers.builder import Module
from firstlight.models.layers.family import Family
from firstlight.models.layers.feed_forward import read_function
from firstlight.models.layers.linear import linear, linears
from firstlight.models.layers.rotary import read_longrope, read_rotary
from firstlight.models.layers.sharding import Features
from firstlight.models.layers.tensor import Tensor

LONGROPE = ("longrope", "su", "yarn")  # this family's first configs had the latter two names for it


class Network(Family):
    defaults = {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096}

    def __init__(self, architecture: str, whole: Config) -> None:
        super().__init__(architecture, whole)
        config = self.config
        config.require("attention_bias", False)
        config.require("per_layer_config", {})
        self.function = read_function(config, "hidden_act", "silu")
        self.queries, self.keys = read_heads(config)
        if config.rope.get("rope_type", "") in LONGROPE:
            self.rotary = read_longrope(config, self.keys.size)
        else:
            self.rotary = read_rotary(config, self.keys.size, partial=1)
        self.positions = self.rotary.max_positions
        # The long models name a window beyond their last position.
        window = config.count("sliding_window", self.positions)
        self.cache_window = window if window < self.positions else FULL

    def forward(self, model: Module) -> Tensor:
        x = self.embed(model)
        for _, layer in model.layers.each_layer(self.layers):
            x = x + self.attention(layer.self_attn, self.norm(layer.input_layernorm, x))
            x = x + self.feed_forward(layer.mlp, self.norm(layer.post_attention_layernorm, x))
        return self.logits(model, self.norm(model.norm, x))

    def attention(self, attention: Module, x: Tensor) -> Tensor:
        q, k, v = linears(attention.qkv_proj, x, self.queries, self.keys, self.keys)
        mixed = attend(rotate(q, self.rotary), write_cache(rotate(k, self.rotary), v, self.cache_window))
        return linear(attention.o_proj, mixed, self.hidden)

    def feed_forward(self, mlp: Module, x: Tensor) -> Tensor:
        inner = Features(self.config.count("intermediate_size"))
        gate, up = linears(mlp.gate_up_proj, x, inner, inner)
        return linear(mlp.down_proj, gate.apply(self.function) * up, self.hidden)
