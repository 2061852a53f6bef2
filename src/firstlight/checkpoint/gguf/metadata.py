"""A header's metadata, with typed access."""

import numpy as np

from firstlight.checkpoint.config import Config
from firstlight.checkpoint.files import corrupt
from firstlight.checkpoint.gguf.header import Header, Texts

MAX_SETTING_ITEMS = 4096  # longer lists belong to the vocabulary


def settings_of(header: Header, prefix: str) -> Config:
    """The keys under a prefix, without it."""
    own = {
        key.removeprefix(f"{prefix}."): value for key, value in header.metadata.items() if key.startswith(f"{prefix}.")
    }
    lists = {key: value[:MAX_SETTING_ITEMS].tolist() for key, value in own.items() if isinstance(value, np.ndarray)}
    return Config(own | lists, header.path.name)


def texts_of(header: Header, key: str) -> list[str]:
    texts = header.metadata.get(key)
    if not isinstance(texts, Texts | None):
        raise corrupt(header.path, f"has a {key} that is not a list of texts")
    return texts.read() if texts else []
