"""ModernBERT: an encoder with rope and a gated MLP, in which two layers of three see only a window to each side."""

from firstlight.checkpoint.config import Config
from firstlight.checkpoint.pooler import CLS, MEAN
from firstlight.ir.activations import Activation
from firstlight.ir.state import FULL, KvCache
from firstlight.ir.weights import Vector
from firstlight.models.layers.attention import attend, read_heads, rotate, write_cache
from firstlight.models.layers.builder import Builder, Module
from firstlight.models.layers.family import GLOBAL, SLIDING, Family
from firstlight.models.layers.feed_forward import read_function
from firstlight.models.layers.head import Head, LayerNorm, dense
from firstlight.models.layers.linear import embedding, linear, linears
from firstlight.models.layers.rotary import read_rotary
from firstlight.models.layers.sharding import Features
from firstlight.models.layers.tensor import Tensor

THETAS = {GLOBAL: ("global_rope_theta", 160000), SLIDING: ("local_rope_theta", 10000)}


class Network(Family):
    defaults = {"max_position_embeddings": 8192, "local_attention": 128}
    generates = False
    other_heads = ("head", "decoder", "classifier")

    def __init__(self, architecture: str, whole: Config) -> None:
        super().__init__(architecture, whole)
        config = self.config
        config.require("classifier_pooling", CLS, MEAN)
        self.eps, self.function = config.positive("norm_eps", 1e-5), read_function(config, "hidden_activation", "gelu")
        self.heads, _ = read_heads(config)
        period = config.count("global_attn_every_n_layers", 3)
        by_period = [SLIDING if index % period else GLOBAL for index in range(self.layers)]
        self.types = self.layer_types(SLIDING, period) if config.values.get("layer_types") else by_period
        ropes, scaling = config.section("rope_parameters"), config.section("rope_scaling").values
        self.rotaries = {
            kind: read_rotary(
                config, self.heads.size, Config(ropes.section(kind).values | scaling), theta=config.positive(*theta)
            )
            for kind, theta in THETAS.items()
        }
        self.positions = config.count("max_position_embeddings")

    def window(self, layer_type: str) -> int:
        return self.config.count("local_attention") // 2 + 1 if layer_type == SLIDING else FULL

    def language_model(self, builder: Builder) -> Module:
        return Module(builder, "model" if builder.weights.has("model.embeddings.tok_embeddings.weight") else "")

    def norm_weights(self, module: Module) -> tuple[Vector, Vector]:
        has_bias = self.config.get("norm_bias", False)
        bias = module.bias.vector(self.hidden) if has_bias else Vector.filled(self.hidden, 0)
        return module.weight.vector(self.hidden), bias

    def norm(self, module: Module, x: Tensor) -> Tensor:
        weight, bias = self.norm_weights(module)
        return x.normed(self.eps, weight, bias=bias)

    def forward(self, model: Module) -> Tensor:
        tables, heads, inner = model.embeddings, self.heads, Features(self.config.count("intermediate_size"))
        attention_bias, mlp_bias = self.config.get("attention_bias", False), self.config.get("mlp_bias", False)
        x = self.norm(tables.norm, embedding(tables.tok_embeddings, self.vocabulary, self.hidden))
        caches: dict[str, KvCache] = {}  # no later step reads them, so each layer overwrites an earlier one's
        for index, layer in model.layers.each_layer(self.layers):
            kind, normed = self.types[index], self.norm(layer.attn_norm, x) if index else x
            q, k, v = linears(layer.attn.Wqkv, normed, heads, heads, heads, bias=attention_bias)
            q, k = rotate(q, self.rotaries[kind]), rotate(k, self.rotaries[kind])
            caches[kind] = write_cache(k, v, self.window(kind), caches.get(kind))
            x = x + linear(layer.attn.Wo, attend(q, caches[kind]), self.hidden, attention_bias)
            gate, up = linears(layer.mlp.Wi, self.norm(layer.mlp_norm, x), inner, inner, bias=mlp_bias)
            x = x + linear(layer.mlp.Wo, gate.apply(self.function) * up, self.hidden, mlp_bias)
        return self.logits(model, self.norm(model.final_norm, x))

    def classifier(self, model: Module, labels: int) -> Head:
        config, top = self.config, Module(model.builder)
        activation = Activation(read_function(config, "classifier_activation", "gelu"))
        first = dense(top.head.dense, self.hidden, self.hidden, config.get("classifier_bias", False), activation)
        norm = LayerNorm(*self.norm_weights(top.head.norm), self.eps)
        return Head(config.get("classifier_pooling", CLS), [first, norm, dense(top.classifier, self.hidden, labels)])
