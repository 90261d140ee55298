"""Decodes an image file to the picture that a viewer shows."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
import pillow_avif  # noqa: F401 - Importing it registers the format.
import pillow_heif
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from ..errors import UnreadableFile
from .value_range import to_bytes

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)

Readable = str | Path | Image.Image

# Pillow refuses images above twice its warning size.
MAX_PIXELS = 2 * (Image.MAX_IMAGE_PIXELS or 0)
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "JPEG2000", "AVIF", "HEIF")
QUARTER_TURNS = (5, 6, 7, 8)
_BILINEAR = Image.Resampling.BILINEAR  # As in detectron2.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_INVERSES = {6: 8, 8: 6}  # Each other turn undoes itself.


def read_picture(
    path: Readable, size: tuple[int, int] | None = None, value_range: Sequence[float] = ()
) -> Image.Image:
    """RGB, and upright unless the annotated ``size`` (H, W) fits only the stored pixels.

    ``value_range`` is what black and white are in a 16-bit or floating-point image.
    """
    return read_resized(path, size, value_range, lambda *own: own)[0]


def read_resized(
    path: Readable,
    size: tuple[int, int] | None,
    value_range: Sequence[float],
    new_size: Callable[[int, int], tuple[int, int]],
) -> tuple[Image.Image, tuple[int, int]]:
    """The picture at ``new_size(height, width)``, and that height and width. It is turned after that."""
    with _opened(path) as image:
        deep = _deep_colour(image, path)  # Decoding hides the depth, and _layout may decode a PNG.
        stored, orientation = _layout(image)
        picture = _rgb(image, np.asarray(image) if _is_deep_grey(image) else deep, value_range)
        if image.format == "TIFF" and orientation > 1:  # Its decoders have turned it already.
            picture = picture.transpose(_TURNS[_INVERSES.get(orientation, orientation)])
        upright = stored[::-1] if orientation in QUARTER_TURNS else stored
        if size not in (None, upright, stored):
            raise UnreadableFile(path, size_mismatch(upright[::-1], (size or stored)[::-1]))
        if size not in (None, upright):
            upright, orientation = stored, 1
        wanted = new_size(*upright)
        if wanted != upright:
            picture = picture.resize(
                wanted if orientation in QUARTER_TURNS else wanted[::-1], _BILINEAR
            )
        return picture.transpose(_TURNS[orientation]) if orientation > 1 else picture, upright


def read_deep_values(path: Readable) -> np.ndarray | None:
    """The values of a 16-bit or floating-point image, without any alpha. Other images are not decoded."""
    with _opened(path) as image:
        values = np.asarray(image) if _is_deep_grey(image) else _deep_colour(image, path)
        return values if values is None or values.ndim == 2 else values[..., :3]


def read_thumbnail(path: Readable, side: int) -> np.ndarray:
    """The grey values of the image as it is stored, averaged down to a square."""
    with _opened(path) as image:
        image.draft(None, (4 * side, 4 * side))
        grey = image if _is_deep_grey(image) else image.convert("L")
        return np.nan_to_num(
            np.asarray(grey.convert("F").resize((side, side), Image.Resampling.BOX))
        )


def shown_size(path: Readable) -> tuple[int, int]:
    """The upright width and height, from the file's header."""
    with _opened(path) as image:
        # Pillow would decode a PNG to look for EXIF data after its pixels.
        if image.format == "PNG" and "exif" not in image.info:
            return image.size
        stored, orientation = _layout(image)
        return stored if orientation in QUARTER_TURNS else stored[::-1]


def inspect_image(path: Readable) -> tuple[int, int, int]:
    """Stored width, height and EXIF orientation, after decoding the whole file."""
    with _opened(path) as image:
        (height, width), orientation = _layout(image)
        image.draft(None, (1, 1))  # JPEG still reads every byte, but faster.
        image.load()
        return width, height, orientation


def size_mismatch(actual: tuple[int, ...], recorded: tuple[int, ...]) -> str:
    return f"the image is {actual[0]}x{actual[1]} but is recorded as {recorded[0]}x{recorded[1]}"


@contextmanager
def _opened(path: Readable) -> Iterator[Image.Image]:
    if isinstance(path, Image.Image):
        yield path
        return
    Image.init()
    try:
        # Given a name, Pillow maps an uncompressed TIFF into memory, and scrambles a turned one.
        with Path(path).open("rb") as file:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", Image.DecompressionBombWarning)
                image = Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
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
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, cv2.error) as error:
        raise UnreadableFile(path, f"cannot be decoded: {error}") from None


def _layout(image: Image.Image) -> tuple[tuple[int, int], int]:
    """Returns the stored height and width and the EXIF orientation. Call it before decoding.

    Only an image that comes straight from a file has an orientation. Pillow also copies the tag to
    every image that is made from one, even by turning it upright.
    """
    size = image.height, image.width
    if not isinstance(image, ImageFile.ImageFile):
        return size, 1
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    if image.format == "TIFF" and orientation in QUARTER_TURNS:  # Pillow gives its upright size.
        size = size[::-1]
    return size, int(orientation) if orientation in _TURNS else 1


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _deep_colour(image: Image.Image, path: Readable) -> np.ndarray | None:
    if isinstance(path, Image.Image) or image.format not in ("PNG", "TIFF") or _is_deep_grey(image):
        return None
    if ";16" not in str(getattr(image, "tile", ())[:1]):
        return None
    # Of 16-bit colour, Pillow keeps only the upper byte.
    values = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise ValueError("its 16-bit colour is damaged or of an unusual kind")
    return values if values.ndim == 2 else values[..., [2, 1, 0, 3][: values.shape[2]]]


def _rgb(image: Image.Image, deep: np.ndarray | None, value_range: Sequence[float]) -> Image.Image:
    image.load()
    if deep is not None:
        image = Image.fromarray(to_bytes(deep if deep.ndim == 2 else deep[..., :3], value_range))
        if deep.shape[2:] == (4,):
            image.putalpha(Image.fromarray((deep[..., 3] >> 8).astype(np.uint8)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
