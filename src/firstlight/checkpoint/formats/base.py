"""What a quantization format has to say about a checkpoint."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from fnmatch import translate
from functools import cached_property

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


def module_matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
    """Whether any entry of a list means a module: by name, part of its path, wildcard or `re:` pattern."""
    names, expressions = set[str](), list[re.Pattern[str]]()
    for pattern in patterns:
        try:
            if pattern.startswith("re:"):
                expressions.append(re.compile(pattern[3:]))
            elif re.search(r"[*?[]", pattern):
                expressions.append(re.compile(translate(pattern)))
            else:
                names.add(pattern)
        except re.error as error:
            raise unsupported(f"the broken pattern {pattern!r:.80}") from error
    lengths = {name.count(".") + 1 for name in names}

    def matches(module: str) -> bool:
        parts = module.split(".")
        runs = (".".join(parts[at : at + length]) for length in lengths for at in range(len(parts) + 1 - length))
        return not names.isdisjoint(runs) or any(expression.match(module) for expression in expressions)

    return matches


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
        return module == "lm_head" or self._is_listed(module)

    @cached_property
    def _is_listed(self) -> Callable[[str], bool]:
        return module_matcher(str(pattern) for key in SKIP_LISTS for pattern in self.settings.get(key) or [])
