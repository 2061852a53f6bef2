"""The parser that vLLM's scripts build their command lines on."""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

from firstlight.config import values
from firstlight.config.files import read_settings_file
from firstlight.errors import StartError

_LONG_FLAG = re.compile(r"(--[\w-]+)((?:\.[\w-]+)*)(?:=(.*))?", re.DOTALL)


class FlexibleArgumentParser(argparse.ArgumentParser):
    """It also takes underscores for dashes, `--flag.key VALUE` for one key of a JSON value, and `--config FILE`."""

    def __init__(self, *arguments: Any, add_json_tip: bool = True, **options: Any) -> None:
        super().__init__(*arguments, **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        words = iter(sys.argv[1:] if args is None else args)
        from_file: list[str] = []
        plain: list[str] = []
        objects: dict[str, dict[str, Any]] = {}
        for word in words:
            if word == "--" or not (match := _LONG_FLAG.fullmatch(word)):
                plain += [word, *words] if word == "--" else [word]
                continue
            flag, path, value = self._spelled(match[1]), match[2].split(".")[1:], match[3]
            is_file = flag == "--config" and flag not in self._option_string_actions
            if not (path or is_file):
                plain.append(flag if value is None else f"{flag}={value}")
            elif (value := next(words, None) if value is None else value) is None:
                self.error(f"{word} needs a value")
            elif is_file:
                from_file += self._file_words(value)
            else:
                section = objects.setdefault(flag, {})
                for key in path[:-1]:
                    section = section.setdefault(key, {})
                section[path[-1]] = values.dotted(value)
        dotted = [f"{flag}={json.dumps(content)}" for flag, content in objects.items()]
        # Later flags win, so the file's go first. They follow any positional word, which a list would swallow.
        start = next((place for place, word in enumerate(plain) if word.startswith("-")), len(plain))
        return super().parse_known_args([*plain[:start], *from_file, *dotted, *plain[start:]], namespace)

    def _spelled(self, flag: str) -> str:
        dashed = flag.replace("_", "-")
        known = (option for option in self._option_string_actions if option.replace("_", "-") == dashed)
        return flag if flag in self._option_string_actions else next(known, dashed)

    def _file_words(self, path: str) -> Iterator[str]:
        try:
            entries = read_settings_file(path)
        except StartError as error:
            self.error(error.message)
        for key, value in entries:
            flag = self._spelled(f"--{key.lstrip('-')}")
            action = self._option_string_actions.get(flag)
            if action and action.nargs == 0 and (is_on := values.BOOLEANS.get(str(value).lower())) is not None:
                yield from {flag if is_on else f"--no-{flag[2:]}"}.intersection(action.option_strings)
            elif isinstance(value, list) and action and action.nargs:
                yield from (flag, *map(str, value))
            elif value is not None:
                yield f"{flag}={value if isinstance(value, str) else json.dumps(value)}"

    def check_port(self, word: str) -> int:
        if not word.isdecimal() or int(word) > 65535:
            raise argparse.ArgumentTypeError("a port is a whole number up to 65535")
        return int(word)
