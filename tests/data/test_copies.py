"""Training reads cached copies of large files, and no sample depends on what the cache holds."""

import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
import torch
from detectron2.structures import BitMasks
from PIL import ExifTags, Image

from gn_plugins.data import copies
from gn_plugins.data.dataset import Dataset
from gn_plugins.data.digests import content_digests
from gn_plugins.data.findings import Findings
from gn_plugins.data.image import read_picture
from gn_plugins.data.loaders import seeded_everywhere
from gn_plugins.data.sources import read_dataset
from gn_plugins.data.video import copies as video_copies
from gn_plugins.data.video.clips import ClipSampler, sample_clips
from gn_plugins.errors import UnreadableFile
from gn_plugins.tasks import task_of

from ..classifiers import RESNET
from ..easy_data import write_coco, write_same_ends
from ..support import DETECTOR, VIDEO_MODEL, config, final_weights
from .video_cases import encode, numbered_frames, numbers_shown, with_display_matrix, with_hole


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GN_PLUGINS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(copies, "_BYTES_KEPT_FREE", 0)
    return tmp_path / "cache"


def entries(cache):
    return sorted(cache.glob("copies/*.zip"))


def small_copy(path, *arguments):
    return copies.read_small_copy({"file_name": path}, *arguments)


def training_clip(path, *arguments):
    return video_copies.read_training_clip({"file_name": path}, *arguments)


def write_photo(path, seed=0):
    colours = np.random.default_rng(seed).integers(256, size=(6, 8, 3), dtype=np.uint8)
    Image.fromarray(colours).resize((803, 601)).save(path, quality=95)
    return str(path)


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    frames = numbered_frames(range(72)).repeat(4, axis=1).repeat(4, axis=2)
    path = tmp_path_factory.mktemp("video") / "large.mp4"
    return str(encode(path, frames, muxer_options={"movflags": "faststart"}))


@pytest.fixture(params=["detector", "classifier", "video"])
def samples(request, tmp_path, video):
    """Returns a function from config options to a few training samples of a large file."""
    model = {"detector": DETECTOR, "classifier": RESNET, "video": VIDEO_MODEL}[request.param]
    path = video if request.param == "video" else write_photo(tmp_path / "photo.jpg")
    record = {"file_name": path, "height": 601, "width": 803, "annotations": [], "label": 0}

    def load(*options):
        cfg = config(*model, *options)
        mapper = task_of(cfg).data.mapper(cfg, True)
        images = []
        for seed in range(3):
            with seeded_everywhere(seed):
                images.append(mapper(record)["image"].flatten())
        return torch.cat(images)

    return load


