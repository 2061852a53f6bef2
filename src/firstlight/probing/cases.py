"""Small programs with inputs, on which a kernel is compared with the reference. Probes and tests share them."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from firstlight.backends.backend import Capacity
from firstlight.ir import ops
from firstlight.ir.batch import LOGIT_EDIT, NO_EDITS, NO_MASKS, SAMPLE_ROW, Batch, Sampling
from firstlight.ir.floats import FLOAT8, Array, to_bfloat16
from firstlight.ir.ops import BLOCK_TOKENS, Activation, Buffer, Heads, Program
from firstlight.ir.weights import Codes, Encoding, Matrix, Vector


@dataclass(frozen=True)
class Case:
    program: Program
    batches: list[Batch]

    @property
    def capacity(self) -> Capacity:
        tokens = max(len(batch.tokens) for batch in self.batches)
        return Capacity(tokens, tokens, 1 + max(int(batch.tables.max()) for batch in self.batches))


def numbers(random: Generator, *shape: int) -> Array:
    """Values that every compute type holds exactly, so that only a kernel's own rounding shows."""
    values: Array = random.integers(-96, 97, shape) / 64
    return values.astype(np.float32)


def random_vector(random: Generator, length: int) -> Vector:
    values = numbers(random, length)
    return Vector(length, lambda: values)


def random_matrix(
    random: Generator, outputs: int, inputs: int, encoding: Encoding, group: int = 0, zeros: bool = False
) -> Matrix:
    if encoding is Encoding.FLOAT:
        codes = Codes(to_bfloat16(numbers(random, outputs, inputs) / 16))
        return Matrix(outputs, inputs, lambda: codes)
    matrix = Matrix(outputs, inputs, lambda: codes, encoding, group or inputs, zeros and encoding is not Encoding.FP8)
    values: Array = random.integers(0, 256, (outputs, matrix.stored_columns(inputs)), np.uint8)
    largest, grid = {Encoding.FP8: 512, Encoding.INT8: 128, Encoding.INT4: 8}[encoding], (outputs, matrix.groups)
    if encoding is not Encoding.INT4:
        values = (values - (values & 127 == 127)).view(FLOAT8) if encoding is Encoding.FP8 else values.view(np.int8)
    points = random.integers(-largest, largest, grid).astype(np.float32) if matrix.has_zeros else None
    codes = Codes(values, random.uniform(0.5, 2, grid).astype(np.float32) / (4 * largest), points)
    return matrix


def _ints(values: Sequence[int] | Array) -> Array:
    return np.ascontiguousarray(values, np.int32)


