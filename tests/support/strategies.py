"""What the kernels' property tests draw from."""

import numpy as np
from hypothesis import strategies as st

from firstlight.checkpoint.gguf.types import TYPES
from firstlight.ir.blocks import integer_scheme, nvfp4

seeds = st.integers(0, 2**32).map(np.random.default_rng)
SCHEMES = [*dict.fromkeys(kind.blocks.scheme for kind in TYPES.values() if kind.blocks), nvfp4(4096)]
SCHEMES += [integer_scheme(2, 64, True), integer_scheme(3, 24, False)]
PLAIN_ENCODINGS = ["float", "fp8", "int8", "int4"]
encodings = st.sampled_from(PLAIN_ENCODINGS) | st.sampled_from([item.to_json() for item in SCHEMES])
endings = st.sampled_from(
    [
        {},
        {"residual": True},
        *({"activation": name, "gated": gated} for name in ("silu", "gelu", "gelu_tanh") for gated in (False, True)),
    ]
)
