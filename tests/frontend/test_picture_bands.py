import numpy as np
import pytest

from firstlight import LLM
from firstlight.frontend.pictures import decoding
from support.pictures import encoded, noise


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "I;16"])
def test_a_large_picture_resized_in_bands_has_the_same_pixels(seeing, monkeypatch, mode):
    vision, image = LLM(seeing)._intake._model.tower.vision, noise(533, 701)
    if mode == "RGBA":
        image.putalpha(noise(533, 701, 1).convert("L"))
    file = encoded(
        image.convert("L").convert("I").point(lambda grey: grey * 200).convert(mode)
        if mode == "I;16"
        else image.convert(mode)
    )
    whole = decoding.decode(file, vision, 999)
    monkeypatch.setattr(decoding, "QUICK_PIXELS", 0)
    np.testing.assert_array_equal(decoding.decode(file, vision, 999).pixels, whole.pixels)
    assert whole.pixels.std() > 10
