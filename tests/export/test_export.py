"""Exports give the run's own outputs, in a process that cannot import gn_plugins."""

import json
import re
import shutil
import sys
from zipfile import ZipFile

import numpy as np
import pytest
import torch
from PIL import Image

import gn_plugins
from gn_plugins.data.synthetic.files import write_scenes
from gn_plugins.export import FORMATS
from gn_plugins.weights import fetch

from ..classifiers import RESNET, write_tinted_noise
from ..support import COMMON, DETECTOR, SLIM, config, finish, needs, results, start
from ..weights.builders import save_ours, trained

needs_onnx = needs("onnx", "onnxruntime")
WITHOUT_US = """
import sys
sys.modules["gn_plugins"] = sys.modules["detectron2"] = None
import json, numpy as np, onnxruntime, torch, torchvision
folder = sys.argv[1]
session = onnxruntime.InferenceSession(f"{folder}/onnx/model.onnx")
extra = {"metadata.json": ""}
script = torch.jit.load(f"{folder}/torch/model.pt", _extra_files=extra)
for name, image in np.load(f"{folder}/images.npz").items():
    np.savez(f"{folder}/onnx_{name}.npz", *session.run(None, {"image": image}))
    np.savez(f"{folder}/torch_{name}.npz", *script(torch.from_numpy(image)))
print(json.dumps([session.get_modelmeta().custom_metadata_map, json.loads(extra["metadata.json"])]))
"""


@needs_onnx
def test_a_detector_with_none_one_and_many_detections(cli, detection_run, scenes, tmp_path):
    photos = [
        np.array(Image.open(path).convert("RGB"))
        for path in sorted(scenes.with_suffix("").iterdir())
    ]
    images = {f"photo{n}": own for n, own in enumerate(photos)}
    images |= {
        "blank": np.zeros((50, 300, 3), np.uint8),
        "large": photos[0].repeat(5, 0).repeat(4, 1),
    }
    everything = gn_plugins.load(detection_run)
    scores = [[*everything(image).scores.tolist(), 0, 0] for image in images.values()]
    # Between two images' best scores, so that one finds nothing and another finds something.
    lowest = sorted(own[0] for own in scores)
    threshold = (lowest[0] + lowest[1]) / 2
    # This tiny model's proposals tie, and detectron2's own RPN takes those in no fixed order.
    options = ["MODEL.ROI_HEADS.SCORE_THRESH_TEST", threshold, "MODEL.GN.BATCHING", "together"]
    model = gn_plugins.load(detection_run, opts=options)
    for name in ("onnx", "torch"):
        said = cli(
            *("export", detection_run),
            *("--format", name, "--out", tmp_path / name, "--threshold", threshold),
        )
        assert "detections agree" in said
    np.savez(tmp_path / "images.npz", **images)
    in_onnx, in_torch = json.loads(finish(start(tmp_path, launcher=("-c", WITHOUT_US)))[0])
    assert json.loads(in_onnx["class_names"]) == in_torch["class_names"] == model.class_names
    assert in_torch["score_threshold"] == threshold
    assert "tile_size" not in in_torch
    with ZipFile(tmp_path / "torch/model.pt") as archive:
        contents = [*map(archive.read, archive.namelist())]
    for content in [*contents, (tmp_path / "onnx/model.onnx").read_bytes()]:
        for folder in (gn_plugins.__path__[0], sys.prefix, tmp_path.parent):
            assert str(folder).encode() not in content
    counts = set()
    for name, image in images.items():
        wanted = model(image)
        counts.add(min(len(wanted), 2))
        for form in ("onnx", "torch"):
            boxes, scores, classes, masks = np.load(tmp_path / f"{form}_{name}.npz").values()
            assert len(boxes) == len(wanted)
            if len(boxes):  # Rounding may swap two scores that are nearly equal.
                distances = np.abs(wanted.pred_boxes.tensor.numpy()[:, None] - boxes).max(axis=2)
                order = (distances + (wanted.pred_classes.numpy()[:, None] != classes)).argmin(
                    axis=1
                )
                boxes, scores, classes, masks = (
                    own[order] for own in (boxes, scores, classes, masks)
                )
            assert (
                classes.tolist() == wanted.pred_classes.tolist()
                and masks.shape == wanted.pred_masks.shape
            )
            np.testing.assert_allclose(boxes, wanted.pred_boxes.tensor, atol=2e-3)
            np.testing.assert_allclose(scores, wanted.scores, atol=5e-5)
            assert (masks != wanted.pred_masks.numpy()).sum() <= 0.01 * masks.sum()
    assert {0, 2} <= counts


