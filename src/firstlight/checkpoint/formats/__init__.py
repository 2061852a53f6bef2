"""Quantization formats, one file each."""

from pathlib import Path

from firstlight.checkpoint.files import Json, corrupt, read_json
from firstlight.checkpoint.formats.base import Format, unsupported
from firstlight.checkpoint.formats.fp8 import Fp8
from firstlight.errors import Cause, StartError

FORMATS: dict[str, type[Format]] = {"fp8": Fp8, "fbgemm_fp8": Fp8}
SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}


def _stored_settings(folder: Path, config: Json) -> Json | None:
    for key in ("quantization_config", "compression_config"):
        if settings := config.get(key):
            if not isinstance(settings, dict):
                raise corrupt(folder / "config.json", f"has a {key} that is not an object")
            return settings
    for name, method in SIDE_FILES.items():
        if settings := read_json(folder / name, optional=True):
            return {"quant_method": method} | settings
    return None


def find_format(folder: Path, config: Json, asked: str | None) -> Format | None:
    """The checkpoint's format, or None for plain floats. `asked` is the value of --quantization."""
    settings = _stored_settings(folder, config)
    method = str(settings.get("quant_method")).lower() if settings else None
    if settings and method not in FORMATS:
        raise unsupported(f"{method} quantization")
    if asked and asked != method:
        stored = f"is quantized as {method}" if method else "is not quantized"
        message = f"--quantization is {asked}, but the checkpoint {stored}."
        raise StartError(Cause.QUANTIZATION_UNSUPPORTED, message, "drop --quantization: the checkpoint decides")
    return FORMATS[method](settings) if settings and method else None
