"""DistilBERT: BERT under other names, with no token types."""

from firstlight.checkpoint.config import Config
from firstlight.checkpoint.pooler import CLS
from firstlight.ir.state import KvCache
from firstlight.models.families import bert
from firstlight.models.layers.attention import attend, write_cache
from firstlight.models.layers.builder import Module
from firstlight.models.layers.head import Head, dense, relu
from firstlight.models.layers.linear import linear
from firstlight.models.layers.sharding import Features
from firstlight.models.layers.tensor import Tensor

BERT_KEYS = {"hidden_size": "dim", "num_hidden_layers": "n_layers", "num_attention_heads": "n_heads"}
BERT_KEYS |= {"hidden_act": "activation"}


class Network(bert.Network):
    has_types = False
    other_heads = ("pre_classifier", "classifier", "vocab_transform", "vocab_layer_norm", "vocab_projector")

    def __init__(self, architecture: str, whole: Config) -> None:
        renamed = {key: whole.values.get(own) for key, own in BERT_KEYS.items()}
        super().__init__(architecture, whole.with_defaults(renamed))

    def forward(self, model: Module) -> Tensor:
        x, inner = self.embed(model), Features(self.config.count("hidden_dim"))
        cache: KvCache | None = None
        for _, layer in model.transformer.layer.each_layer(self.layers):
            q, k, v = (linear(layer.attention[f"{name}_lin"], x, self.heads, bias=True) for name in "qkv")
            mixed = attend(q, cache := write_cache(k, v, cache=cache))
            x = self.norm(layer.sa_layer_norm, x + linear(layer.attention.out_lin, mixed, self.hidden, bias=True))
            hidden = linear(layer.ffn.lin1, x, inner, bias=True).apply(self.function)
            x = self.norm(layer.output_layer_norm, x + linear(layer.ffn.lin2, hidden, self.hidden, bias=True))
        return self.logits(model, x)

    def classifier(self, model: Module, labels: int) -> Head:
        top = Module(model.builder)
        first = dense(top.pre_classifier, self.hidden, self.hidden, activation=relu)
        return Head(CLS, [first, dense(top.classifier, self.hidden, labels)])
