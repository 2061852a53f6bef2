"""The helpers that scripts written for vLLM import."""

import uuid

from firstlight.offline.argument_parser import FlexibleArgumentParser

__all__ = ["FlexibleArgumentParser", "random_uuid"]


def random_uuid() -> str:
    return uuid.uuid4().hex
