"""Finds the files that the settings name, downloading the small ones first and the weights last."""

import dataclasses
import glob
import os
from pathlib import Path

from firstlight.checkpoint import adapters
from firstlight.checkpoint.config import Config, with_overrides
from firstlight.checkpoint.contents import TOKENIZER_FILES, tokenizer_file
from firstlight.checkpoint.files import read_json
from firstlight.checkpoint.gguf import choice, projector
from firstlight.checkpoint.gguf.architectures import architecture_of, read_config
from firstlight.checkpoint.gguf.header import read_whole
from firstlight.checkpoint.hub import CODE_FILES, SMALL_FILES, VOCABULARY_FILES, WEIGHT_FILES, Hub, wanted
from firstlight.checkpoint.locate import check_holds, local_path, split_tag
from firstlight.checkpoint.modelscope import ModelScope
from firstlight.checkpoint.places import Folder, Place, Previews, fetch_gguf
from firstlight.checkpoint.pooler import Pooler
from firstlight.checkpoint.purpose import doubts, read_gguf_pooler, read_pooler
from firstlight.checkpoint.sentence_files import read_steps
from firstlight.checkpoint.tensors import no_weights, other_weights, weight_files
from firstlight.config.lora import LoRARequest
from firstlight.config.settings import Settings
from firstlight.errors import Cause, StartError
from firstlight.frontend.tokenizer import Tokenizer
from firstlight.models.model import Source
from firstlight.startup.adapters import naming


def _open(settings: Settings, name: str, path: Path | None, revision: str | None) -> Place:
    if path:
        return Folder(path)
    cache = settings.download_dir and os.path.expanduser(settings.download_dir)
    return (
        ModelScope(name, revision, cache) if settings.use_modelscope else Hub(name, revision, cache, settings.hf_token)
    )


def _place(settings: Settings, name: str, revision: str | None) -> tuple[Place, str | None]:
    """Where the files are, and the GGUF model that is meant, if the name is of one."""
    name, tag = split_tag(name)
    if (path := local_path(name)) and path.is_file():
        return Folder(path.parent), path.name
    place = _open(settings, name, path, revision)
    names, prefers_gguf = place.names(), "gguf" in (settings.quantization, settings.load_format)
    if tag or (
        choice.models(wanted(names, ["*"]) if path else names) and (prefers_gguf or not wanted(names, WEIGHT_FILES))
    ):
        return place, choice.choose(name, names, tag, place.sizes)
    return place, None


def _fetch_small(settings: Settings, place: Place) -> Path:
    needs_converting = not wanted(place.names(), list(TOKENIZER_FILES))
    return place.fetch(SMALL_FILES + VOCABULARY_FILES * needs_converting + CODE_FILES * settings.trust_remote_code)


def _read_config(name: str, place: Place, folder: Path) -> Config:
    if not os.path.lexists(folder / "config.json"):
        if (folder / "params.json").exists():
            message = f"{name} has params.json, in Mistral's or Meta's own layout, and no config.json."
            fix = "use the model's Hugging Face form, with config.json and model*.safetensors, or a GGUF file"
            raise StartError(Cause.MODEL_NOT_FOUND, message, fix)
        if isinstance(place, Folder):
            check_holds(folder, "config.json")
        fix = "name a repository with the model's config.json and safetensors, or with its GGUF files"
        raise StartError(Cause.MODEL_NOT_FOUND, f"{name} has no config.json.", fix)
    return Config(read_json(folder / "config.json"))


def _with_answers(pooler: Pooler, tokenizer: Tokenizer) -> Pooler:
    tokens = [tokenizer.token_id(word) for word in pooler.answer_words]
    if None in tokens:
        word = pooler.answer_words[tokens.index(None)]
        message = f"This model would score by its logit for {word!r:.80}, but its tokenizer has no such token."
        fix = """name its tokens for no and yes: --hf-overrides '{"classifier_from_token": ["0", "1"]}'"""
        raise StartError(Cause.BAD_ARGUMENT, message, fix)
    answers = tuple(token for token in tokens if token is not None)
    return dataclasses.replace(pooler, reply=dataclasses.replace(pooler.reply, answers=answers))