def _batch(random: Generator, program: Program, counts: Sequence[int]) -> Batch:
    rows = sum(counts)
    blocks = -(-rows // BLOCK_TOKENS)
    return Batch(
        tokens=np.zeros(rows, np.int32),
        starts=_ints(np.cumsum([0, *counts])),
        computed=np.zeros(len(counts), np.int32),
        table_starts=_ints([0, blocks]),
        tables=_ints(range(blocks)),
        selected=_ints([]),
        sampling=Sampling(np.empty(0, SAMPLE_ROW), NO_EDITS, NO_MASKS),
        inputs={name: numbers(random, rows, buffer.width) for name, buffer in program.inputs.items()},
    )


def row_case(random: Generator, program: Program, rows: Sequence[int]) -> Case:
    """A batch of random inputs for each row count, for ops that leave the cache alone."""
    return Case(program, [_batch(random, program, [count]) for count in rows])


def embed_case(random: Generator, vocabulary: int, width: int, rows: Sequence[int]) -> Case:
    out = Buffer(width, wide=True)
    table = random_matrix(random, vocabulary, width, Encoding.FLOAT)
    case = row_case(random, Program([ops.Embed(table, out, first_token=5)], {}, {"out": out}), rows)
    for batch in case.batches:
        batch.tokens[:] = random.integers(0, vocabulary + 10, len(batch.tokens))
    return case


def norm_case(random: Generator, width: int, rows: Sequence[int], bias: bool = False) -> Case:
    x, out = Buffer(width, wide=True), Buffer(width)
    op = ops.Norm(x, random_vector(random, width), 0.01, out, random_vector(random, width) if bias else None)
    case = row_case(random, Program([op], {"x": x}, {"out": out}), rows)
    for batch in case.batches:
        batch.inputs["x"] += 0.5  # so that the mean matters
    return case


def select_case(random: Generator, width: int, rows: Sequence[int], wide: bool = True, span: int = 1) -> Case:
    x, out = Buffer(width, wide), Buffer(width * span, wide, selected=True)
    case = row_case(random, Program([ops.Select(x, out)], {"x": x}, {"out": out}), rows)
    for batch in case.batches:
        batch.selected = _ints(np.arange(len(batch.tokens) + 1 - span)[::-2][::-1])
    return case


def reorder_case(random: Generator, width: int, rows: Sequence[int]) -> Case:
    x, out, order = Buffer(width), Buffer(width), random.permutation(width).astype(np.float32)
    return row_case(random, Program([ops.Reorder(x, Vector(width, lambda: order), out)], {"x": x}, {"out": out}), rows)


def linear_case(
    random: Generator,
    matrices: Sequence[Matrix],
    rows: Sequence[int],
    *,
    bias: bool = False,
    activation: Activation = Activation.NONE,
    accumulate: bool = False,
) -> Case:
    width = matrices[0].outputs if activation is Activation.GATE else sum(matrix.outputs for matrix in matrices)
    x, out = Buffer(matrices[0].inputs), Buffer(width, wide=not activation)
    biases = tuple(random_vector(random, matrix.outputs) for matrix in matrices if bias)
    op = ops.Linear(x, tuple(matrices), out, biases, activation, accumulate)
    return row_case(random, Program([op], {"x": x} | ({"out": out} if accumulate else {}), {"out": out}), rows)


def experts_case(
    random: Generator,
    matrix: Callable[[int, int], Matrix],
    sizes: tuple[int, int, int, int],
    rows: Sequence[int],
    normalize: bool = True,
) -> Case:
    """`matrix(outputs, inputs)` makes weights. Sizes: the width, the inner width, the experts and those chosen."""
    width, inner, count, chosen = sizes
    x, logits, out = Buffer(width), Buffer(count, wide=True), Buffer(width, wide=True)
    gates, ups, downs = (
        tuple(matrix(*shape) for _ in range(count)) for shape in [(inner, width)] * 2 + [(width, inner)]
    )
    op = ops.Experts(x, logits, gates, ups, downs, out, chosen, normalize, accumulate=normalize)
    case = row_case(random, Program([op], {"x": x, "logits": logits, "out": out}, {"out": out}), rows)
    for batch in case.batches:
        batch.inputs["logits"] = random.normal(0, 1, (len(batch.tokens), count)).astype(np.float32)  # with no ties
        batch.inputs["out"] /= 16
    return case


def attention_case(
    random: Generator,
    heads: Heads,
    steps: Sequence[Sequence[int]],
    *,
    window: int = 0,
    norms: bool = False,
    causal: bool = True,
) -> Case:
    """Rope and then attention. Each step gives every sequence's count of new tokens."""
    qkv, rotary = Buffer((heads.queries + 2 * heads.keys) * heads.dim, wide=True), Buffer(heads.dim, wide=True)
    queries, out = Buffer(heads.queries * heads.dim), Buffer(heads.queries * heads.dim)
    query_norm, key_norm = (random_vector(random, heads.dim) if norms else None for _ in range(2))
    program = Program(
        [
            ops.Rope(qkv, rotary, queries, heads, 0, query_norm, key_norm, 0.01),
            ops.Attention(queries, out, heads, 0, window, causal),
        ],
        {"qkv": qkv, "rotary": rotary},
        {"queries": queries, "out": out},
    )
    blocks = -(-np.sum(steps, axis=0) // BLOCK_TOKENS)
    tables = np.split(random.permutation(blocks.sum()), np.cumsum(blocks)[:-1])
    computed, batches = np.zeros(len(blocks), int), []
    for counts in map(np.array, steps):
        active = np.flatnonzero(counts)
        batch = _batch(random, program, counts[active].tolist())
        batch.computed, batch.table_starts = _ints(computed[active]), _ints(np.cumsum([0, *blocks[active]]))
        batch.tables = _ints(np.concatenate([tables[sequence] for sequence in active]))
        angles = random.uniform(0, 2 * np.pi, (counts.sum(), heads.dim // 2))
        batch.inputs["rotary"] = np.concatenate([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)
        computed += counts
        batches.append(batch)
    return Case(program, batches)


def sample_case(random: Generator, vocabulary: int, rows: int) -> Case:
    """Every way of drawing, mixed over the rows."""
    logits = Buffer(vocabulary, wide=True, selected=True)
    program = Program([ops.Sample(logits)], {"logits": logits})
    settings, edits = np.zeros(rows, SAMPLE_ROW), np.zeros((rows, min(vocabulary, 3)), LOGIT_EDIT)
    choices: dict[str, list[float]] = {
        "temperature": [0, 0.5, 1.5],
        "top_p": [1, 0.7, 0.05],
        "min_p": [0, 0.2],
        "top_k": [0, 1, 5, vocabulary + 1],
        "logprobs": [-1, 0, min(4, vocabulary)],
        "target": [-1, -1, -1, vocabulary - 1],
        "mask": [-1, 0],
        "mask_logprobs": [0, 1],
        "edits": [0, edits.shape[1]],
    }
    for name, values in choices.items():
        settings[name] = random.choice(values, rows)
    settings["key"], settings["first_edit"] = random.integers(0, 2**63, rows), np.arange(rows) * edits.shape[1]
    scores = random.normal(0, 3, (rows, vocabulary)).astype(np.float32)
    edits["token"] = np.argsort(-scores, axis=1)[:, : edits.shape[1]]
    for name in ("bias", "repetition", "penalty"):
        edits[name] = random.uniform(0.5, 3, edits.shape)
    allowed = random.random((1, -(-vocabulary // 32) * 32)) < 0.5
    allowed[:, max(0, vocabulary - 4) : vocabulary] = True
    masks = np.packbits(allowed, axis=1, bitorder="little").view(np.uint32)
    sampling, selected = Sampling(settings, edits.ravel(), masks), _ints(np.arange(rows))
    batch = dataclasses.replace(_batch(random, Program(), [rows]), selected=selected, sampling=sampling)
    batch.inputs["logits"] = scores
    return Case(program, [batch])


def head_case(random: Generator, head: Matrix, rows: Sequence[int], **settings: float) -> Case:
    """An output layer and the draws from it, which are greedy unless `settings` say otherwise."""
    x, logits = Buffer(head.inputs, selected=True), Buffer(head.outputs, wide=True, selected=True)
    case = row_case(random, Program([ops.Linear(x, (head,), logits), ops.Sample(logits)], {"x": x}), rows)
    for batch in case.batches:
        draws = np.zeros(len(batch.tokens), SAMPLE_ROW)
        for name, value in ({"top_p": 1, "logprobs": -1, "target": -1, "mask": -1} | settings).items():
            draws[name] = value
        draws["key"] = random.integers(0, 2**63, len(draws))
        batch.selected, batch.sampling = _ints(range(len(draws))), Sampling(draws, NO_EDITS, NO_MASKS)
    return case
