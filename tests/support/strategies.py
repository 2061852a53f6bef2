"""What the kernels' property tests draw from."""

import numpy as np
from hypothesis import strategies as st

from firstlight.ir.weights import Encoding

seeds = st.integers(0, 2**32).map(np.random.default_rng)
encodings = st.sampled_from([encoding.value for encoding in Encoding])
endings = st.sampled_from(
    [
        {},
        {"residual": True},
        *({"activation": name, "gated": gated} for name in ("silu", "gelu", "gelu_tanh") for gated in (False, True)),
    ]
)
