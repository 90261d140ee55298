"""detectron2's other models, from training to predictions on files that they have not seen."""

import json
import shutil

import numpy as np
import pytest
import torch
import yaml
from detectron2.modeling import GeneralizedRCNNWithTTA, build_model
from detectron2.structures import Keypoints
from detectron2.utils.events import EventStorage
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import gn_plugins
from gn_plugins.data.sources import read_dataset
from gn_plugins.layers import GroupNorm
from gn_plugins.tasks import task_of
from gn_plugins.tasks.segmentation.segments import as_prediction

from ..easy_data import COLOURS, add_keypoints, write_panoptic, write_segments, write_tiles
from ..support import DETECTOR, ZOO, config, detection_sample, results, scores

TINY = [*DETECTOR[1:], "MODEL.SEM_SEG_HEAD.CONVS_DIM=8"]
TINY += ["MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS=8,8", "SOLVER.BASE_LR=0.006", "SOLVER.WARMUP_ITERS=5"]


def tiles(path, count, seed):
    return write_tiles(path / "tiles.json", count, seed, COLOURS)


@pytest.fixture
def through_every_command(cli, tmp_path):
    def run(name, write, steps, *options):
        run, train, val = (
            tmp_path / "run",
            write(tmp_path / "train", 24, 0),
            write(tmp_path / "val", 6, 1),
        )
        assert "ready to use" in cli("check", val, "--out", tmp_path)
        cli(
            *("train", name, *TINY, *options, f"SOLVER.MAX_ITER={steps}"),
            *("--train", train, "--val", val, "--out", run),
        )
        cli("eval", run, "--out", tmp_path / "again")
        assert scores(tmp_path / "again") == scores(run)
        photo = min((tmp_path / "val").rglob("tiles_1.png"))
        said = cli("predict", run, photo, "--out", tmp_path / "new", "--threshold", 0.1)
        assert "red" in said and (tmp_path / "new/tiles_1_pred.png").exists()
        cli("report", run, "--out", tmp_path / "report.html")
        model = gn_plugins.load(run)
        norms = {
            type(layer) for layer in model.model.modules() if isinstance(layer, torch.nn.GroupNorm)
        }
        assert norms == {GroupNorm}
        return results(run), model(photo)

    return run


@pytest.mark.slow
def test_retinanet(through_every_command):
    found, instances = through_every_command("quick/retinanet_gn.yaml", tiles, 150)
    assert found["bbox"]["AP50"] > 60 and "segm" not in found
    assert instances.pred_classes[0] == 0


@pytest.mark.slow
def test_cascade(through_every_command):
    found, instances = through_every_command("quick/cascade_mask_rcnn_gn.yaml", tiles, 100)
    assert min(found["bbox"]["AP50"], found["segm"]["AP50"]) > 60
    assert instances.pred_masks.shape[1:] == (64, 64)


@pytest.mark.slow
def test_keypoints_score_as_in_pycocotools(through_every_command, tmp_path):
    found, instances = through_every_command(
        "quick/keypoint_rcnn_gn.yaml",
        lambda *a: add_keypoints(tiles(*a)),
        200,
        "TEST.KEYPOINT_OKS_SIGMAS=0.1,0.1,0.1",
    )
    assert found["keypoints"]["AP50"] > 50
    left, right, _ = instances.pred_keypoints[0, :, 0]
    assert left < right
    truth = COCO(tmp_path / "val/tiles.json")
    truth.dataset["info"] = {}
    evaluation = COCOeval(
        truth, truth.loadRes(str(tmp_path / "run/coco_results.json")), "keypoints"
    )
    evaluation.params.kpt_oks_sigmas = np.full(3, 0.1)
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    assert found["keypoints"]["AP"] == pytest.approx(100 * evaluation.stats[0])


@pytest.mark.slow
def test_semantic_segmentation_scores_the_pixels_that_it_returns(through_every_command, tmp_path):
    found, _ = through_every_command("quick/semantic_fpn_gn.yaml", write_segments, 200)
    names = sorted(path.name for path in (tmp_path / "val/images").iterdir())
    said = torch.stack(
        gn_plugins.load(tmp_path / "run")([tmp_path / "val/images" / name for name in names])
    ).numpy()
    true = np.stack([Image.open(tmp_path / "val/masks" / name) for name in names])
    ious = [((said == c) & (true == c)).sum() / ((said == c) | (true == c)).sum() for c in range(3)]
    assert found["sem_seg"]["mIoU"] == pytest.approx(100 * np.mean(ious))
    assert min(ious) > 0.7


@pytest.mark.slow
def test_panoptic_segmentation(through_every_command):
    found, (ids, segments) = through_every_command(
        "quick/panoptic_fpn_gn.yaml",
        write_panoptic,
        150,
        "MODEL.ROI_BOX_HEAD.NUM_CONV=0",
        "MODEL.ROI_BOX_HEAD.FC_DIM=64",
    )
    assert min(found["panoptic_seg"][name] for name in ("PQ_th", "PQ_st")) > 40
    assert ids.shape == (64, 64) and {segment["category_id"] for segment in segments} == {0, 2}