def test_stock_detectron2_and_the_hub(cli, detection_run, scenes, tmp_path, monkeypatch):
    assert "detections agree" in cli(
        "export", detection_run, "--format", "detectron2", "--out", tmp_path / "stock"
    )
    assert "gn_plugins" not in (tmp_path / "stock/gn_model.py").read_text()
    cli("export", detection_run, "--format", "hub", "--out", tmp_path / "hub")
    assert all(
        str(tmp_path.parent).encode() not in path.read_bytes()
        for path in (tmp_path / "hub").iterdir()
    )
    assert "box AP" in (card := (tmp_path / "hub/README.md").read_text()) and "trained on" in card
    mixed = write_scenes(tmp_path / "mixed/val.json", 3, 5, [(96, 64)])
    shutil.copy(scenes.with_suffix("") / "00000.png", mixed.with_suffix(""))
    for data, seen in ((scenes, 7), (mixed, 1)):
        said = cli("eval", tmp_path / "hub", "--val", data, "--out", tmp_path / f"seen_{seen}")
        assert "training score" in said
        assert results(tmp_path / f"seen_{seen}")["seen_in_training"] == seen

    monkeypatch.setattr(fetch, "from_hub", lambda _: tmp_path / "hub/model.safetensors")
    photo = next(scenes.with_suffix("").iterdir())
    wanted = gn_plugins.load(detection_run)(photo)
    for source in (tmp_path / "hub", "hf://nobody/shapes"):
        assert len(wanted) and torch.equal(gn_plugins.load(source)(photo).scores, wanted.scores)
    cli(
        *("train", *DETECTOR, "--train", scenes, "--weights", tmp_path / "hub"),
        *("--out", tmp_path / "run", "SOLVER.MAX_ITER=1"),
    )


@pytest.fixture
def tall_photos(scenes, tmp_path):
    """The scenes, so distorted that stretching them to squares often helps."""
    (tmp_path / "tall").mkdir()
    for path in scenes.with_suffix("").iterdir():
        Image.open(path).resize((64, 160)).save(tmp_path / "tall" / path.name)
    return tmp_path / "tall"


@pytest.mark.parametrize("form", [pytest.param("onnx", marks=needs_onnx), "torch", "detectron2"])
def test_an_export_chooses_its_shape_as_the_run_does(form, cli, detection_run, tall_photos):
    options = ["--format", form, "--out", tall_photos.with_name("out"), "--check-on", tall_photos]
    assert "detections agree" in cli("export", detection_run, *options, "TEST.BOTH_SHAPES=True")


def test_both_shapes_find_objects_in_the_pixels_of_the_image(detection_run, tall_photos):
    photos = sorted(tall_photos.iterdir())
    options = [[], ["INPUT.STRETCH", True], ["TEST.BOTH_SHAPES", True]]
    found = [gn_plugins.load(detection_run, opts=own)(photos) for own in options]
    winners = []
    for plain, stretched, chosen in zip(*found, strict=True):
        best = max(plain, stretched, key=lambda own: own.scores.square().sum())
        assert len(best) and torch.equal(chosen.pred_masks, best.pred_masks)
        winners.append(best is stretched)
    assert any(winners)


@needs_onnx
def test_a_tiled_model_names_its_tile_size(cli, scenes, tmp_path):
    import onnxruntime

    run = tmp_path / "run"
    cli("train", *DETECTOR, "--train", scenes, "--out", run, "SOLVER.MAX_ITER=1", "INPUT.TILE=48")
    cli("export", run, "--format", "onnx", "--out", tmp_path / "onnx", "INPUT.TILE", 0)
    session = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx")
    assert session.get_modelmeta().custom_metadata_map["tile_size"] == "48"


