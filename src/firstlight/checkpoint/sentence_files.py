"""Reads the files in which sentence-transformers says how a model embeds or scores."""

import json
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from firstlight.checkpoint.config import Config
from firstlight.checkpoint.files import corrupt, read_json, read_text
from firstlight.checkpoint.pooler import MEAN, MODES, Pooler, SavedDense, SavedLayerNorm
from firstlight.config.pooling import Activation, MessageFormat, Pooling
from firstlight.errors import Cause, StartError

MODULES, SETTINGS = "modules.json", "config_sentence_transformers.json"
# How versions before 5.4 name each of MODES.
OLD_MODES = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
ACTIVATIONS: dict[str, Activation] = {"Identity": "identity", "Sigmoid": "sigmoid", "Softmax": "softmax"}
NO_LENGTH = 10**9  # tokenizers write a huge number for none


class Step(NamedTuple):
    kind: str  # the name of its class
    folder: str

    @property
    def config_file(self) -> str:
        return f"{self.folder}/config.json"


def read_steps(folder: Path) -> list[Step]:
    """The modules of modules.json that follow the model itself."""
    file = folder / MODULES
    if not (file.exists() or file.is_symlink()):
        return []
    try:
        modules = json.loads(read_text(file))
    except (ValueError, RecursionError) as error:
        raise corrupt(file, f"is not valid JSON: {error}") from error
    if not isinstance(modules, list) or not all(isinstance(module, dict) for module in modules):
        raise corrupt(file, "does not hold a list of modules")
    steps = [Step(str(item.get("type")).rpartition(".")[2], str(item.get("path") or "")) for item in modules]
    if any(PurePosixPath(step.folder).is_absolute() or ".." in step.folder.split("/") for step in steps):
        raise corrupt(file, "names a folder outside the checkpoint")
    return [step for step in steps if step.kind not in ("Transformer", "Dropout")]


def _file(folder: Path, name: str, optional: bool = True) -> Config:
    return Config(read_json(folder / name, optional), name)


def _step_config(folder: Path, step: Step) -> Config:
    if not step.folder or not (folder / step.config_file).exists():
        message = f"{folder / MODULES} has a {step.kind} module, but its {step.config_file.lstrip('/')} is missing."
        raise StartError(Cause.CHECKPOINT_CORRUPT, message, "download the whole repository, with its subfolders")
    return _file(folder, step.config_file)


def _modes(config: Config) -> tuple[str, ...]:
    named = config.values.get("pooling_mode")
    if named is None:
        flagged = (mode for mode, old in zip(MODES, OLD_MODES, strict=True) if config.get(f"pooling_mode_{old}", False))
        return tuple(flagged) or (MEAN,)
    modes = tuple(named) if isinstance(named, list) else (named,)
    if not modes or not all(mode in MODES for mode in modes):
        raise config.unsupported("pooling_mode", f"these: {', '.join(MODES)}")
    return modes


def _dense(config: Config, step: Step) -> SavedDense:
    if config.get("use_residual", False):
        raise config.unsupported("use_residual", "Dense modules only without it")
    if config.get("module_input_name", "sentence_embedding") != "sentence_embedding":
        raise config.unsupported("module_input_name", "Dense modules only on the pooled vector")
    function = config.get("activation_function", "Tanh").rpartition(".")[2]
    return SavedDense(step.folder, config.count("out_features"), config.get("bias", True), function)


def with_steps(pooler: Pooler, folder: Path, steps: list[Step]) -> Pooler:
    for place, step in enumerate(steps):
        if step.kind == "Pooling" and place == 0:
            own = _step_config(folder, step)
            pooler = replace(pooler, modes=_modes(own), pools_instruction=own.get("include_prompt", True))
        elif step.kind == "Dense" and pooler.modes:
            pooler = replace(pooler, dense=(*pooler.dense, _dense(_step_config(folder, step), step)))
        elif step.kind == "LayerNorm" and pooler.modes:
            pooler = replace(pooler, dense=(*pooler.dense, SavedLayerNorm(step.folder)))
        elif step.kind == "Normalize" and place == len(steps) - 1:
            pooler = replace(pooler, reply=replace(pooler.reply, normalizes=True))
        elif step.kind == "LogitScore" and len(steps) == 1:
            own = _step_config(folder, step)
            tokens = own.optional("false_token_id", int), own.optional("true_token_id", int)
            if tokens[1] is None:
                raise own.invalid("true_token_id", "a token id is needed")
            answers = tuple(token for token in tokens if token is not None)
            pooler = replace(pooler, reply=replace(pooler.reply, answers=answers))
        else:
            raise StartError(
                Cause.ARCHITECTURE_UNSUPPORTED,
                f"This model's {MODULES} has the steps {', '.join(own.kind for own in steps):.200}. firstlight runs "
                "Pooling, then any Dense and LayerNorm, then Normalize; or LogitScore.",
                "choose a model that gives one dense vector for a text",
            )
    return pooler


def _message_format(model: Config) -> MessageFormat | None:
    """Since version 5.4, a model that starts from a language model with a chat template is trained through it."""
    if not (message := model.section("modality_config").section("message")).values:
        return None
    variables = model.section("processing_kwargs").section("chat_template").values
    return MessageFormat(variables, message.get("format", "flat") == "structured")


def with_text_settings(pooler: Pooler, folder: Path) -> Pooler:
    """The instructions, the case and the length of what the model was trained on."""
    settings, model = _file(folder, SETTINGS), _file(folder, "sentence_bert_config.json")
    prompts = {name: text for name, text in settings.section("prompts").values.items() if isinstance(text, str)}
    reply: Pooling = replace(
        pooler.reply,
        lower_case=model.get("do_lower_case", False),
        prompts=prompts,
        default_prompt=prompts.get(settings.get("default_prompt_name", ""), ""),
        message_format=_message_format(model),
        default_dimensions=settings.optional("truncate_dim", int),
    )
    of_tokenizer = _file(folder, "tokenizer_config.json").get("model_max_length", float(NO_LENGTH))
    usual = int(of_tokenizer) if 1 <= of_tokenizer < NO_LENGTH else NO_LENGTH
    length = (
        model.section("processing_kwargs").section("text").count("max_length", model.count("max_seq_length", usual))
    )
    return replace(pooler, reply=reply, max_length=length if length < NO_LENGTH else None)


def is_cross_encoder(folder: Path) -> bool:
    return _file(folder, SETTINGS).get("model_type", "") == "CrossEncoder"


def declared_activation(folder: Path | None, config: Config) -> Activation | None:
    """What a cross-encoder applies to its logits. Without a folder, only what config.json says of it."""
    places = (  # from the newest version's to the oldest
        (_file(folder, SETTINGS) if folder else Config({}), "activation_fn"),
        (config.section("sentence_transformers"), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    )
    for holder, key in places:
        if name := holder.get(key, "").rpartition(".")[2]:
            if name not in ACTIVATIONS:
                raise holder.unsupported(key, f"these: {', '.join(ACTIVATIONS)}")
            return ACTIVATIONS[name]
    return None
