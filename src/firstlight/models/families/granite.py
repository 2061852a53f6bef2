"""Granite: Llama with four multipliers. Granite 4.0 has a shared MLP, and may have experts and Mamba2 layers."""

import dataclasses

from firstlight.checkpoint.config import Config
from firstlight.ir.activations import Activation, Function
from firstlight.models.layers.attention import attend, read_heads, rotate, write_cache
from firstlight.models.layers.builder import Module
from firstlight.models.layers.family import GLOBAL, Family
from firstlight.models.layers.feed_forward import Mixture, experts, gated_mlp, read_function, read_mixture, route
from firstlight.models.layers.linear import linear, linears
from firstlight.models.layers.mamba import Mamba, mamba, read_mamba_heads, require_unlimited_steps
from firstlight.models.layers.rotary import read_rotary
from firstlight.models.layers.sharding import Features
from firstlight.models.layers.tensor import Tensor

IS_MAMBA = {"mamba": True, "linear_attention": True, "attention": False, GLOBAL: False}
MAMBA_DEFAULTS = {"mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256}


class Network(Family):
    def __init__(self, architecture: str, whole: Config) -> None:
        super().__init__(architecture, whole)
        config, self.is_hybrid = self.config, architecture == "GraniteMoeHybridForCausalLM"
        config.require("normalization_function", "rmsnorm")
        config.require("position_embedding_type", "rope", *["nope"] * self.is_hybrid)
        config.require("per_layer_config", {})
        config.require("is_causal", True)
        self.function, self.bias = read_function(config, "hidden_act", "silu"), config.get("attention_bias", False)
        self.mamba_layers = self._mamba_layers() if self.is_hybrid else set()
        self.mamba = _read_mamba(config.with_defaults(MAMBA_DEFAULTS), self.function) if self.mamba_layers else None
        self.queries, self.keys = read_heads(config)
        rotary = read_rotary(config, self.keys.size)
        has_rope = not self.is_hybrid or config.values.get("position_embedding_type") == "rope"
        self.rotary, self.positions = rotary if has_rope else None, rotary.max_positions
        sizes = "num_local_experts", "num_experts_per_tok", "intermediate_size"
        is_sparse = self.is_hybrid and config.get("num_local_experts", 0) > 0
        self.mixture = read_mixture(config, *sizes, Activation(self.function)) if is_sparse else None

    def _mamba_layers(self) -> set[int]:
        key = "layer_types" if self.config.values.get("layer_types") else "layers_block_type"
        listed = self.config.optional(key, list[str]) or ["mamba"] * self.layers
        if len(listed) != self.layers:
            raise self.config.invalid(key, f"{self.layers} entries are needed")
        if set(listed) - set(IS_MAMBA):
            raise self.config.unsupported(key, "Granite with mamba and attention layers")
        return {index for index, kind in enumerate(listed) if IS_MAMBA[kind]}

    def forward(self, model: Module) -> Tensor:
        damping = self.config.positive("residual_multiplier", 1)
        x = self.embed(model) * self.config.positive("embedding_multiplier", 1)
        for index, layer in model.layers.each_layer(self.layers):
            x = x + self.mixer(layer, self.norm(layer.input_layernorm, x), index) * damping
            x = x + self.feed_forward(layer, self.norm(layer.post_attention_layernorm, x)) * damping
        # Scaled before the output layer, whose result then goes straight to the sampler, and can be screened.
        return self.logits(model, self.norm(model.norm, x) / self.config.positive("logits_scaling", 1))

    def mixer(self, layer: Module, x: Tensor, index: int) -> Tensor:
        if self.mamba and index in self.mamba_layers:
            return mamba(layer.mamba, x, self.mamba, self.eps)
        return self.attention(layer.self_attn, x)

    def attention(self, attention: Module, x: Tensor) -> Tensor:
        q = linear(attention.q_proj, x, self.queries, self.bias)
        k, v = (linear(module, x, self.keys, self.bias) for module in (attention.k_proj, attention.v_proj))
        if self.rotary:
            q, k = rotate(q, self.rotary), rotate(k, self.rotary)
        mixed = attend(q, write_cache(k, v), scale=self.config.positive("attention_multiplier", 1))
        return linear(attention.o_proj, mixed, self.hidden, self.bias)

    def feed_forward(self, layer: Module, x: Tensor) -> Tensor:
        config = self.config
        if not self.is_hybrid:
            return gated_mlp(
                layer.mlp, x, config.count("intermediate_size"), self.function, config.get("mlp_bias", False)
            )
        if self.mixture is None:
            return self.shared(layer.shared_mlp, x)
        sparse = self.sparse(layer.block_sparse_moe, x, self.mixture)
        return sparse if config.get("shared_intermediate_size", 1) == 0 else self.shared(layer.shared_mlp, x) + sparse

    def shared(self, mlp: Module, x: Tensor) -> Tensor:
        inner = self.config.count("shared_intermediate_size", 1024)
        if mlp.builder.weights.has(mlp.gate_proj.weight.path):  # GGUF has the two halves apart
            return gated_mlp(mlp, x, inner, self.function)
        gate, up = linears(mlp.input_linear, x, Features(inner), Features(inner))
        return linear(mlp.output_linear, gate.apply(self.function) * up, self.hidden)

    def sparse(self, block: Module, x: Tensor, mixture: Mixture) -> Tensor:
        if block.builder.weights.has(block.router.weight.path):  # the names that transformers 5 has in memory
            router, block = block.router, block.experts
        else:
            router = block.router.layer
            mixture = dataclasses.replace(mixture, stacks=("input_linear.weight", "output_linear.weight"))
        return experts(block, x, route(linear(router, x, mixture.experts, precise=True), mixture), mixture)


def _read_mamba(config: Config, function: Function) -> Mamba:
    require_unlimited_steps(config)
    size, rest = divmod(config.count("mamba_expand", 2) * config.count("hidden_size"), config.count("mamba_n_heads"))
    if rest or config.values.get("mamba_d_head") not in (None, "auto", size):
        raise config.invalid("mamba_n_heads", "heads of mamba_d_head must fill mamba_expand times hidden_size")
    heads, groups = read_mamba_heads(config, "mamba_n_heads", size, "mamba_n_groups", "mamba_d_state")
    biases = config.get("mamba_conv_bias", True), config.get("mamba_proj_bias", False)
    return Mamba(heads, groups, config.count("mamba_d_conv", 4), function, *biases)
