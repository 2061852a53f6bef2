"""A LoRA adapter as PEFT saves it, checked from its config and its header.

The tensors say which modules it has, so `target_modules` and `layers_to_transform` need no matching here.
"""

import math
import os
import re
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from firstlight.checkpoint.config import Config
from firstlight.checkpoint.files import corrupt, read_json, read_text, unreadable
from firstlight.checkpoint.locate import HUB_ID, check_holds, local_path
from firstlight.checkpoint.places import Folder, Place
from firstlight.checkpoint.store import FLOATS
from firstlight.checkpoint.tensors import DTYPES, read_header
from firstlight.errors import Cause, StartError
from firstlight.ir.floats import Array

CONFIG, WEIGHTS, PICKLE = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
TEMPLATE = "chat_template.jinja"
MERGE = "merge it into its base model with PEFT's merge_and_unload(), save that, and serve it as the model"
# Settings with which an adapter is more than two factors for each module.
VARIANTS = {
    "use_dora": "DoRA",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "layer_replication": "a model with repeated layers",
    "trainable_token_indices": "one with trained tokens",
    "lora_bias": "one with biases",
}
# The values of init_lora_weights that leave the base weights as they are.
PLAIN_INITS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "nora", "mica")
# Checkpoints' names for what transformers calls otherwise.
RENAMED = {".block_sparse_moe.": ".mlp.", ".router.layer": ".router"} | {
    f".shared_experts.w{number}": f".shared_experts.{name}_proj"
    for number, name in enumerate(("gate", "down", "up"), 1)
}
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.(?!weight$|bias$)[^.]+)?(?:\.weight)?")
_WRAPPERS = re.compile(r"((base_model|model|language_model|backbone|bert|distilbert|roberta|_orig_mod|module)\.)*")
EXPERTS = re.compile(r"\.experts(\.|$)")
_TABLE = re.compile(r"(.*\b(?:embed_tokens|embeddings|lm_head))(?:\.base_layer)?\.weight")


def usual_name(module: str) -> str:
    """A name such as `layers.0.self_attn.q_proj`, without the prefixes that transformers' wrapper classes add."""
    name = _WRAPPERS.sub("", module, count=1)
    for old, new in RENAMED.items():
        name = name.replace(old, new)
    return name


def unsupported(what: str, *fixes: str) -> StartError:
    return StartError(Cause.ARCHITECTURE_UNSUPPORTED, what, *fixes, f"{'or ' * bool(fixes)}{MERGE}")


class _Config(Config):
    def invalid(self, key: str, problem: str) -> StartError:
        error = super().invalid(key, problem)
        return StartError(error.cause, error.message, f"restore the {CONFIG} that PEFT saved")


def _version(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError as error:
        raise unreadable(path, error) from error
    return status.st_ino, status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class SavedTensor:
    """A trainer may overwrite its file at any time. So it is copied, where a mapping could crash the process."""

    path: Path
    dtype: np.dtype[np.generic]
    shape: tuple[int, ...]
    offset: int
    version: tuple[int, ...]  # of the file, when its header was read

    def rows(self, rows: range) -> "SavedTensor":
        skipped = rows.start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return replace(self, shape=(len(rows), *self.shape[1:]), offset=self.offset + skipped)

    def read(self) -> Array:
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset)
                content = file.read(math.prod(self.shape) * self.dtype.itemsize)
        except OSError as error:
            raise unreadable(self.path, error) from error
        if _version(self.path) != self.version:
            message = f"{self.path} changed while it was being read."
            raise StartError(Cause.CHECKPOINT_CORRUPT, message, "try again when it has been saved")
        return np.frombuffer(content, self.dtype).reshape(self.shape)


@dataclass(frozen=True)
class SavedModule:
    down: SavedTensor
    up: SavedTensor
    scale: float
    is_embedding: bool

    @property
    def rank(self) -> int:
        return self.down.shape[0]


@dataclass(frozen=True)
class SavedAdapter:
    folder: Path
    base: str | None  # the model that it was trained on, if it says
    modules: dict[str, SavedModule]  # by their usual names
    tables: dict[str, SavedTensor]  # the embeddings and lm_head, which PEFT saves whole if targeted or resized
    is_in_every_layer: bool  # according to its config
    chat_template: str | None  # saved beside it


def local_folder(name: str) -> Path | None:
    """None for a hub id."""
    try:
        return local_path(name)
    except StartError as error:
        close = [fix for fix in error.fixes if fix.endswith("?")]
        fix = "name the adapter's folder, which this user must be able to read, or its hub id"
        raise StartError(error.cause, error.message, *close, fix) from None


