import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from gn_plugins.data.image import inspect_image, shown_size
from gn_plugins.errors import UnreadableFile

from ..easy_data import read_image
from .coco_cases import bent, change, picture, write


def save_turned(path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(picture()).save(path, exif=exif.tobytes())
    return path


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_grey_keeps_its_shades(dtype, tmp_path):
    grey = picture()[..., 0]
    Image.fromarray(grey.astype(dtype) * (np.iinfo(dtype).max // 255)).save(tmp_path / "grey.png")
    assert (read_image(tmp_path / "grey.png") == grey[..., None]).all()


def test_transparent_pixels_are_white(tmp_path):
    alpha = np.where(np.arange(96) < 40, 255, 0).astype(np.uint8)
    Image.fromarray(np.dstack([picture(), np.tile(alpha, (64, 1))])).save(tmp_path / "rgba.png")
    image = read_image(tmp_path / "rgba.png")
    assert (image[:, :40] == picture()[:, :40]).all()
    assert (image[:, 40:] == 255).all()


def test_the_recorded_size_decides_a_quarter_turn(tmp_path):
    path = save_turned(tmp_path / "turned.png", 6)
    assert np.array_equal(read_image(path, (64, 96)), picture())
    assert np.array_equal(read_image(path, (96, 64)), np.rot90(picture(), -1))
    assert np.array_equal(read_image(path), np.rot90(picture(), -1))


def test_a_half_turn_is_shown_as_displayed_and_listed(cli, tmp_path):
    path = save_turned(tmp_path / "turned.png", 3)
    assert np.array_equal(read_image(path, (64, 96)), np.rot90(picture(), 2))
    report = cli("check", write(tmp_path, bent(change("images", 0, file_name="turned.png"))))
    assert "as displayed (1)\n    turned.png" in report


def test_too_many_pixels_are_refused_from_the_header(tmp_path):
    (tmp_path / "huge.ppm").write_bytes(b"P6 20000 20000 255 ")
    with pytest.raises(UnreadableFile, match="limit of 178,956,970 pixels"):
        read_image(tmp_path / "huge.ppm")


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".png", ".tif", ".heic", ".avif"])
def test_every_orientation_is_upright_in_every_format(orientation, suffix, tmp_path):
    expected = np.asarray(
        ImageOps.exif_transpose(Image.open(save_turned(tmp_path / "b.png", orientation)))
    )
    image = read_image(save_turned(tmp_path / f"a{suffix}", orientation))
    assert image.shape == expected.shape and np.abs(image.astype(int) - expected).mean() < 5


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "I;16"])
def test_a_tiff_is_turned_once(mode, compression, orientation, tmp_path):
    stored = np.repeat(picture()[..., :1], 3, axis=2)
    deep = Image.fromarray(stored[..., 0].astype(np.uint16) * 257)
    image = deep if mode == "I;16" else Image.fromarray(stored).convert(mode)
    path = tmp_path / "a.tif"
    image.save(path, tiffinfo={0x0112: orientation}, compression=compression)
    by_opencv = cv2.imread(str(save_turned(tmp_path / "b.png", orientation)))[..., 2:]
    assert (read_image(path) == by_opencv).all()
    assert shown_size(path) == by_opencv.shape[1::-1]
    assert inspect_image(path) == (96, 64, orientation)
    if orientation > 4:
        assert np.array_equal(read_image(path, (64, 96)), stored)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif"])
def test_a_pil_image_is_turned_only_if_it_comes_straight_from_its_file(suffix, tmp_path):
    path = save_turned(tmp_path / f"a{suffix}", 6)
    upright = ImageOps.exif_transpose(Image.open(path))
    given = [Image.open(path), upright]
    if suffix != ".tif":  # Pillow turns a TIFF itself.
        given.append(Image.open(path).rotate(-90, expand=True))
    for image in given:
        assert np.array_equal(read_image(image), upright) and upright.size == (64, 96)
