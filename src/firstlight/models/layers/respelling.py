"""For a checkpoint that names its tensors otherwise than transformers' modules do."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from firstlight.models.layers.builder import Module


@dataclass(frozen=True)
class Respelled(Module):
    """`endings` maps the last one or two names of a path, as it is built up, to what the checkpoint has there."""

    endings: Mapping[str, str] = field(default_factory=dict)
    original: str = ""  # the path without them, where that differs

    @property
    def torch_path(self) -> str:
        return self.original or self.path

    def __getitem__(self, name: int | str) -> Module:
        names = super().__getitem__(name).path.split(".")
        original = f"{self.torch_path}.{name}" if self.torch_path else str(name)
        for count in (2, 1):
            if spelled := self.endings.get(".".join(names[-count:])):
                return Respelled(self.builder, ".".join([*names[:-count], spelled]), self.endings, original)
        return Respelled(self.builder, ".".join(names), self.endings, original)
