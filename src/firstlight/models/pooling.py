"""What follows the last layer in a model that embeds or classifies."""

from dataclasses import replace

import numpy as np

from firstlight.checkpoint.contents import Checkpoint
from firstlight.checkpoint.pooler import CLS, LAST, DenseModule, Pooler
from firstlight.checkpoint.purpose import attends_both_ways
from firstlight.errors import Cause, StartError
from firstlight.ir.activations import Activation, Function
from firstlight.ir.floats import Array
from firstlight.ir.weights import Codes, Matrix, Vector
from firstlight.models.layers.builder import Builder, Module
from firstlight.models.layers.decoder import Decoder
from firstlight.models.layers.head import Dense, Head, HeadLayer, dense

DENSE_FUNCTIONS = {"Identity": Function.IDENTITY, "Tanh": Function.TANH, "GELU": Function.GELU}
DENSE_FUNCTIONS |= {"Sigmoid": Function.SIGMOID, "SiLU": Function.SILU}
GGUF_ANSWERS = "cls.output"  # where llama.cpp's converter keeps a reranker's rows for "yes" and "no"


def _fixed(values: Array) -> Matrix:
    return Matrix(values.shape[0], values.shape[1], lambda: Codes(values.astype(np.float32)))


def _answer_head(network: Decoder, model: Module, answers: tuple[int, ...]) -> Head:
    """The logit for "yes", less that for "no"."""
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
    return Head(LAST, [Dense(rows), Dense(_fixed(np.array([[-1, 1][-max(1, rows.outputs) :]])))])


def _module_layer(source: Checkpoint, module: DenseModule, inputs: int) -> Dense:
    if module.function not in DENSE_FUNCTIONS:
        message = f"{module.folder} has the activation {module.function!r:.80}, which firstlight does not run."
        raise StartError(Cause.ARCHITECTURE_UNSUPPORTED, message, f"choose one with {', '.join(DENSE_FUNCTIONS)}")
    weights, activation = source.module_weights(module.folder), Activation(DENSE_FUNCTIONS[module.function])
    layer = dense(Module(Builder(weights), "linear"), inputs, module.outputs, module.bias, activation)
    weights.check_all_explained()
    return layer


class PoolingHead:
    """Building it checks its tensors, and accepts that those of other heads go unused."""

    def __init__(self, source: Checkpoint, pooler: Pooler, network: Decoder, builder: Builder) -> None:
        reply, model = pooler.reply, network.language_model(builder)
        self.layers: list[HeadLayer] = []
        self.modes, self.pools_instruction = pooler.modes, pooler.pools_instruction
        self.causal = network.generates and not attends_both_ways(source.config)
        if reply.task == "classify" and not pooler.dense:
            by_token = pooler.answer_words or reply.answers
            head = _answer_head(network, model, reply.answers) if by_token else network.classifier(model, reply.width)
            self.modes, self.layers = self.modes or (head.mode,), head.layers
            if self.causal and not by_token:
                reply = replace(reply, padding=network.config.optional("pad_token_id", int))
        width = reply.width if self.layers else network.hidden * len(self.modes)
        for module in pooler.dense:
            self.layers.append(_module_layer(source, module, width))
            width = module.outputs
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
        """Then the other rows can skip most of the last layer."""
        return self.modes in ((CLS,), (LAST,))

    @property
    def needs_whole_prompts(self) -> bool:
        """Otherwise a prompt may run in chunks and start from the prefix cache, as one that generates does."""
        return not self.causal or self.modes != (LAST,)
