"""DeepSeek-V4: one head of keys that are also the values, over a short window and a compressed history.

Its residual is several streams, and its first layers find their experts by token id.
"""

import dataclasses
from typing import Any

from firstlight.checkpoint.config import Config
from firstlight.ir.activations import Activation, Function
from firstlight.ir.floats import Array
from firstlight.ir.state import LatentCache
from firstlight.models.layers.attention import rotate
from firstlight.models.layers.builder import Builder, Module
from firstlight.models.layers.family import SLIDING, Family
from firstlight.models.layers.feed_forward import GATED, NUMBERED
from firstlight.models.layers.grouped import grouped_linear
from firstlight.models.layers.latent import attend_to_latents, choose, compress, read_chosen, read_size, write_latent
from firstlight.models.layers.linear import linear
from firstlight.models.layers.per_layer import listed
from firstlight.models.layers.respelling import Respelled
from firstlight.models.layers.rotary import Rotary, read_rotary
from firstlight.models.layers.sharding import Heads
from firstlight.models.layers.sparse_block import choices_by_token, read_sparse_block, sparse_block
from firstlight.models.layers.streams import Streams
from firstlight.models.layers.tensor import Tensor

INDEXED, COMPRESSED = "compressed_sparse_attention", "heavily_compressed_attention"
BY_RATIO = {0: SLIDING, 4: INDEXED, 128: COMPRESSED}
MAX_STREAMS, MAX_SPAN = 16, 1024
GATE_TENSORS = "fn", "scale", "base"
# DeepSeek's names for transformers' modules.
PUBLISHED = {
    "self_attn": "attn", "mlp": "ffn", "input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm",
    "q_a_proj": "wq_a", "q_a_norm": "q_norm", "q_b_proj": "wq_b", "kv_proj": "wkv", "o_a_proj": "wo_a",
    "o_b_proj": "wo_b", "sinks": "attn_sink", "position_bias": "ape", "gate.e_score_correction_bias": "gate.bias",
    "compressor.gate_proj": "compressor.wgate", "compressor.kv_norm": "compressor.norm",
    "compressor.indexer": "indexer", "scorer.weights_proj": "weights_proj",
    "indexer.kv_proj": "indexer.compressor.wkv", "indexer.gate_proj": "indexer.compressor.wgate",
    "indexer.kv_norm": "indexer.compressor.norm", "indexer.position_bias": "indexer.compressor.ape",
    **{f"{branch}_hc.{name}": f"hc_{branch}_{name}" for branch in ("attn", "ffn") for name in GATE_TENSORS},
}  # fmt: skip


@dataclasses.dataclass(frozen=True, eq=False)
class _Behind(Rotary):
    """An entry is made at its span's last token, and turned by the position of the first."""

    tokens: int = 0

    def table(self, positions: Array, long_rows: Array | None = None) -> Array:
        return super().table(positions - self.tokens)


