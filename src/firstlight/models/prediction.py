"""A checkpoint's multi-token-prediction (MTP) layer, as a small model of its own."""

from firstlight.backends.backend import Target
from firstlight.backends.chains import has_fused_kernel
from firstlight.checkpoint.weights import Weights
from firstlight.ir import ops
from firstlight.ir.passes.fusion import fuse
from firstlight.ir.passes.pruning import prune_rows
from firstlight.ir.program import Program
from firstlight.ir.weights import Projection
from firstlight.models.layers.builder import Builder
from firstlight.models.layers.family import HIDDEN, Family
from firstlight.models.layers.linear import product
from firstlight.models.layers.sharding import Shard
from firstlight.models.layers.tensor import Tensor

EMBEDDED = "embedded"


class PredictionLayer:
    """From a position's hidden state and the next token, it guesses the token after that, and its hidden state.

    Its embeddings are an input, so that it needs no copy of their `table`.
    """

    tower = None

    def __init__(self, network: Family, weights: Weights) -> None:
        builder = Builder(weights, rounds_to_fp8=weights.title is None)
        builder.rounds_head = True
        model = network.language_model(builder)
        path = model.embed_tokens.path
        self.table = builder.tables[path] = weights.embedding(path, network.vocabulary, network.hidden)
        embedded, hidden = (Tensor(builder, builder.input(name, network.hidden)) for name in (EMBEDDED, HIDDEN))
        predicted = network.predict(embedded, hidden).selected()
        builder.program.outputs[HIDDEN] = predicted.value
        builder.emit(ops.Sample(product(predicted, Projection((network.head(model),))).value))
        self.rotaries = {name: rotary for rotary, name in builder.rotaries.items()}
        self._stated, self._fused = prune_rows(builder.program), dict[str, Program]()

    def programs_of(self, shard: Shard, target: Target) -> list[Program]:
        if target.backend not in self._fused:
            self._fused[target.backend] = fuse(self._stated, lambda op: has_fused_kernel(op, target))
        return [self._fused[target.backend]]