def test_samples_are_the_same_whatever_the_cache_holds(samples, cache, monkeypatch):
    without_room = samples("DATALOADER.CACHE_GB", 1e-9)
    assert without_room.float().std() > 20 and not entries(cache)
    assert torch.equal(samples(), without_room)
    (entry,) = entries(cache)
    assert entry.parent.stat().st_mode & 0o077 == 0
    whole = entry.read_bytes()
    for damaged in (b"", whole[: len(whole) // 2], whole[:99] + bytes(999) + whole[1098:]):
        entry.write_bytes(damaged)
        assert torch.equal(samples(), without_room)

    monkeypatch.setattr(copies, "read_resized", None)
    monkeypatch.setattr(video_copies, "open_video", None)
    assert torch.equal(samples(), without_room)


def test_a_full_disk_or_a_cache_that_is_a_file_changes_nothing(samples, cache, monkeypatch):
    expected = samples()
    shutil.rmtree(cache)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(ZipFile, "writestr", full)
        assert torch.equal(samples(), expected)
    assert torch.equal(samples(), expected)  # What it has left half written is not used.
    shutil.rmtree(cache)
    cache.touch()
    assert torch.equal(samples(), expected)


def test_a_bound_of_zero_reads_the_originals(samples, cache):
    assert samples("DATALOADER.CACHE_GB", 0).float().std() > 20 and not cache.exists()


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_copy_shows_the_upright_photo(orientation, tmp_path):
    path = tmp_path / "photo.jpg"
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.open(write_photo(path)).save(path, exif=exif, quality=95)
    copy = small_copy(str(path), None, (), 70, 1)
    assert copy.size == ((94, 70) if orientation == 1 else (70, 94))
    expected = read_picture(path).resize(copy.size, Image.Resampling.BILINEAR)
    assert np.abs(np.subtract(copy, expected, dtype=float)).mean() < 2


def test_a_copy_is_known_by_contents_and_settings(tmp_path, cache):
    first = write_photo(tmp_path / "a.jpg")
    before = np.array(small_copy(first, None, (), 70, 1))
    small_copy(shutil.copy(first, str(tmp_path / "b.jpg")), None, (), 70, 1)
    assert len(entries(cache)) == 1
    assert small_copy(first, None, (), 80, 1).height == 80
    after = np.array(small_copy(write_photo(first, seed=1), None, (), 70, 1))
    assert np.abs(before - after.astype(float)).mean() > 20
    with pytest.raises(UnreadableFile, match="recorded as"):
        small_copy(first, (500, 500), (), 70, 1)


def test_the_bound_holds_and_only_unused_copies_give_way(tmp_path, cache, monkeypatch):
    photos = [write_photo(tmp_path / f"{seed}.jpg", seed) for seed in range(20)]

    def read(paths):
        for path in paths:
            small_copy(path, None, (), 70, 25_000 / 1e9)
        assert 15_000 < sum(entry.stat().st_size for entry in entries(cache)) <= 25_000
        return set(entries(cache))

    kept = read(photos[:10])
    assert len(kept) < 10 and read(photos) >= kept
    for entry in kept:
        os.utime(entry, (0, 0))
    monkeypatch.setattr(copies, "_SECONDS_BETWEEN_SWEEPS", 1e9)  # As if the next one were due.
    assert not read(photos[10:]) >= kept


def test_many_readers_may_fill_the_cache_at_once(tmp_path, cache):
    photo = write_photo(tmp_path / "photo.jpg")
    with ThreadPoolExecutor(8) as pool:
        read = pool.map(lambda _: small_copy(photo, None, (), 70, 1), range(32))
        assert len({picture.tobytes() for picture in read}) == 1
    (entry,) = entries(cache)
    assert ZipFile(entry).testzip() is None


def test_filling_the_cache_lists_it_once(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(copies, "_SECONDS_BETWEEN_SWEEPS", 1e9)
    photos = [write_photo(tmp_path / f"{seed}.jpg", seed) for seed in range(6)]
    small_copy(photos[0], None, (), 70, 1)
    monkeypatch.setattr(copies, "_sweep", None)
    for photo in photos:
        small_copy(photo, None, (), 70, 1)
    assert len(entries(cache)) == 6


def test_photos_with_the_same_ends_get_their_own_copies(tmp_path):
    first, second = (
        np.asarray(small_copy(str(path), None, (), 70, 1), float)
        for path in write_same_ends(tmp_path)
    )
    assert np.abs(first - second).max() > 100


def test_a_photo_that_changes_during_a_run_gets_a_new_copy(tmp_path):
    photo = write_photo(tmp_path / "photo.jpg")
    record = {"file_name": photo, "name": "photo.jpg"}
    content_digests(Dataset("data", "image", [record], [], Findings("data")))
    before = np.asarray(copies.read_small_copy(record, None, (), 70, 1), float)
    write_photo(photo, seed=1)
    assert np.abs(before - copies.read_small_copy(record, None, (), 70, 1)).mean() > 20


@pytest.mark.parametrize("options", [[], ["INPUT.SCALE_JITTER", 0.3], ["INPUT.STRETCH", True]])
@pytest.mark.parametrize("mask_format", ["polygon", "bitmask"])
def test_labels_fit_the_copy(options, mask_format, tmp_path, cache):
    pixels = np.zeros((601, 803, 3), np.uint8)
    pixels[200:420, 300:650] = 255
    path = write_coco(tmp_path / "a.json", [(pixels, [(0, 300, 200, 350, 220)])], ["lit"])
    (record,) = read_dataset(str(path)).records
    sizes = ["INPUT.MIN_SIZE_TRAIN", "(150, 200)", "INPUT.MAX_SIZE_TRAIN", 400]
    cfg = config(*DETECTOR, *sizes, "INPUT.MASK_FORMAT", mask_format, *options)
    task_of(cfg).data.mapper(cfg, False)(record)
    assert not cache.exists()  # Evaluation reads the original.
    for seed in range(8):
        with seeded_everywhere(seed):
            sample = task_of(cfg).data.mapper(cfg, True)(record)
        lit = sample["image"][0] > 127
        objects = sample["instances"]
        box = BitMasks(lit[None]).get_bounding_boxes().tensor
        torch.testing.assert_close(objects.gt_boxes.tensor, box, rtol=0, atol=1.5)
        masks = objects.gt_masks
        if mask_format == "polygon":
            masks = BitMasks.from_polygon_masks(masks, *lit.shape)
        assert (masks.tensor[0] & lit).sum() > 0.94 * (masks.tensor[0] | lit).sum()
    assert len(entries(cache)) == 1


@pytest.mark.parametrize("fps", [None, 12])
def test_a_copied_clip_has_the_frames_of_the_original(fps, video, tmp_path, cache):
    turned = with_display_matrix(Path(video), tmp_path / "turned.mp4", 0, 1, -1, 0)
    for position in (0, 0.4, 0.99):
        sampler = ClipSampler(4, 3, fps, position=position)
        expected = numbers_shown(sample_clips(video, sampler, None)[0])
        clip = training_clip(video, sampler, 64, 96, 1)
        assert numbers_shown(clip) == expected and len(set(expected)) == 4
        upright = training_clip(str(turned), sampler, 64, 96, 1)
        assert upright.shape == (3, 4, 160, 96)
        assert (upright - sample_clips(turned, sampler, 96)[0].float()).abs().mean() < 5
    assert len(entries(cache)) == 2


def test_damage_elsewhere_in_a_video_is_passed_over_as_without_a_copy(video, tmp_path):
    damaged = str(with_hole(Path(video), tmp_path / "hole.mp4", 60, 62))
    for _ in range(2):
        clip = training_clip(damaged, ClipSampler(4, 1, position=0), 64, 96, 1)
        assert numbers_shown(clip) == [0, 1, 2, 3]
        with pytest.raises(UnreadableFile):
            training_clip(damaged, ClipSampler(9, 1, position=0.9), 64, 96, 1)


@pytest.mark.slow
def test_a_run_resumes_exactly_with_an_empty_cache(cli, video, tmp_path, cache):
    for name, flip in (("upright", 1), ("mirrored", -1)):
        (tmp_path / "data" / name).mkdir(parents=True)
        with_display_matrix(Path(video), tmp_path / "data" / name / "a.mp4", flip, 0, 0, 1)
    command = ["train", *VIDEO_MODEL, "--train", tmp_path / "data", "DATALOADER.NUM_WORKERS", 2]
    command += ["SOLVER.MAX_ITER", 4, "SOLVER.CHECKPOINT_PERIOD", 2]
    cli(*command, "--out", tmp_path / "whole")
    assert len(entries(cache)) == 2
    shutil.rmtree(cache)
    resumed = shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    (resumed / "model_final.pth").unlink()
    assert "2 of 4 steps" in cli(*command, "--out", resumed, "--resume")
    expected = final_weights(tmp_path / "whole")
    torch.testing.assert_close(final_weights(resumed), expected, rtol=0, atol=0)
