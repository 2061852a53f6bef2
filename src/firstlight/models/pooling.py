"""What follows the last layer in a model that embeds or classifies."""

from dataclasses import replace

import numpy as np

from firstlight.checkpoint.contents import Checkpoint
from firstlight.checkpoint.pooler import CLS, LAST, Pooler, SavedDense, SavedLayer
from firstlight.checkpoint.purpose import bidirectional_setting
from firstlight.errors import Cause, StartError
from firstlight.ir.activations import IDENTITY, Activation, Function
from firstlight.ir.floats import Array
from firstlight.ir.weights import Codes, Matrix, Vector
from firstlight.models.layers.builder import Builder, Module
from firstlight.models.layers.family import Family
from firstlight.models.layers.head import Apply, Dense, Head, HeadLayer, LayerNorm, dense, relu

DENSE_FUNCTIONS: dict[str, Apply] = {"Identity": IDENTITY, "ReLU": relu}
DENSE_FUNCTIONS |= {name: Activation(Function[name.upper()]) for name in ("Tanh", "GELU", "Sigmoid", "SiLU")}
TORCH_NORM_EPS = 1e-5
GGUF_ANSWERS = "cls.output"  # where llama.cpp's converter keeps a reranker's rows for "yes" and "no"


def _fixed(values: Array) -> Matrix:
    return Matrix(values.shape[0], values.shape[1], lambda: Codes(values.astype(np.float32)))


def _answer_head(network: Family, model: Module, answers: tuple[int, ...]) -> Head:
    """Gives the logit for "yes" minus that for "no", or the logit of the one answer that is named."""
    weights = model.builder.weights
    if not network.generates:
        message = f"This {network.architecture} has no classification head, so it cannot score or classify."
        raise StartError(Cause.ARCHITECTURE_UNSUPPORTED, message, "drop --convert or --task, and it embeds")
    if weights.has(f"{GGUF_ANSWERS}.weight"):
        rows = weights.linear(GGUF_ANSWERS, 2, network.hidden).rows(np.array([1, 0]))
    elif weights.is_stored and not (answers and all(0 <= token < network.vocabulary for token in answers)):
        message = "This reranker scores by its logits for two tokens, which its vocabulary or tokenizer.json lacks."
        raise StartError(Cause.CHECKPOINT_CORRUPT, message, "download the model's tokenizer files again")
    else:
        table, _ = network.end_modules(model)
        model.builder.tables[table.path] = weights.embedding(table.path, network.vocabulary, network.hidden)
        rows = network.head(model).rows(np.array(answers, int))
    signs = [-1, 1] if rows.outputs == 2 else [1]
    return Head(LAST, [Dense(rows), Dense(_fixed(np.array([signs])))])


def _saved_layer(source: Checkpoint, saved: SavedLayer, width: int) -> HeadLayer:
    top = Module(Builder(weights := source.module_weights(saved.folder)))
    layer: HeadLayer
    if not isinstance(saved, SavedDense):
        layer = LayerNorm(top.norm.weight.vector(width), top.norm.bias.vector(width), TORCH_NORM_EPS)
    elif saved.function in DENSE_FUNCTIONS:
        layer = dense(top.linear, width, saved.outputs, saved.bias, DENSE_FUNCTIONS[saved.function])
    else:
        message = f"{saved.folder} has the activation {saved.function!r:.80}, which firstlight does not run."
        raise StartError(Cause.ARCHITECTURE_UNSUPPORTED, message, f"choose one with {', '.join(DENSE_FUNCTIONS)}")
    weights.check_all_explained()
    return layer


class PoolingHead:
    """The pooling modes, and the layers after them. Building it checks their tensors, and skips other heads'."""

    def __init__(self, source: Checkpoint, pooler: Pooler, network: Family, builder: Builder) -> None:
        reply, model = pooler.reply, network.language_model(builder)
        self.layers: list[HeadLayer] = []
        self.modes, self.pools_instruction = pooler.modes, pooler.pools_instruction
        self.causal = network.generates and not bidirectional_setting(source.config)
        if reply.task == "classify" and not pooler.dense:
            by_token = pooler.answer_words or reply.answers
            head = _answer_head(network, model, reply.answers) if by_token else network.classifier(model, reply.width)
            self.modes, self.layers = self.modes or (head.mode,), head.layers
            if self.causal and not by_token:
                reply = replace(reply, padding=network.config.optional("pad_token_id", int))
        width = reply.width if self.layers else network.hidden * len(self.modes)
        for saved in pooler.dense:
            self.layers.append(_saved_layer(source, saved, width))
            width = saved.outputs if isinstance(saved, SavedDense) else width
        if pooler.logit_mean or pooler.logit_sigma != 1:
            shift = Vector.filled(width, -pooler.logit_mean / pooler.logit_sigma)
            self.layers.append(Dense(_fixed(np.eye(width) / pooler.logit_sigma), shift))
        if not 0 < (reply.default_dimensions or width) <= width:
            message = f"dimensions is {reply.default_dimensions}, but this model's vectors have {width}."
            raise StartError(Cause.BAD_ARGUMENT, message, f"set from 1 to {width} in --pooler-config")
        self.reply = replace(reply, width=width)
        for name in network.other_heads:
            Module(builder, name).skip()

    @property
    def reads_one_row(self) -> bool:
        """Whether one token's hidden state is all that it needs, so that the rest can skip most of the last layer."""
        return self.modes in ((CLS,), (LAST,))

    @property
    def needs_whole_prompts(self) -> bool:
        """Whether a prompt must run in one step. If not, it can run in chunks and use the prefix cache."""
        return not self.causal or self.modes != (LAST,)
