"""A checkpoint's tokenizer, without its model."""

import os
from typing import Any

from firstlight.config.resolve import resolve
from firstlight.frontend.template import ChatTemplate
from firstlight.frontend.tokenizer import Tokenizer
from firstlight.offline.tokenizer import ScriptTokenizer
from firstlight.startup.source import Finder

ATTRIBUTES = ("padding_side", "truncation_side", "model_max_length")
SETTINGS = {"token": "hf_token", "cache_dir": "download_dir"}  # by transformers' names


def get_tokenizer(tokenizer_name: str | os.PathLike[str], *, use_fast: bool = True, **options: Any) -> ScriptTokenizer:
    """From a model's folder, GGUF file or hub id. The keywords are those of LLM, and the usual ones of transformers."""
    attributes = {key: value for key, value in options.items() if key in ATTRIBUTES and value is not None}
    settings = {SETTINGS.get(key, key): value for key, value in options.items() if key not in ATTRIBUTES}
    finder = Finder(chosen := resolve({"model": tokenizer_name, **settings}))
    path, model_type = finder.tokenizer_path(), str(finder.declared.config.values.get("model_type"))
    plain = Tokenizer(path)
    template = ChatTemplate(path, plain, chosen.chat_template, chosen.default_chat_template_kwargs, model_type)
    tokenizer = ScriptTokenizer(plain, template, chosen.model)
    vars(tokenizer).update(attributes)
    return tokenizer
