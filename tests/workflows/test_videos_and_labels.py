"""predict on videos and large images, and its labels for other tools."""

import json
import shutil
from fractions import Fraction

import av
import numpy as np
import pytest
import yaml
from PIL import Image
from pycocotools import mask as mask_utils

import gn_plugins
from gn_plugins.data.formats.coco.objects import as_rle
from gn_plugins.data.sources import read_dataset
from gn_plugins.data.video.clips import read_clips, write_video
from gn_plugins.data.video.stream import FrameReader, writing_video
from gn_plugins.tasks.classification.timeline import write_timeline
from gn_plugins.tasks.detection.objects import objects_among

from ..support import VIDEO_MODEL, config


def test_a_detector_on_a_video(cli, detection_run, scenes, tmp_path):
    photos = [
        Image.open(path).convert("RGB").resize((95, 65))
        for path in sorted(scenes.with_suffix("").iterdir())
    ]
    write_video(tmp_path / "a.mp4", np.stack(photos), fps=10)
    (tmp_path / "broken.mp4").write_bytes(b"no video")
    command = ["predict", detection_run, tmp_path, "--out", tmp_path / "out", "--threshold", 0.2]
    assert "broken.mp4" in cli(*command, status=1)
    lines = [json.loads(line) for line in (tmp_path / "out/a_pred.jsonl").read_text().splitlines()]
    assert [line["seconds"] for line in lines] == pytest.approx(np.arange(7) / 10)
    frames, model = (
        read_clips(tmp_path / "a.mp4", 7, 1, 1)[0].permute(1, 2, 3, 0).numpy(),
        gn_plugins.load(detection_run),
    )
    best = [max([0.2, *model(frame).scores.tolist()]) for frame in frames]
    assert max(best) > 0.2 and [
        max([0.2, *(o["score"] for o in own["detections"])]) for own in lines
    ] == pytest.approx(best)
    with av.open(tmp_path / "out/a_pred.mp4") as video:
        codec = video.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt, codec.width, codec.height) == ("h264", "yuv420p", 96, 66)
        assert [frame.time for frame in video.decode()] == pytest.approx(np.arange(7) / 10)
    written = (tmp_path / "out/a_pred.mp4").read_bytes()
    assert written.index(b"moov") < written.index(b"mdat")
    cli(*command, "--skip-bad")
    assert sorted(path.name for path in (tmp_path / "out").glob("*.mp4")) == [
        "a_2_pred.mp4",
        "a_pred.mp4",
    ]


# The luma and chroma of pure red, by the formulas of each standard.
RED = {"bt601": (81, 90, 240), "bt709": (63, 102, 240)}


@pytest.mark.parametrize(
    ("size", "given", "tags", "written", "written_tags"),
    [
        ((1280, 720), "bt709", (1, 1, 1), "bt709", (1, 1, 1)),
        ((1280, 720), "bt601", (6, 9, 18), "bt709", (1, 9, 18)),
        ((64, 48), "bt601", (2, 2, 2), "bt709", (1, 1, 1)),
        ((1280, 720), "bt601", (2, 2, 2), "bt601", (2, 2, 2)),
    ],
)
def test_a_written_video_keeps_its_colours(size, given, tags, written, written_tags, tmp_path):
    with av.open(tmp_path / "a.mp4", "w") as video:
        stream = video.add_stream("libx264", Fraction(25), width=size[0], height=size[1])
        codec = stream.codec_context
        codec.colorspace, codec.color_primaries, codec.color_trc = tags
        frame = av.VideoFrame(*size, "yuv420p")
        for plane, value in zip(frame.planes, RED[given], strict=True):
            plane.update(bytes([value]) * plane.buffer_size)
        video.mux([*stream.encode(frame), *stream.encode()])
    reader = FrameReader(str(tmp_path / "a.mp4"))
    (only,) = reader
    with writing_video(tmp_path / "b.mp4", reader) as add:
        add(lambda: only)
    with av.open(tmp_path / "b.mp4") as video:
        (frame,) = video.decode()
    assert (frame.colorspace, frame.color_primaries, frame.color_trc) == written_tags
    assert [bytes(plane)[0] for plane in frame.planes] == pytest.approx(RED[written], abs=2)


