import numpy as np
import pytest

from firstlight.ir import floats


@pytest.mark.parametrize(
    ("ours", "theirs"), [(floats.FLOAT8, "float8_e4m3fn"), (floats.POWER_OF_TWO, "float8_e8m0fnu")]
)
def test_every_byte_reads_as_in_pytorch(ours, theirs):
    import torch

    codes = np.arange(256, dtype=np.uint8)
    np.testing.assert_array_equal(
        floats.to_float32(codes.view(ours)), torch.tensor(codes).view(getattr(torch, theirs)).float()
    )


def test_bfloat16_rounds_as_in_pytorch():
    import torch

    high = np.arange(2**16, dtype=np.uint32)[:, None] << 16
    values = (high + np.array([0, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)).view(np.float32)
    np.testing.assert_array_equal(
        floats.to_float32(floats.to_bfloat16(values)), torch.tensor(values).bfloat16().float()
    )
