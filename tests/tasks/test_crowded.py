"""Images with more than COCO's 100 objects."""

import json

import numpy as np
import pytest
import torch

from ..easy_data import write_coco
from ..support import DETECTOR, config, results


def tray(path, count):
    objects = [(0, 1 + 10 * (index % 20), 1 + 10 * (index // 20), 8, 8) for index in range(count)]
    pixels = np.random.default_rng(count).integers(256, size=(150, 200, 3), dtype=np.uint8)
    return write_coco(path, [(pixels, objects)], ["washer"])


def found(folder):
    return len(json.loads((folder / "coco_results.json").read_text()))


@pytest.mark.parametrize(("count", "limit"), [(100, 100), (101, 200), (300, 500)])
def test_perfect_boxes_score_100(count, limit, cli, tmp_path):
    data = tray(tmp_path / "tray.json", count)
    perfect = [item | {"score": 0.9} for item in json.loads(data.read_text())["annotations"]]
    (tmp_path / "perfect.json").write_text(json.dumps(perfect))
    cli("eval", "--predictions", tmp_path / "perfect.json", "--val", data, "--out", tmp_path)
    scores = results(tmp_path)
    assert (scores["bbox"]["AP"], scores["segm"]["AP"], scores["max_detections"]) == pytest.approx(
        (100, 100, limit)
    )


@pytest.mark.slow
def test_the_limits_follow_the_data(cli, tmp_path):
    sparse, dense = tray(tmp_path / "sparse.json", 100), tray(tmp_path / "dense.json", 300)
    model = [*DETECTOR, "SOLVER.MAX_ITER=1", "INPUT.MIN_SIZE_TEST=150", "MODEL.MASK_ON=False"]
    given = model.index("MODEL.RPN.POST_NMS_TOPK_TEST")
    del model[given : given + 2]
    for data in (sparse, dense):
        cli("train", *model, "--train", data, "--out", tmp_path / data.stem)
    limits = [config(tmp_path / name / "config.yaml") for name in ("sparse", "dense")]
    assert [
        (cfg.TEST.DETECTIONS_PER_IMAGE, cfg.MODEL.RPN.POST_NMS_TOPK_TRAIN) for cfg in limits
    ] == [
        (100, 128),
        (500, 2000),
    ]
    cli("predict", tmp_path / "dense", tmp_path / "dense_1.png", "--out", tmp_path / "a")
    cli("eval", tmp_path / "sparse", "--val", dense, "--out", tmp_path / "b")
    cli(
        *("eval", tmp_path / "sparse", "--val", dense, "--out", tmp_path / "c"),
        "TEST.DETECTIONS_PER_IMAGE=120",
    )
    assert (
        found(tmp_path / "a") > 300 and found(tmp_path / "b") > 300 and found(tmp_path / "c") == 120
    )

    # A model that is sure of everything, on an image whose count nobody has told it.
    checkpoint = torch.load(tmp_path / "sparse/model_final.pth")
    checkpoint["model"]["roi_heads.box_predictor.cls_score.bias"][0] = 9
    torch.save(checkpoint, tmp_path / "sure.pth")
    command = ["predict", tmp_path / "sparse", tmp_path / "dense_1.png"]
    command += ["--weights", tmp_path / "sure.pth"]
    assert "again with" in cli(*command, "--out", tmp_path / "d", "--threshold=1")
    assert found(tmp_path / "d") > 300
