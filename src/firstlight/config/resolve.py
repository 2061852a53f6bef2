"""Named values from flags, files, keywords and variables, into Settings."""

import dataclasses
import difflib
import os
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from firstlight.config import values
from firstlight.config.adapting import JSON_FLAGS, adapt
from firstlight.config.compatibility import (
    FOREIGN_FLAGS,
    HONOURED_VARIABLES,
    OLD_SWITCHES,
    RENAMED_FLAGS,
    VARIABLE_ROWS,
)
from firstlight.config.files import read_settings_file
from firstlight.config.names import OPTIONS, lookup
from firstlight.config.settings import Settings
from firstlight.errors import Cause, StartError

LORA_FLAGS = ("max-loras", "max-lora-rank", "max-cpu-loras", "lora-target-modules")


def parse_value(name: str, parse: values.Parser, value: Any, label: str | None = None) -> Any:
    try:
        return parse(value)
    except ValueError as error:
        shown = "" if name in OPTIONS and not OPTIONS[name].repr else f", not {value!r:.120}"
        raise StartError(Cause.BAD_ARGUMENT, f"{label or f'--{name}'} must be {error}{shown}.") from error


def _set_inside(named: dict[str, Any], name: str, path: list[str], value: Any) -> None:
    section = named[name] = dict(parse_value(name, values.json_object, named.get(name) or {}))
    for key in path[:-1]:
        section[key] = dict(section[key]) if isinstance(section.get(key), dict) else {}
        section = section[key]
    if (key := path[-1]).endswith("+"):  # adds items to a list
        earlier = section.get(key[:-1])
        section[key[:-1]] = [*(earlier if isinstance(earlier, list) else []), *str(value).split(",")]
    else:
        section[key] = values.dotted(value)


def canonical(given: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """One value for each setting, under today's name. Of two for one setting the later wins, as in vLLM."""
    named: dict[str, Any] = {}
    for spelling, value in given:
        head, *path = spelling.split(".")
        name, negated = lookup(head)
        if value is None:
            continue
        if negated:
            value = not parse_value(name, values.boolean, value)
        if name in OLD_SWITCHES:
            target, when_on, when_off = OLD_SWITCHES[name]
            name, value = target, when_on if parse_value(name, values.boolean, value) else when_off
        name, *path = [*RENAMED_FLAGS.get(name, name).split("."), *path]
        if path and (name not in FOREIGN_FLAGS or name in JSON_FLAGS):
            _set_inside(named, name, path, value)
        elif name == "lora-modules" and isinstance(named.get(name), list) and isinstance(value, list):
            named[name] += value  # so that a repeated flag loses no adapter
        elif value is not None:
            named[name] = value
    return named


def _variables(environment: Mapping[str, str]) -> tuple[dict[str, Any], list[str]]:
    """The settings that variables give, and the names of those without effect."""
    parsed, idle = {}, []
    for variable, value in sorted(environment.items()):
        if not variable.startswith("VLLM_") or not value.strip():
            continue
        if name := HONOURED_VARIABLES.get(variable):
            parsed[name] = parse_value(name, OPTIONS[name].metadata["parse"], value.strip(), variable)
            continue
        treatment, reason, _ = next(
            row for row in VARIABLE_ROWS if any(fnmatchcase(variable, pattern) for pattern in row[2].split())
        )
        if treatment == "refused" and value.strip().lower() not in ("0", "false"):
            raise StartError(
                Cause.BAD_ARGUMENT, f"{variable} is set, and is not supported. {reason}", f"unset {variable}"
            )
        close = difflib.get_close_matches(variable, HONOURED_VARIABLES, 1, 0.9)
        idle.append(f"{variable} (did you mean {close[0]}?)" if close else variable)
    return parsed, idle


def _check_foreign(name: str, value: Any) -> None:
    flag = FOREIGN_FLAGS[name]
    if flag.treatment == "refused" and not parse_value(name, flag.asks_for_nothing, value):
        shown = f" {value!s:.60}" if flag.accepted else ""
        raise StartError(Cause.BAD_ARGUMENT, f"--{name}{shown} is not supported. {flag.reason}", f"drop --{name}")


def _is_unset(name: str, value: Any) -> bool:
    """vLLM reads the word None as no value. For a parser, it means that replies are not parsed."""
    is_optional = name in JSON_FLAGS or (name in OPTIONS and OPTIONS[name].default is None)
    return is_optional and value == "None" and not name.endswith("-parser")


def _with_lora(settings: Settings) -> Settings:
    """Naming an adapter enables them."""
    if settings.lora_modules and not settings.enable_lora and "enable-lora" in settings.given:
        raise StartError(Cause.BAD_ARGUMENT, "--lora-modules needs adapters to be enabled.", "pass --enable-lora")
    if not (settings.enable_lora or settings.lora_modules):
        idle = (f"--{name} (without --enable-lora)" for name in LORA_FLAGS if name in settings.given)
        return dataclasses.replace(settings, without_effect=(*settings.without_effect, *idle))
    if taken := [item.name for item in settings.lora_modules if item.name in settings.model_names]:
        message = f"--lora-modules calls an adapter {taken[0]!r:.200}, which is the model's own name."
        raise StartError(Cause.BAD_ARGUMENT, message, "give the adapter another name")
    if "max-loras" in settings.given and settings.max_loras > (settings.max_cpu_loras or settings.max_loras):
        message = f"--max-cpu-loras is {settings.max_cpu_loras}, below --max-loras."
        raise StartError(Cause.BAD_ARGUMENT, message, f"pass --max-cpu-loras {settings.max_loras} or more")
    return dataclasses.replace(settings, enable_lora=True)


def resolve(given: Mapping[str, Any] | list[tuple[str, Any]], needs_model: bool = True) -> Settings:
    """`given` wins over the settings file that it may name, and that over the environment."""
    named = canonical(given.items() if isinstance(given, Mapping) else given)
    if "config" in named:
        path = parse_value("config", values.text, named.pop("config"))
        named = canonical(read_settings_file(path)) | named
        if "config" in named:
            raise StartError(Cause.BAD_ARGUMENT, f"{path} names another settings file.", "merge the two files")
    parsed, idle = _variables(os.environ)
    named = {name: value for name, value in named.items() if not _is_unset(name, value)}
    named |= {name: dict(parse_value(name, values.json_object, named[name])) for name in JSON_FLAGS if name in named}
    notices = adapt(named)
    for name, value in named.items():
        if name in OPTIONS:
            parsed[name] = parse_value(name, OPTIONS[name].metadata["parse"], value)
        else:
            _check_foreign(name, value)
            idle.append(f"--{name}")
    if needs_model and not parsed.get("model"):
        fix = (
            "put a checkpoint's folder or a hub id right after the command, such as `firstlight serve Qwen/Qwen3-0.6B`"
        )
        raise StartError(Cause.BAD_ARGUMENT, "No model was named.", fix)
    fields = {name.replace("-", "_"): value for name, value in parsed.items()}
    return _with_lora(Settings(**fields, given=frozenset(parsed), without_effect=tuple(idle), notices=tuple(notices)))
