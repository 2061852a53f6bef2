"""What each op computes, in plain NumPy and float32. Kernels are judged against this."""

import dataclasses
import math
from functools import singledispatchmethod

import numpy as np

from firstlight.ir import ops
from firstlight.ir.batch import NO_TOKEN, Batch, Result, Samples, Sampling, uniform
from firstlight.ir.floats import Array, quantize_float8, to_float8, to_float32
from firstlight.ir.weights import Codes, Encoding, Vector


def rms_norm(x: Array, weight: Vector | None, eps: float) -> Array:
    return x if weight is None else x / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps) * weight.read()


def activate(x: Array, activation: ops.Activation) -> Array:
    match activation:
        case ops.Activation.GATE:
            gate, up = np.split(x, 2, axis=1)
            x = gate * (1 + np.tanh(gate / 2)) / 2 * up
        case ops.Activation.GELU:
            x = x * (1 + np.vectorize(math.erf, [np.float32])(x / math.sqrt(2))) / 2
        case ops.Activation.GELU_TANH:
            x = x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return x


def log_softmax(x: Array) -> Array:
    shifted = x - x.max(-1, keepdims=True)
    result: Array = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return result


def masked(logits: Array, sampling: Sampling, row: int) -> Array:
    mask = sampling.rows[row]["mask"]
    if mask < 0:
        return logits.copy()
    allowed = np.unpackbits(sampling.masks[mask].view(np.uint8), bitorder="little")[: len(logits)]
    return np.where(allowed, logits, -np.inf)


def distribution(logits: Array, sampling: Sampling, row: int) -> Array:
    """The probability with which each token is drawn; all zeros if none can be."""
    settings = sampling.rows[row]
    logits = masked(logits, sampling, row).astype(np.float64)
    for token, bias, repetition, penalty in sampling.edits[settings["first_edit"] :][: settings["edits"]]:
        logit = logits[token] + bias
        logits[token] = (logit / repetition if logit > 0 else logit * repetition) - penalty
    if not np.isfinite(logits.max()):
        return np.zeros(len(logits))
    if settings["temperature"] == 0:
        return np.where(np.arange(len(logits)) == logits.argmax(), 1.0, 0.0)
    weights: Array = np.exp((logits - logits.max()) / settings["temperature"])
    weights[weights < settings["min_p"]] = 0
    if 0 < settings["top_k"] < len(logits):
        weights[logits < np.sort(logits)[-settings["top_k"]]] = 0
    ranked = np.sort(weights)[::-1]
    in_nucleus = np.cumsum(ranked) - ranked < settings["top_p"] * ranked.sum()
    weights[weights < ranked[in_nucleus][-1]] = 0
    weights /= weights.sum()
    return weights


