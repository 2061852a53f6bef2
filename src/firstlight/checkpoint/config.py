"""config.json, in the spellings of both transformers 4 and 5."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, get_args

from firstlight.checkpoint.files import Json
from firstlight.config.values import boolean
from firstlight.errors import Cause, StartError

Value = TypeVar("Value")
KIND_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", dict: "an object"}


def _converted(value: Any, kind: Any) -> Any:
    """Numbers and booleans may be written as text."""
    if type(value) is kind:
        return value
    if get_args(kind) and isinstance(value, list):
        return [_converted(item, get_args(kind)[0]) for item in value]
    if kind is bool:
        return boolean(value)
    if kind in (int, float) and type(value) in (int, float, str) and (kind is float or float(value).is_integer()):
        return kind(float(value))
    raise ValueError(value)


@dataclass(frozen=True)
class Config:
    """Typed access to a config, with errors that name the key. A null counts as absent."""

    values: Json
    origin: str = "config.json"  # what errors call it

    def optional(self, key: str, kind: type[Value]) -> Value | None:
        if self.values.get(key) is None:
            return None
        try:
            value: Value = _converted(self.values[key], kind)
        except (ValueError, OverflowError) as error:
            raise self.invalid(key, f"expected {KIND_NAMES.get(kind, 'a list')}") from error
        return value

    def get(self, key: str, default: Value) -> Value:
        value = self.optional(key, type(default))
        return default if value is None else value

    def count(self, key: str, default: int | None = None) -> int:
        """A size that the model cannot do without."""
        value = self.optional(key, int)
        value = default if value is None else value
        if value is None or not 0 < value < 2**31:
            raise self.invalid(key, "a positive whole number is needed")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.optional(key, float)
        value = default if value is None else value
        if value is None or not 0 < value < 1e30:
            raise self.invalid(key, "a positive number is needed")
        return value

    def section(self, key: str) -> "Config":
        return Config(self.optional(key, dict) or {}, self.origin)

    def invalid(self, key: str, problem: str) -> StartError:
        message = f"{self.origin} has {key} = {self.values.get(key)!r:.80}: {problem}."
        fix = f"restore the model's {self.origin}, or check --hf-overrides"
        return StartError(Cause.CHECKPOINT_CORRUPT, message, fix)

    def unsupported(self, key: str, known: str) -> StartError:
        """For a setting that changes the mathematics. `known` completes "firstlight runs"."""
        message = f"This model has {key} = {self.values.get(key)!r:.80}, and firstlight runs {known}."
        return StartError(Cause.ARCHITECTURE_UNSUPPORTED, message, "choose a model without that setting")

    def require(self, key: str, *allowed: object) -> None:
        """Refuse any other value of a setting, by name."""
        if self.values.get(key) not in (None, *allowed):
            known = " or ".join(map(repr, allowed))
            raise self.unsupported(key, f"this family only with {known}" if allowed else "this family only without it")

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        missing = {key: value for key, value in defaults.items() if self.values.get(key) is None}
        return Config(self.values | missing, self.origin)

    @property
    def dtype(self) -> str | None:
        own = self.optional("dtype", str) or self.optional("torch_dtype", str)
        return own or (self.section("text_config").dtype if self.values.get("text_config") else None)

    @property
    def text(self) -> "Config":
        """The language model's settings. What the top level says of tying and rope wins, as overrides go there."""
        outer = {key: self.values.get(key) for key in ("tie_word_embeddings", "rope_scaling", "rope_theta")}
        inner = self.section("text_config").values
        given = {key: value for key, value in outer.items() if value is not None}
        return Config(inner | given, self.origin) if inner else self

    @property
    def rope(self) -> "Config":
        """Rope's settings in one place. `rope_scaling` wins over `rope_parameters`, as it does in transformers."""
        newer, older = self.section("rope_parameters").values, self.section("rope_scaling").values
        theta = older.get("rope_theta") or self.values.get("rope_theta") or newer.get("rope_theta")
        chosen = older or newer
        kind = chosen.get("rope_type") or chosen.get("type") or "default"
        return Config(chosen | {"rope_type": kind, "rope_theta": chosen.get("rope_theta") or theta}, self.origin)


def with_overrides(values: Json, overrides: Json) -> Json:
    """Apply --hf-overrides. Sections merge key by key, so an override of rope keeps the model's base."""
    merged: dict[str, Any] = dict(values)
    for key, value in overrides.items():
        both_sections = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = with_overrides(merged[key], value) if both_sections else value
    # An override in the newer spelling must not lose to the file's older one.
    if "rope_theta" in overrides and isinstance(merged.get("rope_parameters"), dict):
        merged["rope_parameters"] = merged["rope_parameters"] | {"rope_theta": overrides["rope_theta"]}
    if "rope_parameters" in overrides and "rope_scaling" not in overrides:
        merged.pop("rope_scaling", None)
    return merged
