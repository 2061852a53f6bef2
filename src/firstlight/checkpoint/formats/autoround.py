"""AutoRound: integers in GPTQ's or AWQ's layout, with the bits and groups chosen module by module."""

import re

from firstlight.checkpoint.config import Config
from firstlight.checkpoint.files import Json
from firstlight.checkpoint.formats.awq import Awq
from firstlight.checkpoint.formats.base import Format, checked_pattern, module_matcher, unsupported
from firstlight.checkpoint.formats.gptq import Gptq
from firstlight.checkpoint.store import TensorStore
from firstlight.ir.weights import Matrix

# By the last part of packing_format. Only GPTQ's first layout stores each zero point minus one.
PACKINGS = {"auto_gptq": "gptq", "gptq": "gptq", "auto_round": "gptq_v2", "gptqmodel": "gptq_v2"}
PACKINGS |= {"auto_awq": "gemm", "awq": "gemm"}


def _format(settings: Config) -> Format | None:
    """None for floats."""
    packing = settings.get("packing_format", "auto_round:auto_gptq")
    if settings.get("bits", 4) >= 16:
        return None
    if settings.get("data_type", "int") not in ("int", "int_sym", "int_asym"):
        raise unsupported(f"AutoRound's {settings.values['data_type']}")
    if not (layout := PACKINGS.get(packing.rpartition(":")[2])):
        raise unsupported(f"AutoRound's packing {packing}")
    own = {"bits": settings.get("bits", 4), "group_size": settings.get("group_size", 128), "format": layout}
    return Awq(own) if layout == "gemm" else Gptq(own | {"sym": settings.get("sym", True)})


class AutoRound(Format):
    def __init__(self, settings: Json) -> None:
        super().__init__(settings)
        extra, blocks = Config(settings).section("extra_config"), settings.get("block_name_to_quantize") or []
        self._usual = _format(Config(settings))
        self._named = {name: _format(Config(settings | extra.section(name).values)) for name in extra.values}
        self._patterns = {
            checked_pattern(name): own for name, own in self._named.items() if re.search(r"[*+?^$(|\\[]", name)
        }
        names = blocks.split(",") if isinstance(blocks, str) else [str(name) for name in blocks]
        self._is_in_block = module_matcher(names or ["layers"])

    @property
    def title(self) -> str:
        kinds = (item.title.partition(" ")[2] for item in (self._usual, *self._named.values()) if item)
        return f"AutoRound {', '.join(dict.fromkeys(kinds))}"

    def _format_of(self, module: str) -> Format | None:
        if module in self._named:
            return self._named[module]
        return next((own for pattern, own in self._patterns.items() if pattern.search(module)), self._usual)

    def skips(self, module: str) -> bool:
        return self._format_of(module) is None or not (module in self._named or self._is_in_block(module))

    def declared(self, module: str, outputs: int, inputs: int) -> Matrix:
        own = self._format_of(module)
        assert own
        return own.declared(module, outputs, inputs)

    def matrix(self, store: TensorStore, module: str, outputs: int, inputs: int) -> Matrix | None:
        own = self._format_of(module)
        return own.matrix(store, module, outputs, inputs) if own else None
