"""DeepSeek V3 and R1: latent attention, and experts after a few dense layers. Kimi K2 and GLM-4.7-Flash are alike."""

import math
from typing import Any

from firstlight.checkpoint.config import Config
from firstlight.ir.activations import Activation
from firstlight.models.layers.attention import rotate
from firstlight.models.layers.builder import Builder, Module
from firstlight.models.layers.family import Family
from firstlight.models.layers.feed_forward import gated_mlp, read_function
from firstlight.models.layers.latent import (
    absorbed,
    attend_to_latents,
    head_linear,
    linear_in_halves,
    read_size,
    write_latent,
)
from firstlight.models.layers.linear import linear
from firstlight.models.layers.per_layer import listed
from firstlight.models.layers.respelling import Respelled
from firstlight.models.layers.rotary import read_rotary
from firstlight.models.layers.sparse_block import read_sparse_block, sparse_block
from firstlight.models.layers.tensor import Tensor

LOW_RANK_EPS = 1e-6  # of the two norms inside the attention, whatever the config says
DEEPSEEK: dict[str, Any] = {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "first_k_dense_replace": 3}
DEEPSEEK |= {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
GLM = DEEPSEEK | {"n_group": 1, "topk_group": 1, "qk_nope_head_dim": 192, "v_head_dim": 256, "rms_norm_eps": 1e-5}
DEFAULTS = {"GlmMoeDsaForCausalLM": GLM}
DEFAULTS |= {"Glm4MoeLiteForCausalLM": GLM | {"routed_scaling_factor": 1.8, "first_k_dense_replace": 1}}


class Network(Family):
    skipped = ("vision_tower", "mm_projector", "model.vision_tower", "model.mm_projector")  # Kimi K2.5's

    def __init__(self, architecture: str, whole: Config) -> None:
        self.defaults = {**DEFAULTS.get(architecture, DEEPSEEK), **self.defaults}
        super().__init__(architecture, whole)
        config = self.config
        self.heads, self.bias = config.count("num_attention_heads"), config.get("attention_bias", False)
        config.require("num_key_value_heads", self.heads)
        config.require("moe_layer_freq", 1)
        config.require("mlp_bias", False)
        self.rope = config.count("qk_rope_head_dim")
        self.rank = read_size(config, "kv_lora_rank", beside=self.rope)
        self.plain, self.values = read_size(config, "qk_nope_head_dim"), read_size(config, "v_head_dim")
        self.rotary, self.interleaved = read_rotary(config, self.rope), config.get("rope_interleave", True)
        self.positions = self.rotary.max_positions
        self.scale = (self.plain + self.rope) ** -0.5 * _yarn_gain(config.rope) ** 2
        self.function = read_function(config, "hidden_act", "silu")
        dense = config.get("first_k_dense_replace", 0)
        kinds = listed(config, "mlp_layer_types", "dense", "sparse")
        self.is_sparse = [kinds[index] == "sparse" if kinds else index >= dense for index in range(self.layers)]
        self.block = read_sparse_block(config, Activation(self.function)) if any(self.is_sparse) else None

    def language_model(self, builder: Builder) -> Module:
        """transformers saves Kimi K2.5's layers under the name that its vision tower's have."""
        model = super().language_model(builder)
        has_blocks = builder.weights.has(model.blocks[0].input_layernorm.weight.path)
        return Respelled(builder, model.path, {"layers": "blocks"}) if has_blocks else model

    def forward(self, model: Module) -> Tensor:
        x, chosen = self.embed(model), None
        for index, layer in model.layers.each_layer(self.layers):
            normed = self.norm(layer.input_layernorm, x)
            low = self.low_rank(layer.self_attn, normed)
            chosen = self.choose(layer.self_attn.indexer, normed, low, index) or chosen
            x = x + self.attention(layer.self_attn, normed, low, chosen)
            x = x + self.feed_forward(layer.mlp, self.norm(layer.post_attention_layernorm, x), index)
        for extra in range(max(1, self.config.get("num_nextn_predict_layers", 1))):
            model.layers[self.layers + extra].skip()  # multi-token prediction
        return self.logits(model, self.norm(model.norm, x))

    def low_rank(self, attention: Module, x: Tensor) -> Tensor:
        """What the queries are made from."""
        if not self.config.get("q_lora_rank", 0):
            return x
        low = linear(attention.q_a_proj, x, self.config.count("q_lora_rank"), self.bias)
        return low.normed(LOW_RANK_EPS, attention.q_a_layernorm.weight.vector(low.width))

    def choose(self, indexer: Module, x: Tensor, low: Tensor, index: int) -> Tensor | None:
        """The tokens to attend to, if this layer chooses them."""
        return None

    def attention(self, attention: Module, x: Tensor, low: Tensor, chosen: Tensor | None) -> Tensor:
        """Only the latent and one rotated key are cached. Keys and values are never expanded from them."""
        queries = attention.q_proj if low is x else attention.q_b_proj
        q, q_rope = linear_in_halves(queries, low, self.heads, self.plain, self.rope)
        both = linear(attention.kv_a_proj_with_mqa, x, self.rank + self.rope, self.bias)
        latent = both.columns(0, self.rank).normed(LOW_RANK_EPS, attention.kv_a_layernorm.weight.vector(self.rank))
        k_rope = both.columns(self.rank, self.rope)
        q_rope, k_rope = (rotate(part, self.rotary, interleaved=self.interleaved) for part in (q_rope, k_rope))
        into, out_of = absorbed(attention.kv_b_proj, self.heads, self.plain, self.values, self.rank)
        cache = write_latent(latent, k_rope)
        mixed = attend_to_latents(head_linear(q, into), cache, self.scale, rope_queries=q_rope, chosen=chosen)
        return linear(attention.o_proj, head_linear(mixed, out_of), self.hidden, self.bias)

    def feed_forward(self, mlp: Module, x: Tensor, index: int) -> Tensor:
        if self.block and self.is_sparse[index]:
            return sparse_block(mlp, x, self.block)
        return gated_mlp(mlp, x, self.config.count("intermediate_size"), self.function)


def _yarn_gain(rope: Config) -> float:
    """DeepSeek's YaRN scales whole queries and keys, not only the parts that turn."""
    if rope.get("rope_type", "default") == "default":
        return 1
    return 1 + 0.1 * rope.get("mscale_all_dim", 0.0) * math.log(max(1, rope.positive("factor", 1)))
