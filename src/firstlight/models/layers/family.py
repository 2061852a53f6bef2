"""What every family has: a shape read from its config, an embedding, norms and an output layer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from firstlight.checkpoint.config import Config
from firstlight.checkpoint.pooler import LAST
from firstlight.ir import ops
from firstlight.ir.passes.adapting import HEAD
from firstlight.ir.state import FULL
from firstlight.ir.values import Value
from firstlight.ir.weights import Encoding, Matrix, Projection
from firstlight.models.layers.builder import Builder, Module
from firstlight.models.layers.head import Head, dense
from firstlight.models.layers.linear import embedding, product
from firstlight.models.layers.sharding import Features
from firstlight.models.layers.tensor import Tensor
from firstlight.models.layers.vision import feature_name
from firstlight.models.layers.vision_spec import Vision

MAX_LAYERS = 4096
HIDDEN = "hidden"  # the name of the final hidden states, as an output or an input
SLIDING, GLOBAL = "sliding_attention", "full_attention"
# Where the language model lies: alone, inside a multimodal model, or inside one as transformers 4 wrote it.
PREFIXES = ("model", "model.language_model", "language_model.model")


class Family(ABC):
    """A family. Making one reads only the config; `forward` runs once for each rank, and emits its ops."""

    defaults: Mapping[str, Any] = {}  # for the keys that a config leaves out
    skipped: tuple[str, ...] = ()  # modules that a checkpoint may have, and serving does not use
    prediction_mark: str | None = None  # a tensor of its MTP layer, if it has `predict`
    norm_offset: float = 0  # added to the weights of its norms
    positions: int  # the longest sequence that it takes
    vision: Vision | None = None
    generates = True  # an encoder does not
    has_rope = True  # without it, there is nothing beyond its positions
    other_heads: tuple[str, ...] = ("lm_head", "language_model.lm_head", "score", "cls.output")  # unused, if it pools

    def __init__(self, architecture: str, whole: Config) -> None:
        self.architecture, self.is_multimodal = architecture, bool(whole.values.get("vision_config"))
        self.config = config = whole.text.with_defaults(self.defaults)
        self.hidden, self.vocabulary = config.count("hidden_size"), config.count("vocab_size")
        self.eps, self.tied = config.positive("rms_norm_eps", 1e-6), config.get("tie_word_embeddings", False)
        self.layers = config.count("num_hidden_layers")
        if self.layers > MAX_LAYERS:
            raise config.invalid("num_hidden_layers", f"the limit is {MAX_LAYERS}")

    @abstractmethod
    def forward(self, model: Module) -> Tensor:
        """From the step's tokens to logits."""

    def predict(self, embedded: Tensor, hidden: Tensor) -> Tensor:
        """The MTP layer: from a position's final hidden state and the next token's embedding, to the next state."""
        raise NotImplementedError

    def layer_types(self, usual: str, period: int, other: str = GLOBAL) -> list[str]:
        """The config's list of the two kinds; without one, every `period`-th layer is of the other kind."""
        listed = self.config.optional("layer_types", list[str])
        if listed and len(listed) != self.layers:
            raise self.config.invalid("layer_types", f"{self.layers} entries are needed")
        if set(listed or ()) - {usual, other}:
            raise self.config.unsupported("layer_types", f"this family with {usual} and {other} layers")
        return listed or [usual if (index + 1) % period else other for index in range(self.layers)]

    def window(self, layer_type: str) -> int:
        return self.config.count("sliding_window") if layer_type == SLIDING else FULL

    def norm(self, module: Module, x: Tensor) -> Tensor:
        """An RMS norm of the row, or of each head if it has heads."""
        weight = module.weight.vector(x.head_size)
        return x.normed(self.eps, weight.map(lambda stored: stored + self.norm_offset) if self.norm_offset else weight)

    def embed(self, model: Module) -> Tensor:
        return self.with_pictures(embedding(model.embed_tokens, self.vocabulary, self.hidden), 0)

    def with_pictures(self, x: Tensor, level: int) -> Tensor:
        """Adds the vision tower's features of this level, if it has any, at the pictures' tokens."""
        has_level = level < x.builder.picture_levels
        return x.then(lambda out: ops.Inject(x.value, feature_name(level), out)) if has_level else x

    def end_modules(self, model: Module) -> tuple[Module, Module]:
        """The table of embeddings, and the output layer that may be tied to it."""
        head = "language_model.lm_head" if model.path == PREFIXES[2] else "lm_head"
        return model.embed_tokens, Module(model.builder, head)

    def head(self, model: Module) -> Matrix:
        """This rank's rows of the output layer."""
        builder, tokens = model.builder, Features(self.vocabulary)
        table, head = self.end_modules(model)
        if self.tied and builder.weights.is_copy(head.path, table.path):
            head.skip()
            matrix = builder.tables[table.path]
        else:
            whole = builder.adaptable(builder.weights.linear(head.path, self.vocabulary, self.hidden), HEAD)
            matrix = whole.rows(builder.own(tokens))
        return matrix.as_fp8() if builder.rounds_head and matrix.encoding is Encoding.FLOAT else matrix

    def logits(self, model: Module, x: Tensor) -> Tensor:
        """The output layer, for the rows that need it. A model that pools ends here, with its hidden states."""
        if model.builder.pooled_rows:
            model.builder.program.outputs[HIDDEN] = (x if model.builder.pooled_rows == "all" else x.selected()).value
            return x
        if model.builder.shows_hidden:
            model.builder.program.outputs[HIDDEN] = x.value
        return product(x.selected(), Projection((self.head(model),)), Features(self.vocabulary))

    def classifier(self, model: Module, labels: int) -> Head:
        """The head of its model ForSequenceClassification."""
        return Head(LAST, [dense(Module(model.builder, "score"), self.hidden, labels, bias=False)])

    def language_model(self, builder: Builder) -> Module:
        found = (name for name in PREFIXES if builder.weights.has(f"{name}.embed_tokens.weight"))
        return Module(builder, next(found, PREFIXES[1 if self.is_multimodal else 0]))

    def build(self, builder: Builder) -> None:
        for name in self.skipped:
            Module(builder, name).skip()
        logits = self.forward(self.language_model(builder)).value
        if builder.pooled_rows:
            return
        if builder.ranks > 1:
            widths = tuple(len(Features(self.vocabulary).own(rank, builder.ranks)) for rank in range(builder.ranks))
            own, logits = logits, Value(self.vocabulary, selected=True)
            builder.emit(ops.Gather(own, logits if builder.rank == 0 else None, widths))
        if builder.rank == 0:
            builder.emit(ops.Sample(logits))
