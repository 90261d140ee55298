"""Close relatives never lie on both sides of a split."""

import numpy as np
import pytest
from PIL import Image

from gn_plugins.data.dataset import Dataset
from gn_plugins.data.findings import Findings
from gn_plugins.data.hold_out import hold_out_groups

from ..easy_data import smooth_picture as picture


def dataset(folder, pictures, classes=lambda index: [0]):
    records = []
    for index, (name, pixels) in enumerate(pictures.items()):
        (folder / name).parent.mkdir(exist_ok=True)
        Image.fromarray(pixels).save(folder / name)
        objects = [{"category_id": label} for label in classes(index)]
        records.append({"file_name": str(folder / name), "name": name, "annotations": objects})
    return Dataset("data", "coco", records, [], Findings("data"))


@pytest.mark.parametrize(
    "name",
    [
        "clip{0}_{1:04}.png",
        "clip{0}/{1}.png",
        "IMG_{0}_jpg.rf.{1}a9f{0}e.png",
        "photo{0}_aug{1}.png",
    ],
)
def test_files_that_their_names_relate(name, tmp_path):
    pictures = {name.format(group, n): picture((group, n)) for group in range(12) for n in range(4)}
    held = hold_out_groups(dataset(tmp_path, pictures), 0.25)
    assert len(held) == 12 and len({place // 4 for place in held}) == 3


def series(folder, lengths):
    names = [f"{kind}{n:03}.png" for kind, length in lengths.items() for n in range(length)]
    return dataset(folder, {name: picture(n) for n, name in enumerate(names)})


@pytest.mark.parametrize("share", [0.05, 0.1, 0.2])
@pytest.mark.parametrize("lengths", [(30, 30, 30), (57, 43), (50, 45, 40, 1), (15,), (9, 6, 7)])
def test_half_to_twice_the_share_is_held_out_of_numbered_photos(lengths, share, tmp_path, caplog):
    held = hold_out_groups(series(tmp_path, dict(zip("nswe", lengths, strict=False))), share)
    assert share / 2 <= len(held) / sum(lengths) <= 2 * share and not caplog.text


def test_long_series_are_cut_into_consecutive_runs(tmp_path):
    held = hold_out_groups(series(tmp_path, {"north": 170, "south": 130}), 0.1)
    assert len(held) == 30 and sum(place + 1 not in held for place in held) <= 3


def test_a_series_that_fits_the_share_is_held_out_whole(tmp_path):
    held = hold_out_groups(series(tmp_path, {f"video{v}_": 14 for v in range(10)}), 0.1)
    assert len(held) == 14 and len({place // 14 for place in held}) == 1


@pytest.mark.parametrize(("classes", "each"), [(4, 12), (30, 2), (3, 40)])
def test_a_classifier_holds_out_its_share_in_pairs_and_of_every_class(classes, each, tmp_path):
    pictures = {
        f"{label}/{n}.png": picture((label, n // 2))[:, :: 1 - 2 * (n % 2)]
        for label in range(classes)
        for n in range(2 * each)
    }
    data = dataset(tmp_path, pictures)
    for place, record in enumerate(data.records):
        del record["annotations"]
        record["label"] = place // (2 * each)
    held = hold_out_groups(data, 0.1)
    assert 0.05 <= len(held) / len(pictures) <= 0.2 and all(place ^ 1 in held for place in held)
    assert each < 10 or len({place // (2 * each) for place in held}) == classes


def test_mirrored_and_brightened_copies_under_any_name(tmp_path):
    copies = [
        own
        for seed in range(20)
        for own in (picture(seed), picture(seed)[:, ::-1], picture(seed) + 30)
    ]
    numbers = np.random.default_rng(0).permutation(len(copies))
    data = dataset(
        tmp_path, {f"{number}.png": own for number, own in zip(numbers, copies, strict=True)}
    )
    held = hold_out_groups(data, 0.2)
    assert len(held) == 12 and len({place // 3 for place in held}) == 4
    assert held == hold_out_groups(data, 0.2)


def test_photos_that_are_named_after_their_class_leave_every_class_in_training(tmp_path):
    pictures = {
        f"{kind}_{n}.png": picture((label, n))
        for label, kind in enumerate("abcdefgh")
        for n in range(6)
    }
    held = hold_out_groups(dataset(tmp_path, pictures, lambda index: [index // 6]), 0.25)
    assert len(held) == 12 and np.bincount([place // 6 for place in held]).max() <= 3


def test_one_video_gives_one_stretch_and_a_warning(tmp_path, caplog):
    fades = [(1 - t) * picture(0) + t * picture(1) for t in np.linspace(0, 1, 20)]
    frames = [*fades, *((1 - t) * picture(1) + t * picture(2) for t in np.linspace(0, 1, 20))]
    frames += [(1 - t) * picture(2) + t * picture(0) for t in np.linspace(0, 1, 20)]
    data = dataset(tmp_path, {f"{n}.png": own.astype(np.uint8) for n, own in enumerate(frames)})
    held = sorted(hold_out_groups(data, 0.1))
    assert held == list(range(held[0], held[0] + 6)) and "one scene" in caplog.text
