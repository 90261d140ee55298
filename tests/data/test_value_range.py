"""Images of more than 8 bits keep their shades."""

import json
import re

import cv2
import numpy as np
import pytest
from PIL import Image

import gn_plugins
from gn_plugins.errors import InputError
from gn_plugins.tasks import image_mapper

from ..classifiers import RESNET
from ..easy_data import read_image, write_coco
from ..support import DETECTOR, config

RAMP = np.linspace(0, 1, 64 * 64).reshape(64, 64)


def scans(path, *spans, dtype=np.uint16):
    pictures = [
        ((low + (high - low) * RAMP).astype(dtype), [(0, 8, 8, 20, 20)]) for low, high in spans
    ]
    pictures[0][0][0, 0] = 65535  # A hot pixel.
    return write_coco(path, pictures, ["flaw"])


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [(0, 4095, np.uint16), (29000, 29400, np.uint16), (-20, 45, np.float32)],
)
def test_the_training_datas_range_is_stored_and_used_on_new_images(
    low, high, dtype, cli, tmp_path, monkeypatch
):
    middle, run, seen = (low + high) / 2, tmp_path / "run", []
    data = scans(tmp_path / "data/train.json", (low, middle), (middle, high), dtype=dtype)
    read = image_mapper.read_resized
    monkeypatch.setattr(
        image_mapper, "read_resized", lambda *a: seen.append(read(*a)[0]) or read(*a)
    )
    assert "ready to use" in cli("check", data)
    cli("train", *DETECTOR, "--train", data, "--out", run, "SOLVER.MAX_ITER=1")
    assert (
        pytest.approx([low, high], abs=(high - low) / 200)
        == config(run / "config.yaml").INPUT.VALUE_RANGE
    )
    assert len(np.unique(seen)) > 250
    seen.clear()
    for model in ([run], [DETECTOR[0], "--weights", run]):
        options = DETECTOR[1:] if len(model) > 1 else []
        cli("predict", *model, data.with_name("train_2.tif"), "--out", tmp_path / "out", *options)
        assert np.abs(np.asarray(seen.pop())[..., 0] - 127.5 * (1 + RAMP)).max() < 2


def test_values_on_another_scale_are_refused_with_remedies(cli, tmp_path):
    for name, shift in (("dark", 100), ("light", 600)):
        (tmp_path / "data" / name).mkdir(parents=True)
        Image.fromarray((shift + 400 * RAMP).astype(np.uint16)).save(
            tmp_path / "data" / name / "0.png"
        )
    cli(
        *("train", *RESNET, "--train", tmp_path / "data"),
        *("--out", tmp_path / "run", "SOLVER.MAX_ITER=1"),
    )
    Image.fromarray((30000 + 400 * RAMP).astype(np.uint16)).save(tmp_path / "new.png")
    command = ["predict", tmp_path / "run", tmp_path / "new.png", "--out", tmp_path / "out"]
    remedies = re.findall(r"(INPUT.VALUE_RANGE) (\S+)", cli(*command, status=1))
    assert not (tmp_path / "out").exists()
    predictions = []
    for remedy in remedies:
        cli(*command, *remedy)
        predictions.append(json.loads((tmp_path / "out/predictions.json").read_text()))
    clipped, rescaled = predictions
    assert clipped != rescaled

    for image in (tmp_path / "new.png", Image.open(tmp_path / "new.png")):
        with pytest.raises(InputError, match=r"INPUT\.VALUE_RANGE"):
            gn_plugins.load(tmp_path / "run")(image)
    assert len(gn_plugins.load(tmp_path / "run", opts=remedies[1])(tmp_path / "new.png")) == 2
    (tmp_path / "val/dark").mkdir(parents=True)
    (tmp_path / "new.png").rename(tmp_path / "val/dark/new.png")
    val = ["--val", tmp_path / "val", "--out", tmp_path / "other"]
    assert "INPUT.VALUE_RANGE" in cli("eval", tmp_path / "run", *val, status=1)
    train = ["train", *RESNET, "--train", tmp_path / "data", *val, "SOLVER.MAX_ITER=1"]
    cli(*train, *re.search(r"(INPUT.VALUE_RANGE) (\S+)", cli(*train, status=1)).groups())
    cli("eval", tmp_path / "other")


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_twelve_bit_colour_keeps_its_shades_and_channels(suffix, tmp_path):
    rgb = np.dstack([RAMP, 1 - RAMP, RAMP / 2])
    cv2.imwrite(str(tmp_path / f"a{suffix}"), (4095 * rgb[..., ::-1]).round().astype(np.uint16))
    assert np.abs(read_image(tmp_path / f"a{suffix}", None, (0, 4095)) - 255 * rgb).max() < 0.6


def test_without_a_range_a_float_image_is_shown_by_its_own(tmp_path):
    values = (1000 * RAMP - 50).astype(np.float32)
    values[0, 0] = np.nan
    Image.fromarray(values).save(tmp_path / "a.tif")
    assert np.abs(read_image(tmp_path / "a.tif")[..., 0] - 255 * RAMP).max() < 1