def fetch_adapter(name: str, place: Place) -> Path:
    names = place.names()
    if CONFIG not in names:
        if any(own.lower().endswith(".gguf") for own in names) or name.lower().endswith(".gguf"):
            message = f"{name} is in GGUF form, and adapters are read as PEFT saves them."
            raise StartError(Cause.MODEL_NOT_FOUND, message, f"use the folder with its {CONFIG}, also on a GGUF model")
        if "config.json" in names and not any(own.endswith(f"/{CONFIG}") for own in names):
            message = f"{name} is a whole model: it has a config.json, and no {CONFIG}."
            raise StartError(Cause.MODEL_NOT_FOUND, message, "serve it as the model, or name an unmerged adapter")
        if isinstance(place, Folder):
            check_holds(place.path, CONFIG)
        raise StartError(Cause.MODEL_NOT_FOUND, f"{name} has no {CONFIG}.", "name a repository that PEFT saved")
    if "new_embeddings.safetensors" in names:
        raise unsupported("It adds tokens to the vocabulary, in new_embeddings.safetensors.")
    if WEIGHTS not in names and PICKLE in names:
        message = f"{name} has only {PICKLE}, a pickle that could run code, and firstlight reads only safetensors."
        raise StartError(Cause.MODEL_NOT_FOUND, message, "load it with PEFT, and save it again with save_pretrained()")
    return place.fetch([CONFIG, WEIGHTS, TEMPLATE])


def _check_plain(config: Config) -> None:
    if (kind := config.get("peft_type", "LORA").upper()) != "LORA":
        raise unsupported(f"Its peft_type is {kind!r:.60}, and firstlight runs only LORA.")
    for key, title in VARIANTS.items():
        if config.values.get(key):
            raise unsupported(f"It is {title} ({key}), and firstlight runs only plain LoRA.")
    if whole := config.values.get("modules_to_save"):
        raise unsupported(f"It replaces whole modules (modules_to_save = {whole!r:.120}), which LoRA's factors cannot.")
    if (init := str(config.values.get("init_lora_weights")).lower()) not in PLAIN_INITS:
        message = f"It has init_lora_weights = {init!r:.60}, so it fits only base weights that its training changed."
        raise unsupported(message, "save it with path_initial_model_for_weight_conversion, which gives plain LoRA")


class _Scaling:
    """Each module's rank and scale. As in PEFT, the first pattern that matches the end of its name decides."""

    def __init__(self, config: Config) -> None:
        self._ranks = self._patterns(config, "rank_pattern", config.count("r", 8))
        self._alphas = self._patterns(config, "alpha_pattern", config.get("lora_alpha", 8.0))
        self._parameters = tuple(f".{name}" for name in config.optional("target_parameters", list[str]) or [])
        self._is_rslora = config.get("use_rslora", False)
        if not all(abs(alpha) < 1e30 for _, alpha in self._alphas):
            raise config.invalid("lora_alpha", "every alpha must be a finite number")

    @staticmethod
    def _patterns(config: Config, key: str, default: float) -> list[tuple[re.Pattern[str], float]]:
        """Compiled here, as there may be one for each module, which is more than `re` caches."""
        given = _Config(config.section(key).values, CONFIG)
        try:
            patterns = [(re.compile(rf"(.*\.)?({own})$"), given.get(own, float(default))) for own in given.values]
        except re.error as error:
            raise config.invalid(key, f"its keys must be regular expressions ({error})") from error
        return [*patterns, (re.compile(""), default)]

    def _look_up(self, patterns: list[tuple[re.Pattern[str], float]], module: str) -> float:
        """Patterns see the parameter's name where `target_parameters` chose the module."""
        name = f"{module}.weight" if f".{module}.weight".endswith(self._parameters) else module
        return next(value for pattern, value in patterns if pattern.match(name))

    def rank(self, module: str) -> float:
        return self._look_up(self._ranks, module)

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return self._look_up(self._alphas, module) / (math.sqrt(rank) if self._is_rslora else rank)


