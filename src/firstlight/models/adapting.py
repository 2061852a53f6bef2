"""Which of a model's modules take LoRA adapters, and whether a saved adapter fits them."""

import hashlib
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from firstlight.checkpoint.adapters import EXPERTS, MERGE, SavedAdapter, SavedModule, SavedTensor, unsupported
from firstlight.config.lora import MAX_RANK, LoraLimits
from firstlight.console import listing
from firstlight.errors import Cause, StartError
from firstlight.ir.adapters import Adapter, Factors
from firstlight.ir.floats import BFLOAT16, Array
from firstlight.ir.passes.adapting import origins, with_adapters
from firstlight.ir.program import Program
from firstlight.ir.weights import Encoding, Matrix, Origin

COMPUTE_TYPES = {"bfloat16": BFLOAT16, "float16": np.dtype(np.float16), "float32": np.dtype(np.float32)}
# vLLM's names for the modules that it joins, which --lora-target-modules may use.
JOINED = dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj") | dict.fromkeys(
    ("gate_proj", "up_proj"), "gate_up_proj"
)
COMPARED_ROWS = 4096  # of a table, at a time
_TOWERS = re.compile(r"(visual|vision_\w+|audio_\w+|\w+_projector|embed_vision|embed_audio)(\.|$)")
_NUMBER = re.compile(r"\b\d+\b")


class _Module(NamedTuple):
    origin: Origin
    matrix: Matrix


class Fitted(NamedTuple):
    adapter: Adapter
    notices: list[str]


def _base_fix(saved: SavedAdapter) -> str:
    return f"serve it on the model that it was trained on{f', {saved.base!r:.200}' if saved.base else ''}"


def _another_base(saved: SavedAdapter, evidence: str) -> StartError:
    return StartError(Cause.BAD_ARGUMENT, f"It is for another base model: {evidence}.", _base_fix(saved))


def _finite(tensor: SavedTensor, module: str, dtype: str) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        values = tensor.read().astype(COMPUTE_TYPES[dtype])
    if not np.isfinite(values.astype(np.float32, copy=False)).all():
        message = f"The factors of {module} hold NaN or numbers too large for {dtype}, as after training has diverged."
        raise StartError(Cause.CHECKPOINT_CORRUPT, message, "use an earlier checkpoint of the adapter")
    return values


def _is_copy(tensor: SavedTensor, matrix: Matrix) -> bool:
    """Whether it holds the matrix's first rows, within rounding. If that is quantized, only a large change shows."""
    for first in range(0, tensor.shape[0], COMPARED_ROWS):
        rows = range(first, min(first + COMPARED_ROWS, tensor.shape[0]))
        ours, theirs = matrix.rows(rows).dequantize(), tensor.rows(rows).read().astype(np.float32)
        if matrix.encoding is Encoding.FLOAT:
            is_close = np.abs(ours - theirs) <= np.abs(ours) / 128 + 1e-6
        else:
            lengths = np.linalg.norm(ours, axis=1)
            is_close = np.linalg.norm(ours - theirs, axis=1) <= np.maximum(lengths, lengths.mean()) / 2 + 1e-6
        if not is_close.all():
            return False
    return True


def _key(factors: dict[str, Factors]) -> bytes:
    digest = hashlib.sha256()
    for module, own in sorted(factors.items()):
        digest.update(repr((module, own.rank, own.scale)).encode())
        digest.update(own.down.view(np.uint8).data)
        digest.update(own.up.view(np.uint8).data)
    return digest.digest()


