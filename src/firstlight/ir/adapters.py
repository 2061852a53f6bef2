"""LoRA adapters, as the engine and the kernels see them."""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Adapter:
    name: str
    path: str  # as the user gave it
    key: bytes  # a hash of its weights, which two names may share