class Network(Family):
    defaults: dict[str, Any] = {
        "head_dim": 512, "sliding_window": 128, "o_groups": 8, "o_lora_rank": 1024, "q_lora_rank": 1024,
        "index_n_heads": 64, "index_head_dim": 128, "index_topk": 512, "max_position_embeddings": 1 << 20,
        "scoring_func": "sqrtsoftplus", "routed_scaling_factor": 1.5,
    }  # fmt: skip
    skipped = ("mtp", "model.mtp")

    def __init__(self, architecture: str, whole: Config) -> None:
        super().__init__(architecture, whole)
        config = self.config
        for key, value in {"num_key_value_heads": 1, "hidden_act": "silu", "attention_bias": False}.items():
            config.require(key, value)
        self.heads = Heads(config.count("num_attention_heads"), read_size(config, "head_dim"))
        if self.heads.count % config.count("o_groups"):
            raise config.invalid("o_groups", f"it must divide the {self.heads.count} attention heads")
        self.block = read_sparse_block(config, Activation(Function.CLAMPED_SILU, config.positive("swiglu_limit", 10)))
        kinds, hashed = listed(config, "mlp_layer_types", "hash_moe", "moe"), config.get("num_hash_layers", 3)
        self.is_hashed = [kinds[index] == "hash_moe" if kinds else index < hashed for index in range(self.layers)]
        rates = config.section("compress_rates").with_defaults({INDEXED: 4, COMPRESSED: 128})
        self.spans = {INDEXED: config.count("compress_rate_csa", rates.count(INDEXED))}
        self.spans[COMPRESSED] = config.count("compress_rate_hca", rates.count(COMPRESSED))
        streams, rounds = config.count("hc_mult", 4), config.count("hc_sinkhorn_iters", 20)
        if streams > MAX_STREAMS or max(self.spans.values()) > MAX_SPAN:
            key = "hc_mult" if streams > MAX_STREAMS else "compress_rates"
            raise config.unsupported(key, f"up to {MAX_STREAMS} streams, and spans of up to {MAX_SPAN} tokens")
        self.streams = Streams(streams, self.hidden, rounds, config.positive("hc_eps", 1e-6), self.eps)
        self.types, (near, far) = self._layer_types(), self._rotaries()
        self.rotaries, self.positions = {SLIDING: near, INDEXED: far, COMPRESSED: far}, far.max_positions
        self.backwards = {own: dataclasses.replace(own, frequencies=-own.frequencies) for own in (near, far)}
        self.behind = {
            kind: _Behind(far.frequencies, far.max_positions, far.gain, tokens=span - 1)
            for kind, span in self.spans.items()
        }
        if INDEXED in self.types and read_size(config, "index_head_dim") < 2 * len(far.frequencies):
            raise config.invalid("index_head_dim", "it must hold the numbers that rope turns")

    def _layer_types(self) -> list[str]:
        if kinds := listed(self.config, "layer_types", *BY_RATIO.values()):
            return kinds
        usual = [4 if index > 1 and index % 2 else 128 for index in range(self.layers)]
        ratios = self.config.optional("compress_ratios", list[int]) or usual  # with one more, for the MTP layer
        if len(ratios) < self.layers or set(ratios) - BY_RATIO.keys():
            raise self.config.unsupported("compress_ratios", f"{self.layers} layers with ratios of 0, 4 and 128")
        return [BY_RATIO[ratio] for ratio in ratios[: self.layers]]

    def _rotaries(self) -> tuple[Rotary, Rotary]:
        """Of the layers with only a window, and of those with a history. YaRN stretches the latter, with no gain."""
        config, size, ropes = self.config, self.heads.size, self.config.section("rope_parameters")
        share = config.positive("partial_rotary_factor", config.count("qk_rope_head_dim", size // 8) / size)
        near, far = ropes.section("main"), ropes.section("compress")
        if not (near.values and far.values):
            near = Config({"rope_theta": config.rope.positive("rope_theta", 1e4)})
            theta = config.positive("compress_rope_theta", 160000)
            far = Config({"attention_factor": 1.0} | config.rope.values | {"rope_theta": theta})
        return read_rotary(config, size, near, partial=share), read_rotary(config, size, far, partial=share)

    def language_model(self, builder: Builder) -> Module:
        """transformers writes its own names, or else DeepSeek's in all but a few places."""
        weights = builder.weights
        root = Module(builder, "model" * weights.has("model.norm.weight"))
        if weights.has(root.layers[0].input_layernorm.weight.path):
            return root
        endings = dict(PUBLISHED)
        if not weights.has(root.embed_tokens.weight.path):
            endings["embed_tokens"] = "embed"
        if not weights.has(root.hc_head.hc_fn.path):
            endings |= {f"hc_head.hc_{name}": f"hc_head_{name}" for name in GATE_TENSORS}
        if weights.has(root.layers[0].attn.norm.weight.path):
            endings["attn.kv_norm"] = "attn.norm"
        return Respelled(builder, root.path, endings)

    def end_modules(self, model: Module) -> tuple[Module, Module]:
        builder = model.builder
        return model.embed_tokens, Module(builder, "lm_head" if builder.weights.has("lm_head.weight") else "head")

    def forward(self, model: Module) -> Tensor:
        streams, x = self.streams, self.streams.copies(self.embed(model))
        parts = streams.count, streams.count, streams.count**2
        for index, layer in model.layers.each_layer(self.layers):
            gates = streams.logits(x, *(layer.attn_hc[name] for name in GATE_TENSORS), parts=parts)
            normed = self.norm(layer.input_layernorm, streams.collapse(x, gates))
            x = streams.expand(x, self.attention(layer.self_attn, normed, self.types[index]), gates)
            gates = streams.logits(x, *(layer.ffn_hc[name] for name in GATE_TENSORS), parts=parts)
            normed = self.norm(layer.post_attention_layernorm, streams.collapse(x, gates))
            x = streams.expand(x, self.feed_forward(layer.mlp, normed, self.is_hashed[index]), gates)
        gates = streams.logits(x, *(model.hc_head[f"hc_{name}"] for name in GATE_TENSORS), parts=parts[:1])
        return self.logits(model, self.norm(model.norm, streams.collapse(x, gates)))

    def attention(self, attention: Module, x: Tensor, kind: str) -> Tensor:
        config, rotary, size = self.config, self.rotaries[kind], self.heads.size
        low = self.norm(attention.q_a_norm, linear(attention.q_a_proj, x, config.count("q_lora_rank")))
        q = _turn(linear(attention.q_b_proj, low, self.heads).normed(self.eps), rotary)
        key = _turn(self.norm(attention.kv_norm, linear(attention.kv_proj, x, size)), rotary)
        window, sinks = write_latent(key, window=self.window(SLIDING)), attention.sinks.vector(self.heads.count)
        if kind == SLIDING:
            mixed = attend_to_latents(q, window, size**-0.5, sinks=sinks)
        else:
            history = self.history(attention.compressor, x, size, kind)
            chosen = self.choose(attention.compressor.indexer, x, low) if kind == INDEXED else None
            mixed = attend_to_latents(q, history, size**-0.5, chosen=chosen, recent=window, sinks=sinks)
        # The values were turned with the keys. Turning back leaves each with its distance from the query.
        mixed, sizes = _turn(mixed, self.backwards[rotary]), (config.count("o_groups"), config.count("o_lora_rank"))
        return grouped_linear(attention.o_a_proj, attention.o_b_proj, mixed, *sizes, self.hidden)

    def history(self, compressor: Module, x: Tensor, size: int, kind: str) -> LatentCache:
        span, width = self.spans[kind], size * (2 if kind == INDEXED else 1)
        values, gates = (linear(module, x, width) for module in (compressor.kv_proj, compressor.gate_proj))
        pooled = compress(values, gates, compressor.position_bias.vector(span, width), span, size)
        return write_latent(_turn(self.norm(compressor.kv_norm, pooled), self.behind[kind]), span=span)

    def choose(self, indexer: Module, x: Tensor, low: Tensor) -> Tensor:
        heads, size = self.config.count("index_n_heads"), self.config.count("index_head_dim")
        q = _turn(linear(indexer.q_b_proj, low, heads * size), self.rotaries[INDEXED], size)
        weights = linear(indexer.scorer.weights_proj, x, heads, precise=True)
        return choose(q, weights, self.history(indexer, x, size, INDEXED), read_chosen(self.config))

    def feed_forward(self, mlp: Module, x: Tensor, is_hashed: bool) -> Tensor:
        mixture = dataclasses.replace(self.block.mixture, names=NUMBERED if isinstance(mlp, Respelled) else GATED)
        choices = choices_by_token(mlp.gate.tid2eid, self.vocabulary, mixture) if is_hashed else None
        return sparse_block(mlp, x, dataclasses.replace(self.block, mixture=mixture), choices)


def _turn(x: Tensor, rotary: Rotary, size: int = 0) -> Tensor:
    return rotate(x, rotary, size, last=True, interleaved=True)
