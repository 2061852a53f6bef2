"""Settings files: vLLM's YAML, or JSON."""

import json
import re
from pathlib import Path
from typing import Any

from firstlight.config.values import straighten
from firstlight.errors import Cause, StartError

MAX_BYTES = 1 << 20


def _wrong(path: str, problem: str) -> StartError:
    return StartError(
        Cause.BAD_ARGUMENT, f"The settings file {path} {problem}.", "write one `name: value` a line, or JSON"
    )


def _read(path: str) -> str:
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise _wrong(path, f"is larger than {MAX_BYTES >> 20} MiB")
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise StartError(Cause.BAD_ARGUMENT, f"The settings file {path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise StartError(Cause.BAD_ARGUMENT, f"The settings file {path} is not UTF-8.", "save it as UTF-8") from error


def _yaml_entries(path: str, text: str) -> list[tuple[str, Any]]:
    """Plain values stay text, for each setting's parser to read: YAML would make the key 0123 into the number 83."""
    import yaml

    def value_of(node: yaml.Node) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode):
            return [value_of(item) for item in node.value]
        return yaml.SafeLoader("").construct_document(node)

    try:
        root = yaml.compose(text, yaml.SafeLoader)
        if isinstance(root, yaml.MappingNode):
            return [(str(key.value), value_of(value)) for key, value in root.value]
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""  # not the line itself, which may hold a key
        raise _wrong(
            path, f"is not valid YAML or JSON{where}: {getattr(error, 'problem', 'unreadable text')}"
        ) from error
    raise _wrong(path, "holds no settings")


def read_settings_file(path: str) -> list[tuple[str, Any]]:
    text = _read(path).replace("\u00a0", " ").replace("\u3000", " ").replace("\u200b", "").replace("\ufeff", "")
    if re.search(r"(^|[:{,\[-])\s*[“‘]", text, re.MULTILINE):  # curly quotes as delimiters, not inside a value
        text = straighten(text)
    text = re.sub(r"(?m)^[ \t]*(```.*|//.*)$", "", text)  # a chat's code fences, and comments in JSON
    text = re.sub(r"(?m)^\t+", lambda tabs: "  " * len(tabs[0]), text)
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON is YAML, but for tabs
    entries, seen = _yaml_entries(path, text), dict[str, Any]()
    for key, value in entries:
        if seen.setdefault(key.replace("_", "-"), value) != value:
            raise _wrong(path, f"gives {key} twice, with different values")
    return entries
