import json
import shutil
from copy import deepcopy

import pytest
import torch
from detectron2.modeling import build_model
from detectron2.solver import build_lr_scheduler, build_optimizer
from detectron2.utils.events import EventStorage
from PIL import Image

import gn_plugins
from gn_plugins.data.loaders import TrainingSamples
from gn_plugins.data.sampling import SampleStream
from gn_plugins.data.sources import read_dataset
from gn_plugins.tasks import task_of

from ..easy_data import shapeset_example
from ..support import (
    COMMON,
    DETECTOR,
    SLIM,
    VIDEO_MODEL,
    ZOO,
    config,
    detection_sample,
    final_weights,
    metrics,
    results,
)


def trainer_on(batches, cfg, scenes, folder):
    class Given(gn_plugins.Trainer):
        build_train_loader = staticmethod(lambda cfg: batches)

    cfg.merge_from_list(["DATASETS.TRAIN", (str(scenes),), "OUTPUT_DIR", str(folder)])
    return Given(cfg)


def test_steps_equal_detectron2s_own_optimizer_and_schedule(scenes, tmp_path):
    cfg = config(
        *DETECTOR, "SOLVER.OPTIMIZER", "SGD", "SOLVER.MAX_ITER", "5", "SOLVER.WARMUP_ITERS", "2"
    )
    cfg.SOLVER.merge_from_list(
        ["LR_SCHEDULER_NAME", "WarmupMultiStepLR", "STEPS", (3,), "BIAS_LR_FACTOR", 2.0]
    )
    batches = [
        [detection_sample(64, 64, 2 * step + index) | {"seed": step} for index in range(2)]
        for step in range(5)
    ]
    trainer = trainer_on(batches, cfg, scenes, tmp_path)
    stock = deepcopy(trainer.model)
    trainer.train()
    optimizer = build_optimizer(cfg, stock)
    schedule = build_lr_scheduler(cfg, optimizer)
    with EventStorage():
        for batch in batches:
            optimizer.zero_grad()
            sum(stock(batch).values()).backward()
            optimizer.step()
            schedule.step()
    torch.testing.assert_close(trainer.model.state_dict(), stock.state_dict())


def test_bf16_keeps_rois_exact_and_the_loss_close(scenes, tmp_path):
    losses, seen = [], set()
    for mixed in ("False", "True"):
        cfg = config(*DETECTOR, "SOLVER.AMP.ENABLED", mixed, "SOLVER.MAX_ITER", "1")
        batch = [detection_sample(64, 64) | {"seed": 0}]
        trainer = trainer_on([batch], cfg, scenes, tmp_path / mixed)
        trainer.model.roi_heads.box_pooler.level_poolers[0].register_forward_pre_hook(
            lambda _, args: seen.add(("pooled", args[0].dtype))
        )
        trainer.model.backbone.fpn_output2.register_forward_hook(
            lambda *args: seen.add(("conv", args[2].dtype))
        )
        trainer.train()
        losses.append(trainer.storage.history("loss_rpn_cls").latest())
    assert seen == {("pooled", torch.float32), ("conv", torch.float32), ("conv", torch.bfloat16)}
    assert losses[1] == pytest.approx(losses[0], rel=0.02)


def test_running_out_of_memory_names_the_setting(cli, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "group_norm", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    message = cli("train", *DETECTOR, "--train", scenes, "--out", tmp_path, status=1)
    assert "Out of memory. Lower SOLVER.MICRO_BATCH from 2" in message


def test_the_run_folder_holds_config_metrics_log_and_tensorboard(detection_run):
    cfg = config(detection_run / "config.yaml")
    assert cfg.MODEL.CLASS_NAMES == ["triangle", "parallelogram", "ellipse"]
    assert (cfg.MODEL.ROI_HEADS.NUM_CLASSES, cfg.INPUT.MASK_FORMAT) == (3, "bitmask")
    losses = [line["total_loss"] for line in metrics(detection_run)]
    assert sum(losses[-10:]) < sum(losses[:10])
    assert "step 19" in (detection_run / "log.txt").read_text()
    # A later file holds the final scores.
    assert min(detection_run.glob("events.out.tfevents.*")).stat().st_size > 1000


def test_epochs_set_the_length(cli, scenes, tmp_path):
    cli("train", *DETECTOR, "--train", scenes, "--out", tmp_path, "--epochs", "1")
    assert len(metrics(tmp_path)) == 4  # Seven images, two a step.


@pytest.mark.slow
def test_periodic_evaluation_keeps_the_best_and_does_not_change_the_run(cli, scenes, tmp_path):
    cli("train", *DETECTOR, "--train", scenes, "--out", tmp_path / "plain", "SOLVER.MAX_ITER", "30")
    options = ["SOLVER.MAX_ITER", "30", "TEST.EVAL_PERIOD", "10"]
    cli("train", *DETECTOR, "--train", scenes, "--val", scenes, "--out", tmp_path, *options)
    torch.testing.assert_close(
        final_weights(tmp_path), final_weights(tmp_path / "plain"), rtol=0, atol=0
    )
    scores = [line["bbox/AP"] for line in metrics(tmp_path) if "bbox/AP" in line]
    assert scores[-1] == results(tmp_path)["bbox"]["AP"]
    cli("eval", tmp_path, "--weights", tmp_path / "model_best.pth", "--out", tmp_path / "best")
    assert len(scores) == 3
    assert results(tmp_path / "best")["bbox"]["AP"] == max(scores) > 0


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("coco/mask_rcnn_R_50_FPN_gn_2x.yaml", "FREEZE_AT 2"),
        ("coco/mask_rcnn_R_50_C4_frozenbn_2x.yaml", "FrozenBN"),
    ],
)
def test_random_weights_that_would_stay_frozen_are_refused(name, setting, cli, scenes, tmp_path):
    assert setting in cli(
        "train", name, "--train", scenes, "--out", tmp_path, "MODEL.WEIGHTS", "", status=1
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["COCO-Detection/faster_rcnn_R_50_C4_1x", "Misc/cascade_mask_rcnn_R_50_FPN_1x"]
)
def test_detectron2s_own_files_train_and_evaluate(name, cli, scenes, tmp_path):
    scratch = ["MODEL.WEIGHTS", "", "MODEL.RESNETS.NORM", "GN"]
    scratch += ["MODEL.BACKBONE.FREEZE_AT", "0", *SLIM, *COMMON]
    short = ["SOLVER.IMS_PER_BATCH", "2", "SOLVER.MAX_ITER", "1"]
    short += ["INPUT.MIN_SIZE_TRAIN", "64", "INPUT.MIN_SIZE_TEST", "64"]
    cli(
        *("train", ZOO / f"{name}.yaml"),
        *("--train", scenes, "--val", scenes, "--out", tmp_path, *scratch, *short),
    )
    assert ("segm" in results(tmp_path)) == ("mask" in name)


