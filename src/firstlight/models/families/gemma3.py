"""Gemma 3, as text: five windowed layers to a global one, with a norm before and after every branch."""

import math

from firstlight.checkpoint.config import Config
from firstlight.models.layers.attention import attend, read_heads, rotate, write_cache
from firstlight.models.layers.builder import Module
from firstlight.models.layers.family import GLOBAL, SLIDING, Family
from firstlight.models.layers.feed_forward import gated_mlp, read_function
from firstlight.models.layers.linear import linear
from firstlight.models.layers.rotary import read_rotary
from firstlight.models.layers.tensor import Tensor, softcap


class Network(Family):
    defaults = {
        "vocab_size": 262208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "sliding_window": 4096,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
    }
    skipped = ("vision_tower", "multi_modal_projector", "model.vision_tower", "model.multi_modal_projector")
    norm_offset = 1

    def __init__(self, architecture: str, whole: Config) -> None:
        super().__init__(architecture, whole)
        config = self.config
        config.require("attn_logit_softcapping")
        config.require("per_layer_config", {})
        self.types = self.layer_types(SLIDING, config.count("sliding_window_pattern", 6))
        self.queries, self.keys = read_heads(config)
        self.function = read_function(config, "hidden_activation", "gelu_pytorch_tanh")
        self.bias = config.get("attention_bias", False)
        # transformers 5 has a rope for each kind of layer. Before that, rope_scaling applied to the global ones.
        ropes = config.section("rope_parameters")
        scaled = Config(ropes.section(GLOBAL).values | config.section("rope_scaling").values)
        near, far = config.positive("rope_local_base_freq", 1e4), config.positive("rope_theta", 1e6)
        self.rotaries = {
            SLIDING: read_rotary(config, self.keys.size, ropes.section(SLIDING), theta=near),
            GLOBAL: read_rotary(config, self.keys.size, scaled, theta=far),
        }
        # The config's length already includes the published linear scaling.
        is_stretched = scaled.get("rope_type", "") == "yarn"
        self.positions = (
            self.rotaries[GLOBAL].max_positions if is_stretched else config.count("max_position_embeddings")
        )

    def forward(self, model: Module) -> Tensor:
        x, inner = self.embed(model) * math.sqrt(self.hidden), self.config.count("intermediate_size")
        for index, layer in model.layers.each_layer(self.layers):
            attended = self.attention(layer.self_attn, self.norm(layer.input_layernorm, x), self.types[index])
            x = x + self.norm(layer.post_attention_layernorm, attended)
            fed = gated_mlp(layer.mlp, self.norm(layer.pre_feedforward_layernorm, x), inner, self.function)
            x = x + self.norm(layer.post_feedforward_layernorm, fed)
        cap = self.config.optional("final_logit_softcapping", float)
        return softcap(self.logits(model, self.norm(model.norm, x)), cap)

    def window(self, layer_type: str) -> int:
        """EmbeddingGemma's reaches half as far, to both sides."""
        whole = super().window(layer_type)
        return whole // 2 + 1 if whole and self.config.get("use_bidirectional_attention", False) else whole

    def attention(self, attention: Module, x: Tensor, kind: str) -> Tensor:
        q = self.norm(attention.q_norm, linear(attention.q_proj, x, self.queries, self.bias))
        k = self.norm(attention.k_norm, linear(attention.k_proj, x, self.keys, self.bias))
        v = linear(attention.v_proj, x, self.keys, self.bias)
        q, k = rotate(q, self.rotaries[kind]), rotate(k, self.rotaries[kind])
        scale = 1 / math.sqrt(self.config.positive("query_pre_attn_scalar", 256))
        return linear(attention.o_proj, attend(q, write_cache(k, v, self.window(kind)), scale), self.hidden, self.bias)