class AdapterTargets:
    """The modules of a model that take adapters. `program` is the whole model's, before fusion."""

    def __init__(self, program: Program, limits: LoraLimits, has_tower: bool, has_weights: bool) -> None:
        self.limits, self._has_tower, self._has_weights = limits, has_tower, has_weights
        found = (_Module(*pair) for op in program.ops for pair in origins(op))
        self._modules = {own.origin.module: own for own in found if own.origin.module}
        self._targets = {name for name in self._modules if self._is_target(name)}
        if not self._targets:
            kinds = ", ".join(sorted({name.rpartition(".")[2] for name in self._modules}))
            message = "--lora-target-modules names none of this model's modules."
            raise StartError(Cause.BAD_ARGUMENT, message, f"choose among {kinds}")

    def adapted(self, program: Program) -> Program:
        return with_adapters(program, self._targets, self.limits.count, self.limits.rank)

    def adapter_bytes(self, float_bytes: int) -> int:
        """Of the largest adapter that fits, before it is shared among ranks."""
        return sum(sum(self._modules[name].origin.shape) for name in self._targets) * self.limits.rank * float_bytes

    def fit(self, name: str, saved: SavedAdapter, dtype: str) -> Fitted:
        """Reads its weights. Whatever would change an answer and cannot be applied is an error."""
        wanted = {module: own for module, own in saved.modules.items() if self._is_target(module)}
        if not wanted:
            message = f"--lora-target-modules leaves out all its modules, such as {next(iter(saved.modules))}."
            raise StartError(Cause.BAD_ARGUMENT, message, "add its modules to that flag, or drop the flag")
        known = {module: own for module, own in wanted.items() if module in self._modules}
        for module, own in known.items():
            self._check_shape(saved, module, own)
        notices = list(self._check_others(saved, {key: own for key, own in wanted.items() if key not in known}))
        self._check_depth(saved)
        self._check_tables(saved)
        if (rank := max((own.rank for own in known.values()), default=0)) > self.limits.rank:
            fix = f"pass --max-lora-rank {rank}" if rank <= MAX_RANK else MERGE
            raise StartError(Cause.BAD_ARGUMENT, f"Its rank is {rank}, above the limit of {self.limits.rank}.", fix)
        factors = {
            module: Factors(_finite(own.down, module, dtype), _finite(own.up, module, dtype), own.scale)
            for module, own in known.items()
        }
        if left_out := sorted({module.rpartition(".")[2] for module in saved.modules.keys() - wanted.keys()}):
            notices.append(f"runs without its {listing(left_out)}, as --lora-target-modules asks")
        if not any(own.up.any() and own.down.any() for own in factors.values()):
            notices.append("changes nothing: its factors multiply to zero, as they do before training")
        adapter = Adapter(name, _key(factors), factors, str(saved.folder.absolute()))
        return Fitted(adapter, [f"The adapter {name!r:.200} {own}." for own in notices])

    def _is_target(self, module: str) -> bool:
        names = module, f"{module.rpartition('.')[0]}.{JOINED.get(module.rpartition('.')[2])}"
        endings = tuple(f".{target}" for target in self.limits.targets)
        return not endings or any(f".{name}".endswith(endings) for name in names)

    def _check_shape(self, saved: SavedAdapter, module: str, own: SavedModule) -> None:
        origin, sides = self._modules[module].origin, (own.up.shape[0], *own.down.shape[1:])
        if sides != origin.shape or len(own.up.shape) != 2 or own.is_embedding != origin.is_embedding:
            self._check_vocabulary(module, sides[::-1] if origin.is_embedding else sides)
            raise _another_base(saved, f"its {module} is {list(sides)}, and this model's is {list(origin.shape)}")

    def _check_vocabulary(self, module: str, shape: tuple[int, ...]) -> None:
        """`shape` is that of the module's weights."""
        matrix, is_table = self._modules[module].matrix, not _NUMBER.search(module)
        if is_table and shape[1:] == (matrix.inputs,) and shape[0] != matrix.outputs:
            sizes = f"its {module} has {shape[0]:,} tokens, and this model's has {matrix.outputs:,}"
            raise unsupported(f"It was trained with another vocabulary, as after adding tokens: {sizes}.")

    def _check_others(self, saved: SavedAdapter, others: dict[str, SavedModule]) -> Iterator[str]:
        """Refuses modules that take no adapter here, unless they are untrained: PEFT starts one factor at zero."""
        trained = [module for module, own in others.items() if own.up.read().any() and own.down.read().any()]
        towers, kinds = list(filter(_TOWERS.match, trained)), {_NUMBER.sub("", name) for name in self._modules}
        for module in trained:
            if module in towers and self._has_tower:
                fix = "pass --language-model-only, since text does not pass through the tower"
                raise unsupported(f"It changes the vision tower ({module}), which takes no adapters.", fix)
            if EXPERTS.search(module):
                fix = "train it on attention, shared experts and dense layers only"
                raise unsupported(f"It changes routed experts ({module}), which take no adapters.", fix)
            if module.endswith(".kv_b_proj"):
                fix = "train it with exclude_modules=['kv_b_proj']"
                raise unsupported(f"It changes {module}, which latent attention never runs as a layer.", fix)
            if _NUMBER.sub("", module) in kinds:
                raise _another_base(saved, f"it has {module}, and this model does not")
            if module not in towers:
                message = f"It changes {module}, which is no linear layer or embedding of this model."
                raise unsupported(message, _base_fix(saved))
        if towers:
            yield "runs without its part for pictures or sound, as the model takes only text"

    def _check_depth(self, saved: SavedAdapter) -> None:
        """An adapter for a shallower model of the same width would pass the check of shapes."""

        def depth(names: list[str]) -> int:
            return max((int(found[0]) + 1 for name in names if (found := _NUMBER.search(name))), default=0)

        own = [name for name in saved.modules if name in self._modules]
        kinds = {_NUMBER.sub("", name) for name in own}
        theirs, ours = depth(own), depth([name for name in self._modules if _NUMBER.sub("", name) in kinds])
        if saved.is_in_every_layer and theirs < ours:
            raise _another_base(saved, f"it targets every layer and has {theirs}, where this model has {ours}")

    def _check_tables(self, saved: SavedAdapter) -> None:
        """They must be the model's own. Resizing to the tokenizer's length may have cut off its padding rows."""
        for module, tensor in saved.tables.items():
            if module not in self._modules:
                raise _another_base(saved, f"it has {module}, and this model does not")
            matrix = self._modules[module].matrix
            if tensor.shape[1:] != (matrix.inputs,) or tensor.shape[0] > matrix.outputs:
                self._check_vocabulary(module, tensor.shape)
                raise _another_base(saved, f"its {module} is {list(tensor.shape)}")
            if self._has_weights and not _is_copy(tensor, matrix):
                message = f"Its {module} differs from this model's: it has other tokens, or another base."
                raise unsupported(message, _base_fix(saved))
