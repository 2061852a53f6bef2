"""Where scripts written for vLLM look for these names."""

from firstlight.config.lora import LoRARequest

__all__ = ["LoRARequest"]