@pytest.mark.parametrize("fps", [0, 50])
def test_a_timeline_changes_where_the_video_does(fps, tmp_path):
    lengths = [(0, 50), (2, 75), (1, 43)]
    write_video(
        tmp_path / "a.mp4",
        np.concatenate(
            [
                np.broadcast_to(255 * np.eye(3, dtype=np.uint8)[c], (n, 48, 48, 3))
                for c, n in lengths
            ]
        ),
    )
    cfg = config(
        *VIDEO_MODEL, "INPUT.VIDEO.FPS", str(fps), "MODEL.CLASS_NAMES", "['red', 'green', '$blue']"
    )
    outputs = [tmp_path / "a.json", tmp_path / "a.png"]
    write_timeline(
        cfg, lambda clip: clip.float().mean(dim=(1, 2, 3)) / 255, str(tmp_path / "a.mp4"), outputs
    )
    segments = json.loads(outputs[0].read_text())["segments"]
    assert [own["class"] for own in segments] == ["red", "$blue", "green"]
    assert [own["end"] for own in segments] == pytest.approx([2, 5, 6.72], abs=0.17)
    assert [own["start"] for own in segments] == [0, *(own["end"] for own in segments[:-1])]


@pytest.mark.slow
def test_only_a_long_video_gets_a_timeline_unasked(cli, video_run, motions, tmp_path):
    short = next(motions.rglob("*.mp4"))
    write_video(
        tmp_path / "long.mp4",
        np.tile(read_clips(short, 20, 1, 1)[0].permute(1, 2, 3, 0).numpy(), (5, 1, 1, 1)),
    )
    cli("predict", video_run, short, tmp_path / "long.mp4", "--out", tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").glob("*_timeline.png")] == [
        "long_timeline.png"
    ]
    cli("predict", video_run, short, "--out", tmp_path / "out", "--timeline")
    (segment, *_) = json.loads((tmp_path / f"out/{short.stem}_timeline.json").read_text())[
        "segments"
    ]
    assert segment["start"] == 0


def test_a_large_image_is_remarked_on_and_the_remedy_works(cli, detection_run, scenes, tmp_path):
    photo = np.array(Image.open(next(scenes.with_suffix("").iterdir())))
    Image.fromarray(np.tile(photo, (3, 3))).save(tmp_path / "large.png")
    command = ["predict", detection_run, tmp_path / "large.png", "--out"]
    assert "add --tile 64" in cli(*command, tmp_path / "whole")
    assert "shrunk" not in cli(*command, tmp_path / "tiled", "--tile", 64)
    whole, tiled = (
        json.loads((tmp_path / name / "coco_results.json").read_text())
        for name in ("whole", "tiled")
    )
    found = gn_plugins.load(detection_run, opts=["INPUT.TILE", 64])(tmp_path / "large.png")
    assert len(tiled) > 3 * len(whole)
    tiled = objects_among(tiled)
    assert found.pred_masks.sum(dim=(1, 2)).tolist() == [
        mask_utils.area(own["segmentation"]) for own in tiled
    ]