SIZE = ["INPUT.MIN_SIZE_TEST=64", "MODEL.PIXEL_STD=58,57,57"]
OTHERS = {
    "C4": (["coco/mask_rcnn_R_50_C4_gn_2x.yaml", *COMMON, *SLIM, *SIZE], "onnx"),
    "boxes": (
        [
            *DETECTOR,
            "MODEL.MASK_ON=False",
            "MODEL.WEIGHT_STANDARDIZATION=True",
            "MODEL.ROI_HEADS.NUM_CLASSES=3",
        ],
        "onnx",
    ),
    "RetinaNet": (
        [
            *("quick/retinanet_gn.yaml", *COMMON, *SIZE),
            *("MODEL.RETINANET.NUM_CLASSES=3", "INPUT.STRETCH=True"),
        ],
        "onnx",
    ),
    "stock RetinaNet": (
        [
            *("quick/retinanet_gn.yaml", *COMMON, *SIZE),
            *("MODEL.RETINANET.NUM_CLASSES=3", "INPUT.STRETCH=True"),
        ],
        "detectron2",
    ),
    "32 groups": (["coco/mask_rcnn_R_50_FPN_gn_ws_2x.yaml", *COMMON, *SLIM, *SIZE], "detectron2"),
    "up to res4": (
        [
            *("coco/mask_rcnn_R_50_FPN_gn_2x.yaml", *COMMON, *SLIM, *SIZE),
            *(
                "MODEL.RESNETS.OUT_FEATURES=['res3','res4']",
                "MODEL.FPN.IN_FEATURES=['res3','res4']",
            ),
            *("MODEL.RPN.IN_FEATURES=['p3','p4']", "MODEL.ROI_HEADS.IN_FEATURES=['p3','p4']"),
            *("MODEL.ANCHOR_GENERATOR.SIZES=[[16],[32]]", "MODEL.ROI_HEADS.NUM_CLASSES=1"),
        ],
        "detectron2",
    ),
    "32 groups and one class": (
        [
            "coco/mask_rcnn_R_50_FPN_gn_2x.yaml",
            *COMMON,
            *SLIM,
            *SIZE,
            "MODEL.ROI_HEADS.NUM_CLASSES=1",
        ],
        "detectron2",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=needs_onnx) if OTHERS[name][1] == "onnx" else name
        for name in OTHERS
    ],
)
def test_other_detectors_pass_their_own_check(name, cli, scenes, tmp_path):
    model, form = OTHERS[name]
    torch.manual_seed(0)
    weights = save_ours(tmp_path / "a.pth", cfg := config(*model), trained(cfg))
    options = ["--weights", weights, "--check-on", scenes]
    options += ["--threshold", 0, "--out", tmp_path / "out"]
    assert "detections agree" in cli("export", *model, "--format", form, *options)
    needs_code = name in ("stock RetinaNet", "32 groups", "up to res4")
    assert (tmp_path / "out/gn_model.py").exists() == needs_code


@pytest.mark.slow
@needs_onnx
def test_classifiers(cli, video_run, tmp_path):
    photos = write_tinted_noise(tmp_path / "photos", 2)
    cli(
        *("train", *RESNET, "--train", photos, "--out", tmp_path / "run"),
        *("SOLVER.MAX_ITER=10", "INPUT.MIN_SIZE_TEST=45"),
    )
    for run in (tmp_path / "run", video_run):
        said = cli("export", run, "--format", "onnx", "--out", tmp_path / f"{run.name}_onnx")
        assert float(said.split("at most ")[1][:7]) < 1e-3
    cli("export", tmp_path / "run", "--format", "torch", "--out", tmp_path / "torch")
    assert "R-CNNs" in cli(
        "export", video_run, "--format", "detectron2", "--out", tmp_path / "a", status=1
    )


def test_nothing_is_kept_or_replaced_when_it_goes_wrong(cli, detection_run, tmp_path, monkeypatch):
    def shifted(subject, folder):
        subject.cfg = subject.cfg.clone()
        subject.cfg.INPUT.update(MIN_SIZE_TEST=96)
        return right(subject, folder)

    right, command = FORMATS["torch"], ["export", detection_run, "--format", "torch", "--out"]
    assert "not an empty folder" in cli(*command, detection_run, status=1)
    assert "INPUT.TILE 0" in cli(*command, tmp_path / "out", "INPUT.TILE=64", status=1)
    monkeypatch.setitem(FORMATS, "torch", shifted)
    assert "does not match" in cli(*command, tmp_path / "out", status=1)
    monkeypatch.setitem(sys.modules, "onnx", None)
    command[command.index("torch")] = "onnx"
    assert "pip install onnx" in cli(*command, tmp_path / "out", status=1)
    assert not list(tmp_path.iterdir())


