"""How a caller names a LoRA adapter."""

import os
from dataclasses import dataclass, field
from numbers import Integral

from firstlight.errors import RequestError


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
        if not isinstance(self.lora_path, (str, os.PathLike)) or not self.lora_path:
            raise RequestError("lora_path must be an adapter's folder or hub id.", "lora_request")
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
