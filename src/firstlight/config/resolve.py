"""Named values, from any source, into Settings."""

from dataclasses import fields
from typing import Any

from firstlight.config.settings import Settings
from firstlight.errors import Cause, StartError

OPTIONS = {item.name: item for item in fields(Settings)}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def resolve(given: dict[str, Any]) -> Settings:
    parsed = {}
    for name, value in given.items():
        if name not in OPTIONS:
            raise StartError(Cause.BAD_ARGUMENT, f"There is no setting {flag(name)}.")
        if value is not None:
            try:
                parsed[name] = OPTIONS[name].metadata["parse"](value)
            except ValueError as error:
                raise StartError(Cause.BAD_ARGUMENT, f"{flag(name)} must be {error}, not {value!r}.") from error
    if not parsed.get("model"):
        raise StartError(Cause.BAD_ARGUMENT, "No model was named.", "pass a checkpoint's folder, or a hub id")
    return Settings(**parsed)
