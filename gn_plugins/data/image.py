"""Decodes an image file to the picture that a viewer shows."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from ..errors import UnreadableFile

# Pillow refuses images above twice its warning size.
MAX_PIXELS = 2 * (Image.MAX_IMAGE_PIXELS or 0)
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "JPEG2000", "AVIF")
QUARTER_TURNS = (5, 6, 7, 8)


def read_image(path: str | Path, size: tuple[int, int] | None = None) -> np.ndarray:
    """RGB uint8 (H, W, 3), upright unless the annotated ``size`` (H, W) fits only the stored pixels."""
    with _opened(path) as image:
        image.load()
        upright = ImageOps.exif_transpose(image) if _orientation(image) != 1 else image
        picture = image if size is not None and upright.size != size[::-1] else upright
        if size is not None and picture.size != size[::-1]:
            raise UnreadableFile(path, size_mismatch(upright.size, size[::-1]))
        return _rgb(picture)


def inspect_image(path: str | Path) -> tuple[int, int, int]:
    """Stored width, height and EXIF orientation, after decoding the whole file."""
    with _opened(path) as image:
        width, height = image.size
        image.draft(None, (1, 1))  # JPEG still reads every byte, but faster.
        image.load()
        return width, height, _orientation(image)


def size_mismatch(actual: tuple[int, ...], recorded: tuple[int, ...]) -> str:
    return f"the image is {actual[0]}x{actual[1]} but is recorded as {recorded[0]}x{recorded[1]}"


@contextmanager
def _opened(path: str | Path) -> Iterator[Image.Image]:
    Image.init()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            image = Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN])
        with image:
            yield image
    except FileNotFoundError:
        raise UnreadableFile(path, "no such file") from None
    except UnidentifiedImageError:
        raise UnreadableFile(path, "not an image in a known format") from None
    except Image.DecompressionBombError:
        raise UnreadableFile(path, f"more than the limit of {MAX_PIXELS:,} pixels") from None
    except UnreadableFile:
        raise
    except (OSError, SyntaxError, ValueError) as error:
        raise UnreadableFile(path, f"cannot be decoded: {error}") from None


def _orientation(image: Image.Image) -> int:
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(orientation) if orientation in range(2, 9) else 1


def _rgb(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):
        # Pillow would clip 16-bit and floating-point grey to white or black.
        scale = 255 if image.mode == "F" else 1 / 257
        grey = (np.asarray(image, np.float32) * scale).round()
        if not 0 <= grey.min() <= grey.max() <= 255:
            raise ValueError("its values fit neither 16 bits nor 0 to 1; convert it to 8 or 16 bits")
        image = Image.fromarray(grey.astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image.convert("RGB"))
