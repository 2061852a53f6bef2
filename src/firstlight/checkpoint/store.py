"""Hands out tensors by name and shape, and keeps account of those that nobody asked for."""

import re

from firstlight.checkpoint.tensors import Tensor
from firstlight.console import listing
from firstlight.errors import Cause, StartError
from firstlight.ir.floats import to_float32

FLOATS = ("BF16", "F16", "F32")
# Rope tables are recomputed, and scales for activations and the cache go unused where those stay in 16 bits.
KNOWN_EXTRAS = re.compile(
    r"\.(inv_freq|cos_cached|sin_cached|(input|activation|output|q|k|v|kv|prob)_scale|input_scale_ub|weight_shape"
    r"|(input|output|k|v)_zero_point)$"
)
MISMATCH = "check that config.json and the weights come from the same model, and that every file is there"


class TensorStore:
    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._tensors = tensors
        self._unclaimed = set(tensors)

    def peek(self, name: str) -> Tensor | None:
        return self._tensors.get(name)

    def take(self, name: str, dtypes: tuple[str, ...], *shapes: tuple[int, ...]) -> Tensor:
        """The named tensor, which must have one of the types and one of the shapes."""
        tensor = self._tensors.get(name)
        if tensor is None:
            raise StartError(Cause.CHECKPOINT_CORRUPT, f"The checkpoint has no tensor {name}.", MISMATCH)
        if tensor.dtype not in dtypes:
            message = f"{name} in {tensor.path.name} is {tensor.dtype}, where {' or '.join(dtypes)} is expected."
            fix = "check that config.json has the quantization_config that came with these weights"
            raise StartError(Cause.QUANTIZATION_UNSUPPORTED, message, fix)
        if tensor.shape not in shapes:
            found = f"{name} in {tensor.path.name} has the shape {list(tensor.shape)}"
            raise StartError(Cause.CHECKPOINT_CORRUPT, f"{found}, but config.json implies {list(shapes[0])}.", MISMATCH)
        self._unclaimed.discard(name)
        return tensor

    def dismiss(self, prefix: str) -> None:
        """Accept that the tensors under `prefix`, if there are any, go unused."""
        self._unclaimed -= {name for name in self._unclaimed if name.startswith(prefix)}

    def dismiss_if_zero(self, name: str) -> None:
        if (tensor := self.peek(name)) and tensor.dtype in FLOATS and not to_float32(tensor.read()).any():
            self._unclaimed.discard(name)

    def check_all_explained(self) -> None:
        if surplus := sorted(name for name in self._unclaimed if not KNOWN_EXTRAS.search(name)):
            message = f"The checkpoint has tensors that its config.json does not explain: {listing(surplus, 3)}."
            raise StartError(Cause.CHECKPOINT_CORRUPT, message, MISMATCH)
