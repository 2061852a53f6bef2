"""How callers and flags name LoRA adapters."""

import os
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from firstlight.config.values import json_or_text, text
from firstlight.errors import RequestError

USUAL_RANK, MAX_RANK = 16, 512
MODULE_KEYS = {"name", "path", "base_model_name", "is_3d_lora_weight"}
EXPECTED_MODULES = """NAME=PATH for each adapter, or an object such as '{"name": "sql", "path": "adapters/sql"}'"""


@dataclass(unsafe_hash=True)
class LoRARequest:
    """Asks for an adapter that PEFT saved. `lora_path` is its folder or its hub id.

    It is read at its first use, and again with `load_inplace`. As in vLLM, requests with one name are equal.
    """

    lora_name: str
    lora_int_id: int = field(compare=False)
    lora_path: str = field(default="", compare=False)
    base_model_name: str | None = field(default=None, compare=False)
    load_inplace: bool = field(default=False, compare=False)
    is_3d_lora_weight: bool = field(default=False, compare=False)  # about routed experts, whose adapters are refused

    def __post_init__(self) -> None:
        if not isinstance(self.lora_int_id, Integral) or self.lora_int_id < 1:
            raise RequestError(f"lora_int_id must be 1 or more, not {self.lora_int_id!r:.60}.", "lora_request")
        if not isinstance(self.lora_name, str) or not self.lora_name.isprintable():
            raise RequestError("lora_name must be text on one line.", "lora_name")
        if not isinstance(self.lora_path, (str, os.PathLike)) or not self.lora_path or "\0" in str(self.lora_path):
            raise RequestError("lora_path must be an adapter's folder or hub id.", "lora_path")
        self.lora_path = os.fspath(self.lora_path)

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def path(self) -> str:
        return self.lora_path


@dataclass(frozen=True)
class LoraLimits:
    count: int  # of adapters in one step
    rank: int
    kept: int  # adapters whose weights stay in the host's memory
    targets: tuple[str, ...] = ()  # the endings of the modules that take adapters; empty for all


def _module(item: Any, number: int) -> LoRARequest:
    fields = json_or_text(item) if str(item).lstrip().startswith("{") else item
    if isinstance(fields, str):
        fields = dict(zip(("name", "path"), fields.split("=", 1), strict=False))
    if not isinstance(fields, dict) or not {"name", "path"} <= fields.keys() <= MODULE_KEYS:
        raise ValueError(EXPECTED_MODULES)
    try:
        base = text(fields["base_model_name"]) if fields.get("base_model_name") else None
        return LoRARequest(text(fields["name"]), number, text(fields["path"]), base)
    except ValueError as error:
        raise ValueError(EXPECTED_MODULES) from error


def lora_modules(value: Any) -> tuple[LoRARequest, ...]:
    """Each is NAME=PATH or an object. One value may also be a JSON list of them."""
    given = value if isinstance(value, (list, tuple)) else [value]
    parsed = (json_or_text(item) if str(item).lstrip().startswith("[") else item for item in given if item != "")
    items = [item for own in parsed for item in (own if isinstance(own, list) else [own])]
    modules = tuple(_module(item, number) for number, item in enumerate(items, 1))
    if len(set(modules)) < len(modules):
        raise ValueError("adapters with a different name each")
    return modules
