"""Pictures as people send them, into upright RGB pixels of a size that the vision tower takes."""

import hashlib
import io
import math

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from firstlight.config import limits
from firstlight.errors import RequestError
from firstlight.frontend.pictures.fetching import from_data, refusal
from firstlight.ir.batch import Picture
from firstlight.models.layers.vision_spec import Vision

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
QUICK_PIXELS = 16_000_000  # larger ones take hundreds of megabytes on the way, so they go one at a time
BAND = 256  # rows


class _LargeError(Exception):
    pass


def fitted_size(height: int, width: int, vision: Vision) -> tuple[int, int]:
    """Rows and columns of tokens: the nearest, unless that leaves the limits on pixels."""
    side = vision.token_side
    rows, columns = round(height / side), round(width / side)
    if rows * columns * side**2 > vision.max_pixels:
        shrink = math.sqrt(height * width / vision.max_pixels)
        return max(1, math.floor(height / shrink / side)), max(1, math.floor(width / shrink / side))
    if rows * columns * side**2 < vision.min_pixels:
        grow = math.sqrt(vision.min_pixels / (height * width))
        return math.ceil(height * grow / side), math.ceil(width * grow / side)
    return rows, columns


def _opened(source: object) -> Image.Image:
    if isinstance(source, bytes):
        return Image.open(io.BytesIO(source), formats=FORMATS)
    if isinstance(source, np.ndarray) and source.dtype == np.uint8:
        return Image.fromarray(source)
    if isinstance(source, Image.Image):
        return source
    raise refusal("must be an address, a file's bytes, a PIL image or an array of uint8")


def _as_rgb(band: Image.Image) -> Image.Image:
    """Transparent parts become white. An animation gives its first frame."""
    if band.mode.startswith("I"):  # Pillow would clip 16-bit grey, not scale it
        band = Image.fromarray((np.asarray(band).clip(0, 65535) >> 8).astype(np.uint8))
    if band.has_transparency_data:
        band = Image.alpha_composite(Image.new("RGBA", band.size, "white"), band.convert("RGBA"))
    return band.convert("RGB")


def _resized(image: Image.Image, width: int, height: int) -> Image.Image:
    """Pillow resizes the width first, so doing that in bands gives the same pixels without whole copies."""
    if image.width * image.height <= QUICK_PIXELS:
        return _as_rgb(image).resize((width, height), Image.Resampling.BICUBIC)
    narrow = Image.new("RGB", (width, image.height))
    for top in range(0, image.height, BAND):
        band = _as_rgb(image.crop((0, top, image.width, min(top + BAND, image.height))))
        narrow.paste(band.resize((width, band.height), Image.Resampling.BICUBIC), (0, top))
    return narrow.resize((width, height), Image.Resampling.BICUBIC)


def _decode(source: object, vision: Vision, most_tokens: int, quick: bool) -> Picture:
    image = _opened(source)
    size = f"of {image.width:,} by {image.height:,} pixels"
    if not 0 < image.width * image.height <= limits.PICTURE_PIXELS:
        raise refusal(f"{size} is outside the limit of {limits.PICTURE_PIXELS:,} pixels")
    if max(image.size) > limits.PICTURE_ASPECT * min(image.size):
        raise refusal(f"{size} is more than {limits.PICTURE_ASPECT} times as long as it is wide")
    if (tokens := math.prod(fitted_size(image.height, image.width, vision))) > most_tokens:
        raise refusal(
            f"{size} takes {tokens:,} tokens, and the context has room for {most_tokens:,}. Send a smaller one"
        )
    if quick and image.width * image.height > QUICK_PIXELS:
        raise _LargeError
    image = image.copy() if image is source else image
    ImageOps.exif_transpose(image, in_place=True)
    rows, columns = fitted_size(image.height, image.width, vision)
    pixels = np.asarray(_resized(image, columns * vision.token_side, rows * vision.token_side))
    return Picture(hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).digest(), pixels, rows, columns)


def decode(source: object, vision: Vision, most_tokens: int, quick: bool = False) -> Picture:
    try:
        return _decode(from_data(source) if isinstance(source, str) else source, vision, most_tokens, quick)
    except (RequestError, _LargeError, MemoryError):
        raise
    except UnidentifiedImageError as error:
        raise refusal(f"is not one of these: {', '.join(FORMATS)}") from error
    except Exception as error:  # Pillow raises all sorts on a damaged file
        raise refusal(f"cannot be read: {error!s:.200}") from error


class Decoder:
    """The sandbox's service."""

    def __init__(self) -> None:
        Image.init()  # once, for all the workers

    def decode(self, source: object, vision: Vision, most_tokens: int, quick: bool) -> Picture | RequestError | None:
        """None if the picture is too large to be `quick`."""
        try:
            return decode(source, vision, most_tokens, quick)
        except RequestError as error:
            return error
        except _LargeError:
            return None