def test_panoptic_quality_of_a_worked_example(tmp_path):
    dataset = read_dataset(str(write_panoptic(tmp_path, 1, 0)))
    dataset.records[0] |= {"height": 1, "width": 20}
    # Two red things, a crowd of green ones, the ground, and unlabelled pixels.
    true = [1] * 4 + [2] * 4 + [3] * 3 + [4] * 6 + [0] * 3
    said = [1] * 3 + [2] * 3 + [0] * 2 + [3] * 3 + [4] * 7 + [5] * 2
    Image.fromarray(np.array([true], np.uint8)).save(dataset.records[0]["labels_file"])
    dataset.records[0]["segments"] = [
        {"id": i, "category_id": c, "iscrowd": i == 3} for i, c in enumerate([0, 0, 1, 2], 1)
    ]
    cfg = config("quick/panoptic_fpn_gn.yaml", "MODEL.ROI_HEADS.NUM_CLASSES=2")
    found = task_of(cfg).evaluator.score(
        cfg, dataset, [as_prediction(np.array([said]), enumerate([0, 0, 1, 2, 1], 1))]
    )["panoptic_seg"]
    # One red thing matches at 3/4, one is missed and one is false. Neither green one counts.
    assert (found["PQ-red"], found["PQ-green"], found["PQ-ground"]) == (37.5, None, 100)
    assert found["PQ"] == 68.75


@pytest.mark.parametrize(
    "name", ["retinanet", "cascade_mask_rcnn", "keypoint_rcnn", "semantic_fpn", "panoptic_fpn"]
)
def test_a_batch_has_the_mean_loss_of_its_images_alone(name):
    torch.manual_seed(0)
    model, samples = (
        build_model(config(f"quick/{name}_gn.yaml", *TINY)),
        [detection_sample(64, 64), detection_sample(90, 130, 1)],
    )
    for seed, sample in enumerate(samples):
        sample |= {"seed": seed, "sem_seg": sample["instances"].gt_masks.tensor[0].long()}
        sample["instances"].gt_keypoints = Keypoints(torch.tensor([[[20.0, 20, 2]] * 17]))
    with EventStorage():
        both, first, second = model(samples), model(samples[:1]), model(samples[1:])
    assert sum(both.values()) > 0
    torch.testing.assert_close(both, {name: (first[name] + second[name]) / 2 for name in first})


@pytest.mark.parametrize(
    "name",
    ["COCO-Detection/retinanet_R_50_FPN_1x", "COCO-PanopticSegmentation/panoptic_fpn_R_50_1x"],
)
def test_a_zoo_config_gets_our_builders_and_its_run_names_them(name, cli, tmp_path):
    data = write_panoptic(tmp_path / "data", 2, 0) if "panoptic" in name else tiles(tmp_path, 2, 0)
    norms = [f"MODEL.{part}.NORM=GN" for part in ("RESNETS", "FPN", "RETINANET")]
    scratch = ["--weights", "", "MODEL.BACKBONE.FREEZE_AT=0"]
    scratch += ["MODEL.RESNETS.WIDTH_PER_GROUP=4", "SOLVER.IMS_PER_BATCH=2"]
    cli(
        *("train", ZOO / f"{name}.yaml", *TINY, *norms, *scratch),
        *("SOLVER.MAX_ITER=1", "--train", data, "--out", tmp_path / "run"),
    )
    named, model = (
        yaml.safe_load((tmp_path / "run/config.yaml").read_text())["MODEL"],
        gn_plugins.load(tmp_path / "run").model,
    )
    assert named["META_ARCHITECTURE"] == type(model).__name__ and type(model).__name__.startswith(
        "GN"
    )
    assert {
        layer.num_groups for layer in model.modules() if isinstance(layer, torch.nn.GroupNorm)
    } == {2}


def test_test_time_augmentation_is_detectron2s(cli, detection_run, scenes, tmp_path):
    options = ["TEST.AUG.ENABLED=True", "TEST.AUG.MIN_SIZES=48,64"]
    cli("eval", detection_run, *options, "--out", tmp_path / "eval")
    assert 1 < results(tmp_path / "eval")["segm"]["AP"] != results(detection_run)["segm"]["AP"]
    photo = scenes.with_suffix("") / "00000.png"
    cli("predict", detection_run, photo, *options, "--out", tmp_path / "new")
    model = gn_plugins.load(detection_run, opts=options)
    with torch.no_grad():
        expected = GeneralizedRCNNWithTTA(model.cfg, model.model)([{"file_name": str(photo)}])[0][
            "instances"
        ]
    found = json.loads((tmp_path / "new/coco_results.json").read_text())
    assert found and [item["score"] for item in found] == pytest.approx(expected.scores.tolist())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda d: (d / "classes.txt").unlink(), "needs a classes.txt"),
        (lambda d: (d / "images/tiles_1.png").unlink(), "no image has the name of this mask"),
        (lambda d: Image.new("L", (9, 9)).save(d / "masks/tiles_1.png"), "its mask is 9x9"),
        (
            lambda d: Image.new("L", (64, 64), 7).save(d / "masks/tiles_1.png"),
            "no class or segment: 7",
        ),
        (
            lambda d: shutil.copy(d / "classes.txt", d / "masks/tiles_1.png"),
            "cannot be read as a PNG",
        ),
    ],
)
def test_a_bad_mask_is_named_before_training(spoil, message, cli, tmp_path):
    spoil(write_segments(tmp_path / "data", 2, 0))
    command = ["train", "quick/semantic_fpn_gn.yaml", *TINY]
    command += ["--train", tmp_path / "data", "--out", tmp_path / "run"]
    assert message in cli(*command, status=1)
    assert not (tmp_path / "run").exists()