@pytest.mark.slow
def test_bn_statistics_are_recomputed_for_the_final_weights(cli, motions, tmp_path):
    batch_norm = ["MODEL.RESNETS.NORM", "BN", "MODEL.GN.NUM_GROUPS", "32", "SOLVER.MAX_ITER", "2"]
    cli(
        *("train", *VIDEO_MODEL, *batch_norm),
        *("--train", motions, "--out", tmp_path, "TEST.PRECISE_BN.NUM_ITER", "3"),
    )
    cfg = config(tmp_path / "config.yaml")
    model = build_model(cfg)
    model.load_state_dict(final_weights(tmp_path))
    samples = TrainingSamples(
        read_dataset(str(motions)).records, task_of(cfg).data.mapper(cfg, True)
    )
    clips = torch.stack(
        [samples[SampleStream([1.0] * 8, 1)[place]]["image"] for place in range(12)]
    )
    stem = model.backbone.blocks[0]
    outputs = stem.conv(model.normalize(clips)).transpose(0, 1).flatten(1)
    torch.testing.assert_close(stem.norm.running_mean, outputs.mean(1), rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(stem.norm.running_var, outputs.var(1), rtol=1e-3, atol=1e-5)


def test_a_broken_training_video_is_passed_over_until_too_many_are(cli, motions, tmp_path):
    data = shutil.copytree(motions, tmp_path / "data")
    command = ["train", *VIDEO_MODEL, "--train", data, "SOLVER.MAX_ITER", "3"]
    (data / "up/up_000.mp4").write_bytes(b"not a video")
    assert "1 training files were unreadable" in cli(*command, "--out", tmp_path / "one")
    assert "up_000.mp4" in (tmp_path / "one/log.txt").read_text()
    (data / "left/left_001.mp4").write_bytes(b"")
    assert "2 of 8 training files are unreadable" in cli(
        *command, "--out", tmp_path / "two", status=1
    )
    cli(*command, "--out", tmp_path / "two", "--resume", "--skip-bad")
    assert len(metrics(tmp_path / "two")) == 3


def test_labels_counted_from_one_are_refused_for_a_400_class_config(cli, motions, tmp_path):
    (tmp_path / "list.txt").write_text("up/up_000.mp4 400\nup/up_001.mp4 1\n")
    message = cli(
        *("train", *VIDEO_MODEL),
        *("--train", tmp_path / "list.txt", "--root", motions, "--out", tmp_path),
        status=1,
    )
    assert "400 classes" in message


@pytest.mark.slow
def test_images_train_on_the_same_trainer(cli, tmp_path):
    for index in range(6):
        (tmp_path / f"data/{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(shapeset_example(0, index)[0]).save(
            tmp_path / f"data/{index % 2}/{index}.PNG"
        )
    small = [*SLIM, *COMMON]
    small += ["INPUT.CROP_SIZE", "32", "INPUT.MIN_SIZE_TEST", "36", "SOLVER.IMS_PER_BATCH", "4"]
    data = ["--train", tmp_path / "data", "--val", tmp_path / "data"]
    cli(
        *("train", "imagenet/resnet_50_gn.yaml", *data),
        *("--out", tmp_path / "run", *small, "SOLVER.MAX_ITER", "2"),
    )
    cli("predict", tmp_path / "run", tmp_path / "data", "--out", tmp_path / "out")
    scored, predicted = (
        json.loads((tmp_path / name / "predictions.json").read_text()) for name in ("run", "out")
    )
    assert results(tmp_path / "run")["classification"]["scored"] == 6
    assert [entry["top"] for entry in scored] == [entry["top"] for entry in predicted]
