"""NVIDIA ModelOpt's FP8, described in config.json or in hf_quant_config.json."""

from firstlight.checkpoint.files import Json
from firstlight.checkpoint.formats.base import unsupported
from firstlight.checkpoint.formats.fp8 import Fp8

ALGORITHMS = {"FP8": "per tensor", "FP8_PER_CHANNEL_PER_TOKEN": "per channel", "FP8_PB_WO": "in 128x128 blocks"}


class ModelOpt(Fp8):
    def __init__(self, settings: Json) -> None:
        inner = settings.get("quantization")
        settings = settings | inner if isinstance(inner, dict) else settings
        self._algorithm = str(settings.get("quant_algo")).upper()
        if self._algorithm not in ALGORITHMS:
            raise unsupported(f"ModelOpt's {self._algorithm}")
        super().__init__(settings | {"weight_block_size": [128, 128] if self._algorithm == "FP8_PB_WO" else None})

    @property
    def title(self) -> str:
        return f"ModelOpt FP8 {ALGORITHMS[self._algorithm]}"
