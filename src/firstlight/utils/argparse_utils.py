"""Where scripts written for vLLM look for these names."""

from firstlight.offline.argument_parser import FlexibleArgumentParser

__all__ = ["FlexibleArgumentParser"]
