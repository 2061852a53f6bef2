"""What a quantization format has to say about a checkpoint."""

import re
from abc import ABC, abstractmethod
from fnmatch import fnmatchcase

from firstlight.checkpoint.files import Json
from firstlight.checkpoint.store import TensorStore
from firstlight.errors import Cause, StartError
from firstlight.ir.weights import Encoding, Matrix

SKIP_LISTS = ("ignored_layers", "modules_to_not_convert", "ignore", "exclude_modules")


def unsupported(what: str) -> StartError:
    message = f"This checkpoint uses {what}, which firstlight does not run."
    return StartError(
        Cause.QUANTIZATION_UNSUPPORTED, message, "use the model's BF16, FP8, AWQ, GPTQ or compressed-tensors checkpoint"
    )


def names_module(pattern: str, module: str) -> bool:
    """Whether an entry of a skip list means this module: by name, part of its path, wildcard or `re:` pattern."""
    if pattern.startswith("re:"):
        try:
            return re.match(pattern[3:], module) is not None
        except re.error as error:
            raise unsupported(f"the broken pattern {pattern!r:.80}") from error
    return f".{pattern}." in f".{module}." or fnmatchcase(module, pattern)


class Format(ABC):
    """Built from a quantization_config. It raises `unsupported` for settings that it cannot honour."""

    has_zeros = False  # as far as the config says

    def __init__(self, settings: Json) -> None:
        self.settings = settings

    @property
    @abstractmethod
    def title(self) -> str:
        """How the start table names this format."""

    @abstractmethod
    def matrix(self, store: TensorStore, module: str, outputs: int, inputs: int) -> Matrix | None:
        """A module's quantized weights, or None if the checkpoint stores them as plain floats."""

    @abstractmethod
    def encoding(self, inputs: int) -> tuple[Encoding, int]:
        """The encoding and group of a quantized module, from the config alone."""

    def skips(self, module: str) -> bool:
        """Whether the config says that a module stays in floats. Where there are tensors, they decide instead."""
        patterns = [str(pattern) for key in SKIP_LISTS for pattern in self.settings.get(key) or []]
        return module == "lm_head" or any(names_module(pattern, module) for pattern in patterns)