@pytest.mark.parametrize("name", ["yolo", "voc", "labelme", "coco"])
def test_labels_are_read_back(name, cli, detection_run, scenes, tmp_path):
    command = ["predict", detection_run, scenes.with_suffix("")]
    command += ["--out", tmp_path, "--labels", name]
    cli(*command, "--threshold", 0.2)
    entries, folder = (
        json.loads((tmp_path / "coco_results.json").read_text()),
        tmp_path / f"{name}_labels",
    )
    dataset = read_dataset(str(folder))
    dataset.findings.require_sound()
    assert len(dataset.records) == 7 and len(dataset.objects()) > 3
    for record in dataset.records:
        own = objects_among(
            [e for e in entries if e["file_name"].endswith(record["name"][-9:])], 0.2
        )
        assert [dataset.classes[o["category_id"]] for o in record["annotations"]] == [
            e["category_name"] for e in own
        ]
        for read, wanted in zip(record["annotations"], own, strict=True):
            if name == "voc":
                assert read["bbox"] == pytest.approx(wanted["bbox"], abs=1)
            elif mask_utils.area(wanted["segmentation"]) > 50:
                rle = as_rle(read["segmentation"], (record["height"], record["width"]))
                assert mask_utils.iou([rle], [wanted["segmentation"]], [0]) > 0.85
    assert any(b"model-labelled" in path.read_bytes() for path in folder.rglob("*.*"))
    assert "may have been corrected" in cli(*command, status=1)


def test_labels_have_the_files_that_other_tools_look_for(cli, detection_run, scenes, tmp_path):
    photos = [tmp_path / "classes.png", tmp_path / "#1 a.png"]
    for path in photos:
        shutil.copy(scenes.with_suffix("") / "00000.png", path)
    out = tmp_path / "out"
    for name in ("yolo", "voc"):
        cli("predict", detection_run, *photos, "--out", out, "--labels", name, "--threshold", 0.1)
    names = [category["name"] for category in json.loads(scenes.read_text())["categories"]]
    description = yaml.safe_load((out / "yolo_labels/data.yaml").read_text())
    assert description == {"train": "images", "val": "images", "names": dict(enumerate(names))}
    assert (out / "yolo_labels/labels/classes.txt").read_text().splitlines() == names
    stems = (out / "voc_labels/ImageSets/Main/default.txt").read_text().splitlines()
    assert stems == ["classes_1", "1 a"]
    for stem in stems:
        assert (out / f"yolo_labels/labels/{stem}.txt").read_text()
        assert "<object>" in (out / f"voc_labels/Annotations/{stem}.xml").read_text()
    assert (out / "voc_labels/labelmap.txt").read_text().split() == [f"{n}:::" for n in names]


def test_labels_are_of_the_photo_as_displayed(cli, detection_run, scenes, tmp_path):
    upright = scenes.with_suffix("") / "00001.png"
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = Image.open(upright).rotate(90, expand=True)
    stored.save(tmp_path / upright.name, exif=exif)
    image = {"id": 1, "file_name": upright.name, "width": stored.width, "height": stored.height}
    coco = json.loads(scenes.read_text()) | {"images": [image], "annotations": []}
    (tmp_path / "stored.json").write_text(json.dumps(coco))
    options = ["--labels", "yolo", "--threshold", 0.1]
    cli("predict", detection_run, upright, "--out", tmp_path / "a", *options)
    cli("predict", detection_run, tmp_path / "stored.json", "--out", tmp_path / "b", *options)
    wanted, got = ((tmp_path / out / "yolo_labels/labels/00001.txt").read_text() for out in "ab")
    assert wanted and got == wanted
    # The results stay comparable with the file's own annotations.
    entry = json.loads((tmp_path / "b/coco_results.json").read_text())[0]
    assert entry["segmentation"]["size"] == [stored.height, stored.width] != [*stored.size]


def test_results_pass_into_supervision(detection_run, scenes):
    supervision = pytest.importorskip("supervision")
    found = gn_plugins.load(detection_run)(next(scenes.with_suffix("").iterdir()))
    for given in (found, {"instances": found}):
        theirs = supervision.Detections.from_detectron2(given)
        assert len(theirs) and theirs.class_id.tolist() == found.pred_classes.tolist()
        assert np.array_equal(theirs.mask, found.pred_masks) and np.array_equal(
            theirs.xyxy, found.pred_boxes.tensor
        )
