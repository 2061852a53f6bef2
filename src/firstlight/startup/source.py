"""Finds the files that the settings name, downloading the small ones first and the weights last."""

import dataclasses
import os
from pathlib import Path

from firstlight.checkpoint.config import Config, with_overrides
from firstlight.checkpoint.files import read_json
from firstlight.checkpoint.hub import SMALL_FILES, WEIGHT_FILES, Hub
from firstlight.checkpoint.locate import local_folder
from firstlight.checkpoint.modelscope import ModelScope
from firstlight.config.settings import Settings
from firstlight.errors import Cause, StartError
from firstlight.models.model import Source


class Finder:
    """`declared` is the model as its config.json describes it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        cache = settings.download_dir and os.path.expanduser(settings.download_dir)
        self._hub = ModelScope(cache) if settings.use_modelscope else Hub(cache, settings.hf_token)
        folder = local_folder(settings.model)
        self.is_local = folder is not None
        folder = folder or self._hub.fetch(settings.model, settings.revision, SMALL_FILES)
        if not os.path.lexists(folder / "config.json"):
            fix = "name a repository with the model's config.json and safetensors, not a GGUF copy or an adapter"
            raise StartError(Cause.MODEL_NOT_FOUND, f"{settings.model} has no config.json.", fix)
        config = Config(with_overrides(read_json(folder / "config.json"), settings.hf_overrides))
        self.declared = Source(
            folder.absolute(),
            config,
            settings.quantization,
            False,
            settings.most_pictures > 0,
            settings.mm_processor_kwargs,
        )

    def with_weights(self) -> Source:
        settings, folder = self._settings, self.declared.folder
        if not self.is_local:
            folder = self._hub.fetch(settings.model, settings.revision, SMALL_FILES + WEIGHT_FILES)
        return dataclasses.replace(self.declared, folder=folder, has_weights=True)

    def tokenizer_folder(self) -> Path:
        name = self._settings.tokenizer
        if name is None or (name == self._settings.model and not self._settings.tokenizer_revision):
            return self.declared.folder
        return local_folder(name, "tokenizer.json") or self._hub.fetch(
            name, self._settings.tokenizer_revision, SMALL_FILES
        )
