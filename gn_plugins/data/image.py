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
_TRANSPOSES = {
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
    """Decodes an image to RGB. Raises ``UnreadableFile``.

    Args:
        path: The file, or an image that is already open.
        size: The annotated height and width. The picture is turned upright by its EXIF data, unless
            this size fits only the stored pixels.
        value_range: What black and white are in a 16-bit or floating-point image.
    """
    return read_resized(path, size, value_range, lambda height, width: (height, width))[0]


def read_resized(
    path: Readable,
    size: tuple[int, int] | None,
    value_range: Sequence[float],
    new_size: Callable[[int, int], tuple[int, int]],
    draft_side: int = 0,
) -> tuple[Image.Image, tuple[int, int]]:
    """Like ``read_picture``, but resizes the picture, which is cheaper before it is turned.

    Args:
        path: As in ``read_picture``.
        size: As in ``read_picture``.
        value_range: As in ``read_picture``.
        new_size: Maps the picture's height and width to the wanted ones.
        draft_side: If above 0, a JPEG may be decoded at a reduced size, with no side below this.

    Returns:
        The resized picture, and its height and width before the resize.
    """
    with _open_image(path) as image:
        deep = _deep_colour(image, path)  # Decoding hides the depth, and _layout may decode a PNG.
        stored, orientation = _layout(image)
        reduced = draft_side and image.draft(None, (draft_side, draft_side))
        if _is_deep_grey(image):
            deep = np.asarray(image)
        picture = _rgb(image, deep, value_range)
        if image.format == "TIFF" and orientation > 1:  # Its decoders have turned it already.
            picture = picture.transpose(_TRANSPOSES[_INVERSES.get(orientation, orientation)])
        upright = turned_size(stored, orientation)
        if size is not None and size != upright:
            if size != stored:
                raise UnreadableFile(path, size_mismatch(upright[::-1], size[::-1]))
            upright = stored
            orientation = 1
        wanted = new_size(*upright)
        if wanted != upright:
            # Bilinear, as in detectron2.
            box = reduced[1] if reduced else None
            stored_size = turned_size(wanted, orientation)[::-1]
            picture = picture.resize(stored_size, Image.Resampling.BILINEAR, box)
        if orientation > 1:
            picture = picture.transpose(_TRANSPOSES[orientation])
        return picture, upright


def read_deep_values(path: Readable) -> np.ndarray | None:
    """Returns a 16-bit or floating-point image as (H, W) or (H, W, 3), and None for any other."""
    with _open_image(path) as image:
        if _is_deep_grey(image):
            return np.asarray(image)
        values = _deep_colour(image, path)
        if values is None:
            return None
        return _without_alpha(values)


def read_thumbnail(path: Readable, side: int) -> np.ndarray:
    """Returns an image's grey values as it is stored, averaged down to float32 (side, side)."""
    with _open_image(path) as image:
        image.draft(None, (4 * side, 4 * side))
        if not _is_deep_grey(image):
            image = image.convert("L")
        thumbnail = image.convert("F").resize((side, side), Image.Resampling.BOX)
        return np.nan_to_num(np.asarray(thumbnail))


def shown_size(path: Readable) -> tuple[int, int]:
    """Returns an image's upright width and height from its header. Raises ``UnreadableFile``."""
    with _open_image(path) as image:
        # Pillow would decode a PNG to look for EXIF data after its pixels.
        if image.format == "PNG" and "exif" not in image.info:
            return image.size
        stored, orientation = _layout(image)
        return turned_size(stored, orientation)[::-1]


def inspect_image(path: Readable) -> tuple[int, int, int]:
    """Stored width, height and EXIF orientation, after decoding the whole file."""
    with _open_image(path) as image:
        (height, width), orientation = _layout(image)
        image.draft(None, (1, 1))  # JPEG still reads every byte, but faster.
        image.load()
        return width, height, orientation


def size_mismatch(actual: tuple[int, int], recorded: tuple[int, int]) -> str:
    return f"the image is {actual[0]}x{actual[1]} but is recorded as {recorded[0]}x{recorded[1]}"


def turned_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    """Swaps the two sides if the EXIF orientation is a quarter turn."""
    if orientation in (5, 6, 7, 8):
        return size[::-1]
    return size


@contextmanager
def _open_image(path: Readable) -> Iterator[Image.Image]:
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
    if orientation not in _TRANSPOSES:
        return size, 1
    if image.format == "TIFF":  # Pillow gives its upright size.
        size = turned_size(size, orientation)
    return size, int(orientation)


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _without_alpha(values: np.ndarray) -> np.ndarray:
    if values.ndim == 2:
        return values
    return values[..., :3]


def _deep_colour(image: Image.Image, path: Readable) -> np.ndarray | None:
    if isinstance(path, Image.Image) or image.format not in ("PNG", "TIFF") or _is_deep_grey(image):
        return None
    if ";16" not in str(getattr(image, "tile", ())[:1]):
        return None
    # Of 16-bit colour, Pillow keeps only the upper byte.
    values = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise ValueError("its 16-bit colour is damaged or of an unusual kind")
    if values.ndim == 2:
        return values
    return values[..., [2, 1, 0, 3][: values.shape[2]]]  # From OpenCV's BGR.


def _rgb(image: Image.Image, deep: np.ndarray | None, value_range: Sequence[float]) -> Image.Image:
    image.load()
    if deep is not None:
        image = Image.fromarray(to_bytes(_without_alpha(deep), value_range))
        if deep.shape[2:] == (4,):
            image.putalpha(Image.fromarray((deep[..., 3] >> 8).astype(np.uint8)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode == "RGB":
        return image
    return image.convert("RGB")
