import numpy as np
import pytest

from firstlight.ir import floats


@pytest.mark.parametrize(("ours", "theirs"), [(floats.FLOAT8, "float8_e4m3fn"), (floats.FLOAT8_E8M0, "float8_e8m0fnu")])
def test_every_byte_reads_as_in_pytorch(ours, theirs):
    import torch

    codes = np.arange(256, dtype=np.uint8)
    np.testing.assert_array_equal(
        codes.view(ours).astype(np.float32), torch.tensor(codes).view(getattr(torch, theirs)).float()
    )


@pytest.mark.filterwarnings("ignore:invalid value")  # the NaNs
def test_bfloat16_rounds_as_in_pytorch():
    import torch

    high = np.arange(2**16, dtype=np.uint32)[:, None] << 16
    values = (high + np.array([0, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)).view(np.float32)
    np.testing.assert_array_equal(
        values.astype(floats.BFLOAT16).astype(np.float32), torch.tensor(values).bfloat16().float()
    )
