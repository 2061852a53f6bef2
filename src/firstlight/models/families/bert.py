"""BERT, and RoBERTa with its multilingual forms: encoders with learned positions, and a norm after each residual."""

from firstlight.checkpoint.config import Config
from firstlight.checkpoint.pooler import CLS
from firstlight.ir.activations import Activation, Function
from firstlight.ir.state import KvCache
from firstlight.ir.weights import Matrix
from firstlight.models.layers.attention import attend, read_heads, write_cache
from firstlight.models.layers.builder import Builder, Module
from firstlight.models.layers.family import Family
from firstlight.models.layers.feed_forward import read_function
from firstlight.models.layers.head import Head, dense
from firstlight.models.layers.linear import embedding, linear
from firstlight.models.layers.positions import POSITIONS, LearnedPositions
from firstlight.models.layers.sharding import Features
from firstlight.models.layers.tensor import Tensor

PREFIXES = ("", "bert", "roberta", "distilbert")


class Network(Family):
    defaults = {"type_vocab_size": 2, "max_position_embeddings": 512}
    generates = has_rope = False
    has_types = True
    other_heads: tuple[str, ...] = ("cls", "lm_head", "classifier", "pooler", "bert.pooler", "roberta.pooler")

    def __init__(self, architecture: str, whole: Config) -> None:
        super().__init__(architecture, whole)
        config, self.is_bert = self.config, architecture.endswith("BertModel")
        config.require("position_embedding_type", "absolute")
        config.require("is_decoder", False)
        self.eps, self.function = config.positive("layer_norm_eps", 1e-12), read_function(config, "hidden_act", "gelu")
        self.heads, _ = read_heads(config)
        self.padding = None if self.is_bert else config.get("pad_token_id", 1)
        self.positions = config.count("max_position_embeddings") - (0 if self.padding is None else self.padding + 1)
        if self.positions < 1 or (self.padding or 0) < 0:
            raise config.invalid("pad_token_id", "it must be from 0 to below the last position")

    def language_model(self, builder: Builder) -> Module:
        places = [Module(builder, prefix) for prefix in PREFIXES]
        found = (model for model in places if builder.weights.has(model.embeddings.word_embeddings.weight.path))
        return next(found, places[0])

    def norm(self, module: Module, x: Tensor) -> Tensor:
        return x.normed(self.eps, module.weight.vector(self.hidden), bias=module.bias.vector(self.hidden))

    def embed(self, model: Module) -> Tensor:
        builder, tables = model.builder, model.embeddings

        def table(module: Module, rows: str) -> Matrix:
            return builder.weights.table(module.weight.path, self.config.count(rows), self.hidden)

        positions = table(tables.position_embeddings, "max_position_embeddings")
        types = table(tables.token_type_embeddings, "type_vocab_size") if self.has_types else None
        for buffer in (tables.position_ids, tables.token_type_ids):  # older versions saved these
            builder.weights.dismiss(buffer.path)
        builder.learned_positions = LearnedPositions(positions, types, self.padding)
        x = embedding(tables.word_embeddings, self.vocabulary, self.hidden)
        return self.norm(tables.LayerNorm, x + Tensor(builder, builder.input(POSITIONS, self.hidden)))

    def forward(self, model: Module) -> Tensor:
        x, inner = self.embed(model), Features(self.config.count("intermediate_size"))
        cache: KvCache | None = None  # no later step reads it, so each layer overwrites the one before
        for _, layer in model.encoder.layer.each_layer(self.layers):
            attention, projections = layer.attention, layer.attention["self"]
            q, k, v = (linear(projections[name], x, self.heads, bias=True) for name in ("query", "key", "value"))
            mixed = attend(q, cache := write_cache(k, v, cache=cache))
            x = self.norm(attention.output.LayerNorm, x + linear(attention.output.dense, mixed, self.hidden, True))
            hidden = linear(layer.intermediate.dense, x, inner, bias=True).apply(self.function)
            x = self.norm(layer.output.LayerNorm, x + linear(layer.output.dense, hidden, self.hidden, bias=True))
        return self.logits(model, x)

    def classifier(self, model: Module, labels: int) -> Head:
        outer = Module(model.builder, "classifier")
        first, second = (model.pooler.dense, outer) if self.is_bert else (outer.dense, outer.out_proj)
        squashed = dense(first, self.hidden, self.hidden, activation=Activation(Function.TANH))
        return Head(CLS, [squashed, dense(second, self.hidden, labels)])
