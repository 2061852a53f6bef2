"""Nemotron-H and Nemotron 3: each layer is just one of Mamba2, attention without rope, an MLP or experts."""

import dataclasses

from firstlight.checkpoint.config import Config
from firstlight.ir.activations import Activation
from firstlight.models.layers.attention import attend, read_heads, write_cache
from firstlight.models.layers.builder import Builder, Module
from firstlight.models.layers.family import GLOBAL, Family
from firstlight.models.layers.feed_forward import UNGATED, plain_mlp, read_function
from firstlight.models.layers.linear import embedding, linear
from firstlight.models.layers.mamba import Mamba, mamba, read_mamba_heads, require_unlimited_steps
from firstlight.models.layers.sparse_block import read_sparse_block, sparse_block
from firstlight.models.layers.tensor import Tensor

MAMBA, ATTENTION, MLP, EXPERTS = KINDS = "M", "*", "-", "E"  # as hybrid_override_pattern writes them
NAMED_KINDS = {"mamba": MAMBA, "linear_attention": MAMBA, "attention": ATTENTION, GLOBAL: ATTENTION}
NAMED_KINDS |= {"mlp": MLP, "moe": EXPERTS}
# Some configs have other names for these keys, and those win.
ALIASES = {"n_groups": "mamba_n_groups", "conv_kernel": "mamba_d_conv", "use_conv_bias": "mamba_conv_bias"}


class Network(Family):
    defaults = {"num_key_value_heads": 8, "max_position_embeddings": 4096}
    defaults |= {"mamba_num_heads": 128, "n_groups": 8, "ssm_state_size": 128}
    skipped = ("mtp",)  # the multi-token-prediction layers

    def __init__(self, architecture: str, whole: Config) -> None:
        self.kinds = _read_kinds(whole)
        super().__init__(
            architecture, dataclasses.replace(whole, values=whole.values | {"num_hidden_layers": len(self.kinds)})
        )
        config = self.config
        config.require("attention_bias", False)
        config.require("sliding_window")
        config.require("per_layer_config", {})
        self.eps, self.positions = config.positive("layer_norm_epsilon", 1e-5), config.count("max_position_embeddings")
        self.function = read_function(config, "mlp_hidden_act", "relu2")
        self.queries, self.keys = read_heads(
            config.with_defaults({"head_dim": config.count("attention_head_dim", 128)})
        )
        self.mamba = _read_mamba(config)
        self.block = read_sparse_block(config, Activation(self.function), UNGATED) if EXPERTS in self.kinds else None

    def language_model(self, builder: Builder) -> Module:
        return Module(builder, "model" if builder.weights.has("model.embeddings.weight") else "backbone")

    def end_modules(self, model: Module) -> tuple[Module, Module]:
        return model.embeddings, Module(model.builder, "lm_head")

    def forward(self, model: Module) -> Tensor:
        x = embedding(model.embeddings, self.vocabulary, self.hidden)
        for index, layer in model.layers.each_layer(self.layers):
            x = x + self.mixer(layer.mixer, self.norm(layer.norm, x), self.kinds[index])
        return self.logits(model, self.norm(model.norm_f, x))

    def mixer(self, mixer: Module, x: Tensor, kind: str) -> Tensor:
        if kind == MAMBA:
            return mamba(mixer, x, self.mamba, self.eps)
        if kind == ATTENTION:
            q = linear(mixer.q_proj, x, self.queries)
            k, v = (linear(module, x, self.keys) for module in (mixer.k_proj, mixer.v_proj))
            return linear(mixer.o_proj, attend(q, write_cache(k, v)), self.hidden)
        if kind == EXPERTS and self.block:
            return sparse_block(mixer, x, self.block)
        inner, bias = self.config.count("intermediate_size"), self.config.get("mlp_bias", False)
        return plain_mlp(mixer, x, inner, self.function, bias)


def _read_kinds(config: Config) -> list[str]:
    """Of each layer. These, and not num_hidden_layers, say how many there are."""
    key = next((key for key in ("layers_block_type", "layer_types") if config.values.get(key)), None)
    if key:
        kinds = [NAMED_KINDS.get(name, name) for name in config.optional(key, list[str]) or []]
    else:
        kinds = list(config.get(key := "hybrid_override_pattern", ""))
    if not kinds:
        raise config.invalid(key, "this or layers_block_type must give each layer's kind")
    if set(kinds) - set(KINDS):
        raise config.unsupported(key, "this family with Mamba (M), attention (*), MLP (-) and expert (E) layers")
    return kinds


def _read_mamba(config: Config) -> Mamba:
    groups_key, taps_key, bias_key = (alias if alias in config.values else key for key, alias in ALIASES.items())
    require_unlimited_steps(config)
    require_unlimited_steps(config, "mamba_dt_limit")
    size = config.count("mamba_head_dim", 64)
    heads, groups = read_mamba_heads(config, "mamba_num_heads", size, groups_key, "ssm_state_size")
    function = read_function(config, "mamba_hidden_act", "silu")
    return Mamba(
        heads, groups, config.count(taps_key, 4), function, config.get(bias_key, True), config.get("use_bias", False)
    )
