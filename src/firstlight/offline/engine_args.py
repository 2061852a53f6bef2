"""Settings as a dataclass, and as flags of a script's own parser."""

import argparse
import contextlib
import dataclasses
from fnmatch import fnmatchcase
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from firstlight.config import values
from firstlight.config.compatibility import SHORT_FLAGS
from firstlight.config.names import ALL_NAMES, OPTIONS, arity, lookup

# Those that scripts compute with. Any other is None until it is set, which leaves it to firstlight.
SHOWN_DEFAULTS = "tensor-parallel-size pipeline-parallel-size data-parallel-size seed dtype kv-cache-dtype runner"
# In vLLM these are the server's flags, or nobody's, so scripts define flags of the same names for their own use.
LEFT_TO_SCRIPTS = """host port uds api-key root-path ssl-* enable-ssl-refresh allowed-origins allowed-methods
    allowed-headers allow-credentials *log-level *uvicorn* max-log-len debug config device threads kernels task
    *chat-template* tool-* enable-auto-tool-choice response-role lora-modules middleware headless grpc* omni
    api-server-count rope-* speculative-model num-speculative-tokens"""
FIELDS = {name.replace("-", "_"): name for name in dict.fromkeys(["model", *ALL_NAMES])}
Arguments = TypeVar("Arguments", bound="EngineArgs")
Parser = TypeVar("Parser", bound=argparse.ArgumentParser)


def _default(name: str) -> Any:
    return OPTIONS[name].default if name in SHOWN_DEFAULTS.split() else None


def _flags() -> dict[str, str]:
    patterns = LEFT_TO_SCRIPTS.split()
    return {key: name for key, name in FIELDS.items() if not any(fnmatchcase(name, item) for item in patterns)}


def _typed(name: str, word: str) -> Any:
    """A number or an object where the word spells one. A wrong value is left for the start to explain."""
    if name in OPTIONS and not word.lstrip().startswith("{"):
        with contextlib.suppress(ValueError):
            if isinstance(parsed := OPTIONS[name].metadata["parse"](word), (int, float, str)):
                return parsed
        return word
    return values.json_or_text(word)


if TYPE_CHECKING:

    class _Fields:
        def __init__(self, model: Any = None, **settings: Any) -> None: ...

        def __getattr__(self, name: str) -> Any: ...

else:
    _Fields = dataclasses.make_dataclass(
        "_Fields", [(key, Any, _default(name)) for key, name in FIELDS.items()], repr=False
    )


class EngineArgs(_Fields):
    """A dataclass with a field for each flag of `firstlight serve`. The values are checked when an engine starts."""

    def __new__(cls: type[Arguments], *_: Any, **settings: Any) -> Arguments:
        for key in settings.keys() - getattr(cls, "__dataclass_fields__", {}).keys():
            lookup(key)  # which raises, with the nearest name
        return super().__new__(cls)

    def __repr__(self) -> str:
        secrets = {name.replace("-", "_") for name, option in OPTIONS.items() if not option.repr}
        shown = (f"{key}={'...' if key in secrets else repr(value)}" for key, value in given(self).items())
        return f"{type(self).__name__}({', '.join(shown)})"

    @staticmethod
    def add_cli_args(parser: Parser, async_args_only: bool = False) -> Parser:
        """Add the engine's flags, but for any that the parser has already."""
        group = parser.add_argument_group("Engine")
        for name in () if async_args_only else _flags().values():
            shorts = [f"-{short}" for short, full in SHORT_FLAGS.items() if full == name and name in OPTIONS]
            kinds: dict[str, dict[str, Any]] = {
                "switch": {"action": argparse.BooleanOptionalAction},
                "list": {"nargs": "+", "metavar": "VALUE"},
                "one": {"type": partial(_typed, name), "metavar": "VALUE"},
            }
            about = OPTIONS[name].metadata["about"].replace("%", "%%") if name in OPTIONS else argparse.SUPPRESS
            with contextlib.suppress(argparse.ArgumentError):
                group.add_argument(f"--{name}", *shorts, default=_default(name), help=about, **kinds[arity(name)])
        return parser

    @classmethod
    def from_cli_args(cls: type[Arguments], args: argparse.Namespace) -> Arguments:
        return cls(**{key: getattr(args, key) for key in _flags() if hasattr(args, key)})


class AsyncEngineArgs(EngineArgs):
    """The same fields, under the name that vLLM gives them for AsyncLLM."""


def given(arguments: EngineArgs) -> dict[str, Any]:
    """The fields that differ from their defaults."""
    return {key: value for key, name in FIELDS.items() if (value := getattr(arguments, key)) != _default(name)}
