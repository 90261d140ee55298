import json
import logging
import os
import random
import shutil
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor, HookBase
from PIL import Image

import gn_plugins
from gn_plugins.data.sources import read_dataset
from gn_plugins.errors import InputError

from ..classifiers import RESNET, write_tinted_noise
from ..support import best_of_each_box, final_weights, metrics, results


@pytest.fixture
def train(tmp_path):
    data = write_tinted_noise(tmp_path / "data", 3)

    def run(*options, out="run", **arguments):
        opts = [*RESNET[1:], "SOLVER.MAX_ITER", 4, *options]
        return gn_plugins.train(RESNET[0], train=data, out=tmp_path / out, opts=opts, **arguments)

    return run


def global_state():
    loggers = [
        (own.level, list(own.handlers)) for own in map(logging.getLogger, (None, "gn_plugins"))
    ]
    generators = (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        torch.get_rng_state().tolist(),
    )
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    settings = torch.backends.cudnn.benchmark, torch.get_num_threads(), torch.is_grad_enabled()
    return (
        loggers,
        generators,
        handlers,
        settings,
        warnings.showwarning,
        dict(os.environ),
        signal.pthread_sigmask(signal.SIG_BLOCK, []),
    )


def test_train_returns_its_results_and_changes_no_global_state(train, tmp_path):
    val = write_tinted_noise(tmp_path / "val", 2, 1)
    train(out="imports")  # Libraries set things up when they are first used.
    before = global_state()
    found = train(
        *("CUDNN_BENCHMARK", True, "TEST.EVAL_PERIOD", 2),
        *("MONITOR.PERIOD", 2, "DATALOADER.NUM_WORKERS", 1),
        val=val,
    )
    model = gn_plugins.load(tmp_path / "run")
    probabilities = model(val / "red/0.png")
    with pytest.raises(InputError, match="already holds a run"):
        train()
    assert global_state() == before
    assert found == results(tmp_path / "run")
    (entry,) = (
        e
        for e in json.loads((tmp_path / "run/predictions.json").read_text())
        if e["file_name"] == "red/0.png"
    )
    assert probabilities[model.class_names.index("red")].item() == pytest.approx(
        entry["label_score"]
    )


def test_it_trains_outside_the_main_thread(train):
    with ThreadPoolExecutor() as pool:
        assert pool.submit(train).result() == {}


def test_a_detector_agrees_with_detectron2s_predictor_on_every_kind_of_input(detection_run, scenes):
    path, model = scenes.with_suffix("") / "00001.png", gn_plugins.load(detection_run, "cpu")
    cfg = get_cfg()
    gn_plugins.add_gn_config(cfg)
    cfg.merge_from_file(str(detection_run / "config.yaml"))
    rgb = np.asarray(Image.open(path).convert("RGB"))
    expected = DefaultPredictor(cfg)(rgb[:, :, ::-1])["instances"]
    expected = expected[best_of_each_box(expected.pred_boxes.tensor)]
    assert len(expected) > 0 and model.class_names == read_dataset(str(scenes)).classes
    for found in [model(path), *model([str(path), Image.open(path), rgb])]:
        torch.testing.assert_close(
            (found.pred_boxes.tensor, found.scores, found.pred_masks),
            (expected.pred_boxes.tensor, expected.scores, expected.pred_masks),
        )
    assert model([]) == []


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (np.zeros((8, 8, 3)), "RGB uint8 array"),
        (np.zeros((3, 8, 8), np.uint8), "RGB uint8 array"),
        ("absent.png", "absent.png"),
    ],
)
def test_other_input_is_refused(given, message, detection_run):
    with pytest.raises(InputError, match=message):
        gn_plugins.load(detection_run)(given)


def test_a_video_model_takes_a_path(video_run, motions):
    model = gn_plugins.load(video_run)
    entry = json.loads((video_run / "predictions.json").read_text())[0]
    assert model(motions / entry["file_name"]).max().item() == pytest.approx(
        entry["top"][0]["score"]
    )


def test_a_checkpoint_opens_without_its_folder(train, tmp_path):
    train("TEST.EVAL_PERIOD", 2, val=write_tinted_noise(tmp_path / "val", 1, 1))
    for name in ("model_best.pth", "model_final.pth"):
        model = gn_plugins.load(shutil.copy(tmp_path / "run" / name, tmp_path))
        torch.testing.assert_close(model.model.state_dict(), torch.load(tmp_path / name)["model"])


class Counter(HookBase):
    def __init__(self, interrupt_at=None):
        self.steps, self.interrupt_at = [], interrupt_at

    def after_step(self):
        self.steps.append(self.trainer.iter)
        if self.trainer.iter == self.interrupt_at:
            signal.raise_signal(signal.SIGINT)

    def after_train(self):
        self.found_final = self.trainer.folder.final.exists()

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def invert(pixels):
    return 255 - pixels if torch.rand(()) < 0.5 else pixels


@pytest.mark.slow
def test_hooks_and_augmentations_survive_an_interruption(train, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(hooks=[Counter(interrupt_at=1)], augmentations=[invert])
    assert len(metrics(tmp_path / "run")) == 2
    with pytest.raises(InputError, match="the augmentations"):
        train(resume=True)
    train(hooks=[hook := Counter()], augmentations=[invert], resume=True)
    assert hook.steps == [0, 1, 2, 3] and hook.found_final
    train(out="whole", augmentations=[invert])
    train(out="plain")
    resumed, whole, plain = (
        final_weights(tmp_path / name)["linear.weight"] for name in ("run", "whole", "plain")
    )
    assert torch.equal(resumed, whole) and not torch.equal(resumed, plain)


def test_a_hooks_odd_state_does_not_spoil_the_checkpoint(train, tmp_path, caplog):
    class Odd(HookBase):
        def state_dict(self):
            return {"generator": random.Random()}

    train(hooks=[Odd()])
    assert "The state of Odd is not saved" in caplog.text
    assert gn_plugins.load(tmp_path / "run").class_names == ["blue", "green", "red"]