@needs_onnx
@pytest.mark.parametrize(("precision", "dtype"), [("fp16", np.float16), ("int8", np.int8)])
def test_a_lower_precision_is_scored_beside_the_run(precision, dtype, cli, tmp_path):
    import onnx

    photos, run = write_tinted_noise(tmp_path / "photos", 8), tmp_path / "run"
    cli("train", *RESNET, "--train", photos, "--out", run, "SOLVER.MAX_ITER=80")
    command = ["export", run, "--precision", precision, "--out", tmp_path / "out", "--format"]
    assert "for --format onnx" in cli(*command, "torch", status=1)
    assert "--check-on" in cli(*command, "onnx", status=1)
    said = cli(*command, "onnx", "--check-on", photos)
    of_run, of_file = map(float, re.findall(r"top-1 (\S+),", said))
    assert of_file >= of_run > 50
    model = onnx.load(tmp_path / "out/model.onnx")
    tensors = map(onnx.numpy_helper.to_array, model.graph.initializer)
    filters = [own for own in tensors if own.ndim == 4 and len(own) > 1]
    assert {own.dtype for own in filters} == {np.dtype(dtype)}
    assert "class_names" in {entry.key for entry in model.metadata_props}


@needs_onnx
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_convs_that_run_twice_are_int8_both_times(tmp_path):
    import onnx
    import onnxruntime

    from gn_plugins.export.precision import lower_precision

    class Twice(torch.nn.Sequential):
        def forward(self, x):
            return super().forward(x), super().forward(3 * x)

    model = Twice(torch.nn.Conv2d(3, 16, 3), torch.nn.BatchNorm2d(16), torch.nn.ReLU()).eval()
    model[0].weight.data *= torch.logspace(-2, 0, 16)[:, None, None, None]
    x = torch.rand(1, 3, 16, 16)
    path = tmp_path / "model.onnx"
    torch.onnx.export(model, (x,), path, input_names=["x"], opset_version=17, dynamo=False)
    lower_precision(path, "int8", [x.numpy()])

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "as_run.onnx")
    outputs = onnxruntime.InferenceSession(path, options).run(None, {"x": x.numpy()})
    kinds = [node.op_type for node in onnx.load(tmp_path / "as_run.onnx").graph.node]
    assert kinds.count("QLinearConv") == 2
    for output, expected in zip(outputs, model(x), strict=True):
        assert np.abs(output - expected.detach().numpy()).max() < 0.02 * expected.max()


@needs_onnx
def test_a_file_that_loses_a_point_is_not_kept(cli, detection_run, scenes, tmp_path, monkeypatch):
    import onnx

    from gn_plugins.export import precision

    command = ["export", detection_run, "--format", "onnx", "--precision"]
    scores = re.findall(r"box AP (\S+), mask AP", cli(*command, "fp16", "--out", tmp_path / "half"))
    assert float(scores[1]) == pytest.approx(float(scores[0]), abs=0.2) and float(scores[0]) > 1

    unlabelled = tmp_path / "unlabelled/test.json"
    shutil.copytree(scenes.with_suffix(""), unlabelled.with_suffix(""))
    coco = json.loads(scenes.read_text())
    del coco["annotations"]
    unlabelled.write_text(json.dumps(coco))
    options = ["--check-on", unlabelled, "--out", tmp_path / "out"]
    assert "labelled data" in cli(*command, "int8", *options, status=1)

    def spoil(path, *_):
        model = onnx.load(path)
        stem = next(own for own in model.graph.initializer if len(own.dims) == 4)
        stem.raw_data = bytes(len(stem.raw_data))
        onnx.save(model, path)

    monkeypatch.setattr(precision, "lower_precision", spoil)
    assert "loses more than 1 point" in cli(*command, "int8", "--out", tmp_path / "out", status=1)
    assert not (tmp_path / "out").exists()
