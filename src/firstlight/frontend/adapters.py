"""The adapters that requests may ask for. Safe on any thread."""

from firstlight.config.lora import LoRARequest
from firstlight.errors import RequestError
from firstlight.ir.adapters import Adapter


class Adapters:
    def __init__(self) -> None:
        self.named: dict[str, Adapter] = {}

    def resolve(self, request: LoRARequest | None) -> Adapter | None:
        """The adapter for a prompt. It may read files or download them, so keep it off an event loop."""
        if request is None:
            return None
        raise RequestError("firstlight has no LoRA support: merge the adapter into the checkpoint.", "lora_request")
