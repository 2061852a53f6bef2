"""vLLM's command line, into Settings."""

import argparse
from typing import Any

from firstlight.config import values
from firstlight.config.resolve import OPTIONS, flag, resolve
from firstlight.config.settings import Settings


def parse_command_line(program: str, arguments: list[str]) -> Settings:
    parser = argparse.ArgumentParser(program, argument_default=argparse.SUPPRESS)
    parser.add_argument("model_tag", nargs="?", metavar="MODEL")
    for name, option in OPTIONS.items():
        names, parse = filter(None, [flag(name), option.metadata["short"]]), option.metadata["parse"]
        action = argparse.BooleanOptionalAction if parse is values.boolean else "store"
        extra: dict[str, Any] = {"nargs": "+"} if parse is values.texts else {}
        parser.add_argument(*names, action=action, help=option.metadata["about"], **extra)
    given = vars(parser.parse_args(arguments))
    given.setdefault("model", given.pop("model_tag", None))
    return resolve(given)