class Finder:
    """`declared` is the model as its config.json, or its GGUF header, describes it."""

    def __init__(self, settings: Settings, is_draft: bool = False) -> None:
        self._settings, self._previews, self.notices = settings, Previews(), list(settings.notices)
        self._place, self._file = _place(settings, settings.model, settings.revision)
        self._projector: str | None = None  # beside the model
        self.is_local = isinstance(self._place, Folder)
        path, config, tower = self._gguf(self._file) if self._file else self._folder()
        if self._file and settings.hf_config_path:
            self.notices.append("--hf-config-path has no effect: a GGUF file's metadata describes its tensors.")
        config = Config(with_overrides(config.values, settings.hf_overrides), config.origin)
        pooler = None if is_draft else self._pooler(path, config)
        self.notices += pooler.notices if pooler else [] if is_draft else doubts(settings)
        sees = settings.most_pictures > 0 and not pooler
        self.adapters: dict[LoRARequest, adapters.SavedAdapter] = {}
        for request in settings.lora_modules:
            with naming(request):
                self.adapters[request] = self.adapter(request.path)
        lora = settings.lora_limits(own.rank for saved in self.adapters.values() for own in saved.modules.values())
        self.declared = Source(
            path,
            config,
            False,
            tower,
            settings.quantization,
            sees,
            settings.mm_processor_kwargs,
            pooler=pooler,
            lora=lora,
        )
        if pooler and pooler.answer_words and tokenizer_file(text := self.tokenizer_path()):
            self.declared = dataclasses.replace(self.declared, pooler=_with_answers(pooler, Tokenizer(text)))

    def adapter(self, name: str) -> adapters.SavedAdapter:
        """`name` is a folder or a hub id."""
        return adapters.read_adapter(
            adapters.fetch_adapter(name, _open(self._settings, name, adapters.local_folder(name), None))
        )

    def _pooler(self, path: Path, config: Config) -> Pooler | None:
        if self._file:
            return read_gguf_pooler(read_whole(path), config, self._settings)
        self._fetch_present([step.config_file for step in read_steps(path)])
        return read_pooler(path, config, self._settings)

    def _fetch_present(self, names: list[str]) -> None:
        if present := sorted(set(names) & set(self._place.names())) if names else []:
            self._place.fetch(list(map(glob.escape, present)))

    def _folder(self) -> tuple[Path, Config, None]:
        settings, folder = self._settings, _fetch_small(self._settings, self._place)
        self._check_not_an_adapter(folder)
        if settings.mmproj:
            message = f"--mmproj goes with a GGUF model, and {settings.model} is not one."
            raise StartError(Cause.BAD_ARGUMENT, message, "drop --mmproj")
        if name := settings.hf_config_path:
            place = _open(settings, name, local_path(name), None)
            return folder.absolute(), _read_config(name, place, place.fetch(["config.json"])), None
        return folder.absolute(), _read_config(settings.model, self._place, folder), None

    def _check_not_an_adapter(self, folder: Path) -> None:
        model, names = self._settings.model, self._place.names()
        if adapters.CONFIG in names:
            if all(name.startswith(("adapter_", "new_embeddings")) for name in wanted(names, WEIGHT_FILES)):
                raise adapters.given_as_model(model, folder)
            self.notices.append("The adapter beside this model's weights is applied only if --lora-modules names it.")
        # A trainer's output folder holds checkpoint-500, checkpoint-1000 and so on. The latest is suggested.
        inner = [os.path.dirname(name) for name in wanted(names, [f"*/{adapters.CONFIG}"])]
        if inner and self.is_local and not wanted(names, ["config.json", "*/config.json"]):
            latest = folder / max(inner, key=lambda name: (len(name), name))
            raise adapters.given_as_model(str(latest), latest)

    def _gguf(self, name: str) -> tuple[Path, Config, Path | None]:
        header = read_whole(self._previews.of(self._place, name))
        architecture, config = architecture_of(header), read_config(header)
        tower = self._find_tower(architecture, config) if self._settings.most_pictures else None
        return (
            header.path,
            projector.with_tower(architecture, config, header, read_whole(tower)) if tower else config,
            tower,
        )

    def _find_tower(self, architecture: str, config: Config) -> Path | None:
        if self._settings.mmproj:
            path = Path(self._settings.mmproj).expanduser().absolute()
            if reason := projector.mismatch(architecture, config, read_whole(path)):
                raise StartError(
                    Cause.BAD_ARGUMENT, f"--mmproj {path} cannot be used: {reason}.", "correct or drop the flag"
                )
            return path
        if architecture not in projector.SEEING:
            return None
        for name in choice.projectors(self._place.names()):
            if not projector.mismatch(architecture, config, read_whole(path := self._previews.of(self._place, name))):
                self._projector = name
                self.notices.append(f"Pictures are read with {name}. --mmproj names another file.")
                return path
        self.notices.append("No mmproj file lies beside this model, so it takes no pictures. --mmproj names one.")
        return None

    def _check_readable(self) -> None:
        if not self._file and not wanted(names := self._place.names(), WEIGHT_FILES) and other_weights(names):
            raise no_weights(self._settings.model, names)

    @property
    def _module_files(self) -> list[str]:
        return [dense.weights_file for dense in self.declared.pooler.dense] if self.declared.pooler else []

    def at_hand(self) -> Source:
        """With the weights, if they need no download."""
        self._check_readable()
        path = self.declared.path
        present = [path.is_file()] if self._file else [file.exists() for file in weight_files(path)]
        present += [(path / name).exists() for name in self._module_files]
        # A download that was cut off goes on at the start, but a folder's missing files are a fault.
        has_weights = any(present) and (self.is_local or all(present))
        return dataclasses.replace(self.declared, has_weights=has_weights)

    def with_weights(self) -> Source:
        self._check_readable()
        if self.is_local:
            return dataclasses.replace(self.declared, has_weights=True)
        if not self._file:
            self._fetch_present(self._module_files)
            folder = self._place.fetch(SMALL_FILES + WEIGHT_FILES)
            return dataclasses.replace(self.declared, path=folder, has_weights=True)
        for name in filter(None, [self._file, self._projector]):
            fetch_gguf(self._place, name)
        path, config, tower = self._gguf(self._file)  # again, as a few settings are kept in tensors
        config = Config(with_overrides(config.values, self._settings.hf_overrides), config.origin)
        return dataclasses.replace(self.declared, path=path, config=config, projector=tower, has_weights=True)

    def tokenizer_path(self) -> Path:
        name = self._settings.tokenizer
        if name is None or (name == self._settings.model and not self._settings.tokenizer_revision):
            return self.declared.path
        path = local_path(name) if not split_tag(name)[1] else None
        if path and tokenizer_file(path) and path.is_dir():
            return path
        place, file = _place(self._settings, name, self._settings.tokenizer_revision)
        if file:
            return self._previews.of(place, file)
        if path:
            check_holds(path, *TOKENIZER_FILES, "tokenizer_config.json", "tokenizer.model", "vocab.json")
        return _fetch_small(self._settings, place)
