"""The SiLU gate, after a product that a vendor's library made."""

import triton
import triton.language as tl
from torch import Tensor

from firstlight.backends.torch.runtime import Runtime
from firstlight.backends.triton.launching import launch

COLUMNS = 1024


@triton.jit
def silu_rows(sums, out, width, COLUMNS: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    gate = tl.load(sums + row * 2 * width + columns, columns < width, 0.0).to(tl.float32)
    up = tl.load(sums + (row * 2 + 1) * width + columns, columns < width, 0.0).to(tl.float32)
    tl.store(out + row * width + columns, (gate * tl.sigmoid(gate) * up).to(out.dtype.element_ty), columns < width)


def silu(runtime: Runtime, sums: Tensor, out: Tensor) -> None:
    rows, width = out.shape
    launch(runtime, silu_rows, (rows, triton.cdiv(width, COLUMNS)), sums.contiguous(), out, width, COLUMNS=COLUMNS)


KERNELS = {"silu": silu}
