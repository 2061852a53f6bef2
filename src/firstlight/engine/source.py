"""Finds the files that the settings name, downloading the small ones first and the weights last."""

from pathlib import Path

from firstlight.checkpoint.config import Config, with_overrides
from firstlight.checkpoint.files import read_json
from firstlight.checkpoint.hub import SMALL_FILES, WEIGHT_FILES, Hub
from firstlight.checkpoint.locate import local_folder
from firstlight.config.settings import Settings
from firstlight.errors import Cause, StartError
from firstlight.models.model import Source


def _hub(settings: Settings, revision: str | None) -> Hub:
    return Hub(revision, settings.download_dir, settings.hf_token)


def find_config(settings: Settings) -> Source:
    """The model as its config.json describes it."""
    folder = local_folder(settings.model) or _hub(settings, settings.revision).fetch(settings.model, SMALL_FILES)
    if not (folder / "config.json").exists() and not (folder / "config.json").is_symlink():
        fix = "name a repository with the model's config.json and safetensors, not a GGUF copy or an adapter"
        raise StartError(Cause.MODEL_NOT_FOUND, f"{settings.model} has no config.json.", fix)
    config = Config(with_overrides(read_json(folder / "config.json"), settings.hf_overrides))
    return Source(folder, config, settings.quantization, has_weights=False)


def is_local(settings: Settings) -> bool:
    return local_folder(settings.model) is not None


def fetch_weights(settings: Settings, source: Source) -> Source:
    folder = source.folder
    if not is_local(settings):
        folder = _hub(settings, settings.revision).fetch(settings.model, SMALL_FILES + WEIGHT_FILES)
    return Source(folder, source.config, source.quantization)


def find_tokenizer(settings: Settings, source: Source) -> Path:
    if settings.tokenizer is None or settings.tokenizer == settings.model:
        return source.folder
    folder = local_folder(settings.tokenizer, "tokenizer.json")
    return folder or _hub(settings, settings.tokenizer_revision).fetch(settings.tokenizer, SMALL_FILES)