class Reference:
    """Runs a program, as a back end would."""

    def __init__(self, program: ops.Program, fp8_inputs: bool = False, fp8_cache: bool = False) -> None:
        """The flags round to FP8 what some kernels do: the inputs of FP8 weights, and cached keys and values."""
        self._program, self._fp8_inputs, self._fp8_cache = program, fp8_inputs, fp8_cache
        self._values: dict[ops.Buffer, Array] = {}
        self._cache: dict[tuple[int, int], Array] = {}
        self._samples = Samples.empty(0, 0)

    def run(self, batch: Batch) -> Result:
        self._values = {buffer: batch.inputs[name].astype(np.float32) for name, buffer in self._program.inputs.items()}
        for op in self._program.ops:
            self._apply(op, batch)
        return Result(self._samples, {name: self._values[buffer] for name, buffer in self._program.outputs.items()})

    @staticmethod
    def _slots(batch: Batch, row: int) -> list[int]:
        """The cache slots of a row's sequence, up to and including the row's own."""
        sequence = np.searchsorted(batch.starts, row, side="right") - 1
        blocks, offsets = np.divmod(np.arange(batch.positions[row] + 1), ops.BLOCK_TOKENS)
        return list(batch.tables[batch.table_starts[sequence] + blocks] * ops.BLOCK_TOKENS + offsets)

    @singledispatchmethod
    def _apply(self, op: ops.Op, batch: Batch) -> None:
        raise NotImplementedError(op.name)

    @_apply.register
    def _embed(self, op: ops.Embed, batch: Batch) -> None:
        rows = batch.tokens - op.first_token
        inside = (rows >= 0) & (rows < op.table.outputs)
        self._values[op.out] = op.table.dequantize()[rows * inside] * inside[:, None]

    @_apply.register
    def _norm(self, op: ops.Norm, batch: Batch) -> None:
        x = self._values[op.x]
        if op.bias is None:
            self._values[op.out] = rms_norm(x, op.weight, op.eps)
        else:
            self._values[op.out] = rms_norm(x - x.mean(-1, keepdims=True), op.weight, op.eps) + op.bias.read()

    @_apply.register
    def _linear(self, op: ops.Linear, batch: Batch) -> None:
        x, first = self._values[op.x], op.matrices[0]
        if self._fp8_inputs and first.encoding is Encoding.FP8:
            codes = Codes(*quantize_float8(x, first.group))
            x = dataclasses.replace(first, read=lambda: codes).dequantize()
        out = np.concatenate([x @ matrix.dequantize().T for matrix in op.matrices], axis=1)
        if op.biases:
            out += np.concatenate([bias.read() for bias in op.biases])
        out = activate(out, op.activation)
        self._values[op.out] = self._values[op.out] + out if op.accumulate else out

    @_apply.register
    def _experts(self, op: ops.Experts, batch: Batch) -> None:
        x, weights = self._values[op.x], np.exp(log_softmax(self._values[op.logits]))
        np.put_along_axis(weights, np.argsort(-weights, axis=1, kind="stable")[:, op.chosen :], 0, axis=1)
        weights /= weights.sum(1, keepdims=True) if op.normalize else 1
        out = self._values[op.out] if op.accumulate else np.zeros_like(x)
        for weight, gate, up, down in zip(weights.T, op.gates, op.ups, op.downs, strict=True):
            inner = activate(x @ np.concatenate([gate.dequantize(), up.dequantize()]).T, ops.Activation.GATE)
            out = out + weight[:, None] * (inner @ down.dequantize().T)
        self._values[op.out] = out

    @_apply.register
    def _reorder(self, op: ops.Reorder, batch: Batch) -> None:
        self._values[op.out] = self._values[op.x][:, op.order.read().astype(int)]

    @_apply.register
    def _inject(self, op: ops.Inject, batch: Batch) -> None:
        if (values := batch.input_for(op.source, op.out.selected)) is not None:
            self._values[op.out] = self._values[op.out] + values

    @_apply.register
    def _rope(self, op: ops.Rope, batch: Batch) -> None:
        heads = self._values[op.qkv].reshape(len(batch.tokens), -1, op.heads.dim)
        queries, keys, values = np.split(heads, [op.heads.queries, op.heads.queries + op.heads.keys], axis=1)
        cos, sin = np.split(self._values[op.rotary][:, None], 2, axis=-1)

        def rotate(x: Array) -> Array:
            first, second = np.split(x, 2, axis=-1)
            return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

        self._values[op.queries] = rotate(rms_norm(queries, op.query_norm, op.eps)).reshape(len(heads), -1)
        for row, key in enumerate(rotate(rms_norm(keys, op.key_norm, op.eps))):
            pair = np.stack([key, values[row]])
            self._cache[op.layer, self._slots(batch, row)[-1]] = (
                to_float32(to_float8(pair)) if self._fp8_cache else pair
            )

    @_apply.register
    def _attention(self, op: ops.Attention, batch: Batch) -> None:
        rows = []
        for row, query in enumerate(self._values[op.queries]):
            last = row if op.causal else batch.starts[batch.starts > row][0] - 1
            seen = np.array([self._cache[op.layer, slot] for slot in self._slots(batch, last)[-op.window :]])
            keys, values = seen.transpose(1, 2, 0, 3)
            scores = query.reshape(op.heads.keys, -1, op.heads.dim) @ keys.transpose(0, 2, 1) / op.heads.dim**0.5
            rows.append((np.exp(log_softmax(scores)) @ values).ravel())
        self._values[op.out] = np.array(rows)

    @_apply.register
    def _select(self, op: ops.Select, batch: Batch) -> None:
        rows = batch.selected[:, None] + np.arange(op.out.width // op.x.width)
        self._values[op.out] = self._values[op.x][rows].reshape(-1, op.out.width)

    @_apply.register
    def _sample(self, op: ops.Sample, batch: Batch) -> None:
        sampling = batch.sampling
        out = self._samples = Samples.empty(len(sampling.rows), sampling.top_width)
        points = uniform(sampling.rows["key"])
        for row, (logits, settings) in enumerate(zip(self._values[op.logits], sampling.rows, strict=True)):
            token = settings["target"]
            if token < 0:
                sums = np.cumsum(distribution(logits, sampling, row))
                token = np.searchsorted(sums, points[row] * sums[-1], side="right") if sums[-1] else NO_TOKEN
            out.tokens[row] = token
            if settings["logprobs"] >= 0 and token != NO_TOKEN:
                logprobs = log_softmax(masked(logits, sampling, row) if settings["mask_logprobs"] else logits)
                top = np.argsort(-logprobs, kind="stable")[: settings["logprobs"]]
                out.logprobs[row], out.ranks[row] = logprobs[token], 1 + np.sum(logprobs > logprobs[token])
                out.top_tokens[row, : len(top)], out.top_logprobs[row, : len(top)] = top, logprobs[top]