def _module(name: str, pair: dict[str, SavedTensor], is_embedding: bool, scaling: _Scaling) -> SavedModule:
    path = next(iter(pair.values())).path
    if len(pair) < 2:
        raise corrupt(path, f"has only one of the two factors of {name}")
    if EXPERTS.search(name):  # PEFT stacks their factors, so the shapes do not show the rank
        return SavedModule(pair["A"], pair["B"], 1, is_embedding)
    down, up, rank = pair["A"], pair["B"], scaling.rank(name)
    if not rank or down.shape[:1] != (rank,) or up.shape[1:2] != (rank,):
        shapes = f"the factors of {name} have the shapes {list(down.shape)} and {list(up.shape)}"
        message = f"{CONFIG} gives the rank {rank:g}, but {shapes}."
        raise StartError(Cause.CHECKPOINT_CORRUPT, message, f"check that {CONFIG} and {WEIGHTS} were saved together")
    return SavedModule(down, up, scaling.scale(name), is_embedding)


def _not_a_factor(name: str) -> StartError:
    if name.endswith(".bias"):
        return unsupported(f"It has trained biases, such as {name}, and firstlight runs only LoRA's factors.")
    return unsupported(f"It has the tensor {name}, which is none of LoRA's factors.")


def _is_in_every_layer(config: Config) -> bool:
    targets = config.values.get("target_modules")
    is_narrowed = config.values.get("layers_to_transform") is not None or config.values.get("exclude_modules")
    names_layers = re.search(r"\b\d+\b", f"{targets} {config.values.get('target_parameters')}")
    return isinstance(targets, list) and not is_narrowed and not names_layers


def _base(config: Config) -> str | None:
    """Unsloth trains on a bitsandbytes copy, which firstlight does not read. The original's name lacks its ending."""
    name = config.optional("base_model_name_or_path", str)
    return name and re.sub(r"^(unsloth/.+?)(-unsloth)?-bnb-4bit$", r"\1", name)


def read_adapter(folder: Path) -> SavedAdapter:
    config = _Config(read_json(folder / CONFIG), CONFIG)
    _check_plain(config)
    pairs: dict[tuple[str, bool], dict[str, SavedTensor]] = {}
    tables, version = {}, _version(folder / WEIGHTS)
    for saved_name, entry in read_header(folder / WEIGHTS).items():
        name = saved_name.removeprefix("base_model.model.")
        if entry.dtype not in (*FLOATS, "F64"):
            raise unsupported(f"Its tensor {name} is {entry.dtype}, where floats are expected.")
        tensor = SavedTensor(entry.path, np.dtype(DTYPES[entry.dtype]), entry.shape, entry.offset, version)
        if factor := _FACTOR.fullmatch(name):
            if pairs.setdefault((factor[1], bool(factor[2])), {}).setdefault(factor[3], tensor) is not tensor:
                raise corrupt(tensor.path, f"holds several adapters for {factor[1]}")
        elif table := _TABLE.fullmatch(name):
            tables[usual_name(table[1])] = tensor
        else:
            raise _not_a_factor(name)
    if not pairs:
        message = f"{folder / WEIGHTS} holds no factors."
        raise StartError(Cause.CHECKPOINT_CORRUPT, message, "save it again; under DeepSpeed or FSDP, gather it first")
    scaling = _Scaling(config)
    modules = {usual_name(name): _module(name, pair, kind, scaling) for (name, kind), pair in pairs.items()}
    if len(modules) < len(pairs):
        raise corrupt(folder / WEIGHTS, "has factors for one module under two names")
    template_file = folder / TEMPLATE
    template = read_text(template_file) if template_file.is_file() and template_file.stat().st_size else None
    return SavedAdapter(folder, _base(config), modules, tables, _is_in_every_layer(config), template)


def given_as_model(name: str, folder: Path) -> StartError:
    """Gives the command that serves it. Its base may have been a folder on the machine that trained it."""
    base, unknown = _base(_Config(read_json(folder / CONFIG), CONFIG)) or "", []
    if not (HUB_ID.fullmatch(base) or os.path.isdir(base)):
        unknown = [f"for BASE_MODEL, put the model that it was trained on{f' ({base!r:.200})' if base else ''}"]
        base = "BASE_MODEL"
    title = re.sub(r"[^\w.-]", "-", os.path.basename(os.path.abspath(name))).lstrip("-") or "adapter"
    command = shlex.join(["firstlight", "serve", base, "--enable-lora", "--lora-modules", f"{title}={name}"])
    return StartError(
        Cause.MODEL_NOT_FOUND,
        f"{name} is a LoRA adapter, which runs on top of its base model.",
        f'run `{command}`, and ask for the model "{title}"',
        f"or give LLM({base!r}, enable_lora=True) the lora_request LoRARequest({title!r}, 1, {name!r})",
        *unknown,
    )
