"""Gemma 4, as text. The E models add an input to each layer, and their later layers read earlier ones' caches."""

import math

from firstlight.checkpoint.config import Config
from firstlight.ir.activations import Activation
from firstlight.ir.state import KvCache
from firstlight.models.layers.attention import attend, read_heads, rotate, write_cache
from firstlight.models.layers.builder import Module
from firstlight.models.layers.family import GLOBAL, SLIDING, Family
from firstlight.models.layers.feed_forward import Mixture, experts, gated_mlp, read_function, read_mixture, route
from firstlight.models.layers.linear import embedding, linear
from firstlight.models.layers.rotary import read_rotary
from firstlight.models.layers.sharding import Heads
from firstlight.models.layers.tensor import Tensor, softcap

ROPES = {
    SLIDING: {"rope_theta": 1e4},
    GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class Network(Family):
    defaults = {"head_dim": 256, "max_position_embeddings": 131072, "sliding_window": 512, "tie_word_embeddings": True}
    skipped = ("model.vision_tower", "model.embed_vision", "model.audio_tower", "model.embed_audio")

    def __init__(self, architecture: str, whole: Config) -> None:
        is_unified = "Unified" in architecture
        if is_unified:
            self.defaults = {**self.defaults, "sliding_window": 1024, "max_position_embeddings": 262144}
        super().__init__(architecture, whole)
        config = self.config
        config.require("use_bidirectional_attention", "vision", False)  # among a picture's tokens, so never here
        config.require("is_causal", True)
        for key in ("attn_logit_softcapping", "rope_scaling"):
            config.require(key)
        self.function = read_function(config, "hidden_activation", "gelu_pytorch_tanh")
        self.bias, self.keys_are_values = config.get("attention_bias", False), config.get("attention_k_eq_v", False)
        self.types = [*self.layer_types(SLIDING, 6)[:-1], GLOBAL]  # transformers makes the last one global too
        self.heads = [self._read_heads(index) for index in range(self.layers)]
        self.first_shared = self.layers - config.get("num_kv_shared_layers", 0)
        self._check_sharing()
        self.layer_input = 0 if is_unified else config.get("hidden_size_per_layer_input", 256)
        sizes = "num_experts", "top_k_experts", "moe_intermediate_size"
        is_sparse = config.get("enable_moe_block", False)
        self.mixture = read_mixture(config, *sizes, Activation(self.function)) if is_sparse else None
        ropes = config.section("rope_parameters").with_defaults(ROPES)
        self.rotaries = {
            (kind, keys.size): read_rotary(config, keys.size, ropes.section(kind))
            for kind, (_, keys) in zip(self.types, self.heads, strict=True)
        }
        self.positions = self.rotaries[GLOBAL, self.heads[-1][1].size].max_positions

    def _read_heads(self, index: int) -> tuple[Heads, Heads]:
        """transformers 5.27 writes each layer's differences out; earlier configs give those of all global layers."""
        config = self.config
        if "per_layer_config" in config.values:
            listed = config.section("per_layer_config")
            own = next((listed.section(key).values for key in listed.values if key.lstrip("0") == str(index or "")), {})
            if own.keys() - {"head_dim", "num_key_value_heads"}:
                raise config.unsupported("per_layer_config", "layers that differ in head_dim and num_key_value_heads")
        elif self.types[index] == GLOBAL:
            fewer = config.optional("num_global_key_value_heads", int) if self.keys_are_values else None
            own = {"head_dim": config.count("global_head_dim", 512)} | ({"num_key_value_heads": fewer} if fewer else {})
        else:
            own = {}
        return read_heads(Config(config.values | own))

    def _check_sharing(self) -> None:
        if not 0 < self.first_shared <= self.layers:
            raise self.config.invalid("num_kv_shared_layers", f"it must be below the {self.layers} layers")
        layers = list(zip(self.types, (keys for _, keys in self.heads), strict=True))
        if not set(layers[self.first_shared :]) <= dict(layers[: self.first_shared]).items():
            raise self.config.invalid("num_kv_shared_layers", "each needs an earlier layer of its kind to share with")

    def forward(self, model: Module) -> Tensor:
        x, caches = self.embed(model) * math.sqrt(self.hidden), dict[str, KvCache]()
        inputs = self.layer_inputs(model, x) if self.layer_input else None
        for index, layer in model.layers.each_layer(self.layers):
            attended = self.attention(layer.self_attn, self.norm(layer.input_layernorm, x), index, caches)
            x = x + self.norm(layer.post_attention_layernorm, attended)
            x = x + self.norm(layer.post_feedforward_layernorm, self.feed_forward(layer, x, index))
            if inputs:
                gate = linear(layer.per_layer_input_gate, x, self.layer_input).apply(self.function)
                own = gate * inputs.columns(index * self.layer_input, self.layer_input)
                x = x + self.norm(layer.post_per_layer_input_norm, linear(layer.per_layer_projection, own, self.hidden))
            x = x * layer.layer_scalar.vector(1).repeated(self.hidden)
        cap = self.config.optional("final_logit_softcapping", float)
        return softcap(self.logits(model, self.norm(model.norm, x)), cap)

    def layer_inputs(self, model: Module, x: Tensor) -> Tensor:
        """Every layer's input side by side: an embedding of its own, and a projection of the main one."""
        size, width = self.layer_input, self.layers * self.layer_input
        embedded = embedding(
            model.embed_tokens_per_layer, self.config.count("vocab_size_per_layer_input", 262144), width
        )
        projected = linear(model.per_layer_model_projection, x, width) / math.sqrt(self.hidden)
        normed = projected.normed(self.eps, model.per_layer_projection_norm.weight.vector(size), size)
        return (normed + embedded * math.sqrt(size)) / math.sqrt(2)

    def attention(self, attention: Module, x: Tensor, index: int, caches: dict[str, KvCache]) -> Tensor:
        """`caches` holds the latest cache of each kind of layer."""
        kind, (queries, keys) = self.types[index], self.heads[index]
        rotary = self.rotaries[kind, keys.size]
        q = rotate(self.norm(attention.q_norm, linear(attention.q_proj, x, queries, self.bias)), rotary)
        if index < self.first_shared:
            k = linear(attention.k_proj, x, keys, self.bias)
            v = k if self.keys_are_values and kind == GLOBAL else linear(attention.v_proj, x, keys, self.bias)
            k, v = rotate(self.norm(attention.k_norm, k), rotary), v.normed(self.eps)
            caches[kind] = write_cache(k, v, self.window(kind))
        else:
            for unused in (attention.k_proj, attention.v_proj, attention.k_norm):
                unused.skip()
        return linear(attention.o_proj, attend(q, caches[kind], scale=1), self.hidden, self.bias)

    def feed_forward(self, layer: Module, x: Tensor, index: int) -> Tensor:
        doubled = index >= self.first_shared and self.config.get("use_double_wide_mlp", False)
        inner = self.config.count("intermediate_size") * (2 if doubled else 1)
        dense = gated_mlp(layer.mlp, self.norm(layer.pre_feedforward_layernorm, x), inner, self.function)
        if self.mixture is None:
            return dense
        routes = self.router(layer.router, x, self.mixture)
        sparse = experts(layer.experts, self.norm(layer.pre_feedforward_layernorm_2, x), routes, self.mixture)
        return self.norm(layer.post_feedforward_layernorm_1, dense) + self.norm(
            layer.post_feedforward_layernorm_2, sparse
        )

    def router(self, router: Module, x: Tensor, mixture: Mixture) -> Tensor:
        normed = x.normed(self.eps, router.scale.vector(self.hidden)) / math.sqrt(self.hidden)
        logits = linear(router.proj, normed, mixture.experts, precise=True)
        return route(logits, mixture, scales=router.per_expert_scale.vector(mixture.experts))
