"""Describes a model from a copy on PyTorch's meta device, which has every shape and no memory."""

import contextlib
import copy
import math
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from firstlight.checkpoint.config import Config
from firstlight.checkpoint.store import MISMATCH
from firstlight.checkpoint.tensors import INDEX, read_headers, weight_files
from firstlight.errors import Cause, StartError
from firstlight.fallback import library
from firstlight.fallback.architecture import OTHER_VERSION, find_class
from firstlight.fallback.model import FallbackModel, FallbackNetwork
from firstlight.fallback.quantization import prepare_quantization
from firstlight.fallback.recipe import Recipe, Sizes
from firstlight.fallback.state import cache_in, tensors_in
from firstlight.ir.state import FULL
from firstlight.models.layers.family import MAX_LAYERS
from firstlight.models.model import TYPE_NAMES, Source

TRIAL_TOKENS = 11  # no model has such a size, so an axis of this length is the one that grows
USUAL_POSITIONS = 2048  # for a config that names no limit, as in vLLM
POSITION_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "context_length",
    "max_sequence_length",
    "max_seq_length",
    "model_max_length",
    "max_target_positions",
)
OTHER_MODES = ("vision_config", "audio_config", "visual", "thinker_config")


def _count(config: Any, *keys: str) -> int | None:
    for key in keys:
        with contextlib.suppress(Exception):  # a value that differs by layer cannot be read here
            if type(value := getattr(config, key)) is int and value > 0:
                return value
    return None


def _positions(text: Any, asked: int | None) -> int:
    if (positions := _count(text, *POSITION_KEYS)) is None:
        return asked or USUAL_POSITIONS
    rope = Config(text.to_dict()).rope
    if (kind := rope.get("rope_type", "default")) == "yarn":
        return max(positions, int(rope.count("original_max_position_embeddings", positions) * rope.get("factor", 1.0)))
    return int(positions * rope.get("factor", 1.0)) if kind == "linear" else positions


def _trial(model: Any) -> tuple[int, dict[int, int], int] | None:
    """The number of logits, the cache's growth and the state's size. None if a pass needs to look at values."""
    with contextlib.suppress(Exception):
        model.set_experts_implementation("batched_mm")  # the others count each expert's tokens
    try:
        with torch.inference_mode():
            output = model(input_ids=torch.zeros((1, TRIAL_TOKENS), dtype=torch.long, device="meta"), use_cache=True)
    except Exception:
        return None
    growth, state = Counter[int](), 0
    for tensor, window, _ in tensors_in(cache_in(output)):
        if TRIAL_TOKENS in tensor.shape:
            growth[window] += tensor.numel() // TRIAL_TOKENS
        elif window and tensor.ndim == 4 and tensor.shape[2] == window - 1:  # a window that is full already
            growth[window] += tensor.numel() // (window - 1)
        else:
            state += tensor.numel()
    return (output.logits.shape[-1], dict(growth), state) if growth or state else None


def weights_file(folder: Path) -> str:
    """The one file, or the index, from which transformers is to load: the same weights that the plan checks."""
    files = weight_files(folder)
    if (folder / INDEX).exists() and files != [folder / "model.safetensors"]:
        return INDEX
    if len(files) > 1:
        message = f"{folder} has {len(files)} safetensors files and no {INDEX}, which transformers needs to read them."
        raise StartError(Cause.CHECKPOINT_CORRUPT, message, "download that file too")
    return files[0].name


def _check_weights(source: Source, model: Any, is_quantized: bool) -> set[str]:
    """What the headers can tell. Names are checked by the load, which renames many. Returns the float types."""
    stored, own = read_headers(source.path), dict(model.named_parameters())
    weights_file(source.path)
    kinds = {TYPE_NAMES[item.dtype] for item in stored.values() if len(item.shape) > 1 and item.dtype in TYPE_NAMES}
    if is_quantized:
        return kinds
    for name in sorted(own.keys() & stored.keys()):
        if math.prod(stored[name].shape) != own[name].numel():
            found = f"{name} in {stored[name].path.name} has the shape {list(stored[name].shape)}"
            message = f"{found}, but config.json implies {list(own[name].shape)}."
            raise StartError(Cause.CHECKPOINT_CORRUPT, message, MISMATCH)
    have, need = sum(math.prod(item.shape) for item in stored.values()), sum(item.numel() for item in own.values())
    if have < need:
        message = f"The checkpoint holds {have:,} numbers, but config.json implies {need:,}."
        raise StartError(Cause.CHECKPOINT_CORRUPT, message, MISMATCH)
    return kinds


def _embedding(model: Any) -> Any:
    try:
        return model.get_input_embeddings().weight
    except (NotImplementedError, AttributeError):  # a checkpoint's own code need not say which it is
        return max((item.weight for item in model.modules() if isinstance(item, torch.nn.Embedding)), key=len)


def _measure(model: Any, text: Any, layers: int) -> tuple[int, Sizes]:
    """The vocabulary, and the sizes."""
    table = _embedding(model)
    hidden, heads = _count(text, "hidden_size") or table.shape[1], _count(text, "num_attention_heads") or 1
    keys = (_count(text, "num_key_value_heads") or heads) * (_count(text, "head_dim") or hidden // heads)
    plain = _count(text, "vocab_size") or len(table), {FULL: 2 * layers * keys}, 0
    logits, growth, state = _trial(model) or plain
    parameters = list(model.parameters())
    widths = [size for item in parameters for size in item.shape if size < min(logits, len(table))]
    return min(logits, len(table)), Sizes(
        parameters=sum(item.numel() for item in parameters),
        embedding_parameters=table.numel(),
        hidden=hidden,
        widest=max([4 * hidden, *widths]),
        heads=heads,
        token_numbers=growth,
        state_numbers=state,
    )


def survey(recipe: Recipe, asked_context: int | None) -> FallbackModel:
    source, (kind, config) = recipe.source, find_class(recipe)
    name, text = kind.__name__, config.get_text_config(decoder=True)
    if (layers := _count(text, "num_hidden_layers", "num_layers", "n_layers", "n_layer") or 1) > MAX_LAYERS:
        raise source.config.text.invalid("num_hidden_layers", f"the limit is {MAX_LAYERS}")
    unquantized = copy.deepcopy(config)
    method = prepare_quantization(source, config)
    fix = f"check config.json; if the model is newer than transformers: {library.UPGRADE}"
    fix = fix if kind.__module__.startswith("transformers.") else OTHER_VERSION
    with library.attempt(f"build {name} from this config.json", Cause.ARCHITECTURE_UNSUPPORTED, fix):
        with torch.device("meta"):
            skeleton = kind._from_config(unquantized, dtype=torch.float32).eval()
        skeleton.tie_weights()  # early releases of transformers 5 leave that undone on this device
        vocabulary, sizes = _measure(skeleton, text, layers)
        positions = _positions(text, asked_context)
    is_multimodal = any(source.config.values.get(key) for key in OTHER_MODES)
    network = FallbackNetwork(name, source.config.text, vocabulary, layers, positions, is_multimodal)
    model = FallbackModel(recipe, library.title(), network, sizes)
    stored = _check_weights(source, skeleton, bool(method)) if source.has_weights else None
    model.format_title, model.float_types = method, stored or {source.config.dtype or "bfloat16"}
    if method:
        model.notices.append(f"The plan counts the {method} weights as floats, to which transformers may expand them.")
    if not asked_context and not _count(text, *POSITION_KEYS):
        model.notices.append(f"The config names no context, so it is {positions:,} tokens. --max-model-len sets one.")
    return model
