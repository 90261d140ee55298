"""--minutes with validation and --resume, and the end of a run's curves."""

import pytest
from detectron2.engine import HookBase
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gn_plugins
from gn_plugins.workflows import train
from gn_plugins.workflows.timing import Pace

from ..classifiers import RESNET, write_tinted_noise
from ..support import DETECTOR, config, metrics, results

HOUR = 3600


def validated(run, score="bbox/AP"):
    return {line["iteration"] + 1: line[score] for line in metrics(run) if score in line}


@pytest.mark.parametrize(("hours", "steps"), [(1, [6, 12, 18]), (4, [17])])
def test_slow_validation_is_spaced_out(hours, steps, cli, scenes, tmp_path, monkeypatch):
    """Of 25 hours, 21.75 are planned for, and 3.26 of those may go to validation."""
    monkeypatch.setattr(train, "measure_pace", lambda *_: Pace(HOUR, hours * HOUR))
    recipe = ["auto/detection_cpu.yaml", *DETECTOR[1:], "MODEL.BACKBONE.FREEZE_AT", 0]
    data = ["--train", scenes, "--val", scenes, "--out", tmp_path]
    said = cli("train", *recipe, *data, "--weights", "", "--minutes", 25 * 60)
    assert list(validated(tmp_path)) == steps
    assert ("every 6 steps" if hours == 1 else "only at the end") in said
    assert (tmp_path / "model_best.pth").exists()


def test_minutes_only_repeat_an_interrupted_command(cli, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(train, "measure_pace", lambda *_: Pace(HOUR, HOUR))
    run = tmp_path / "run"
    command = ["train", *DETECTOR, "--train", scenes, "--val", scenes, "SOLVER.CHECKPOINT_PERIOD=2"]
    resume = [*command, "--out", run, "--resume"]
    cli(*resume, "--minutes", 360)
    assert "has finished its 4 steps" in cli(*resume, "--minutes", 360, status=1)

    for name in ("results.json", "coco_results.json"):  # As if it were killed while it is scored.
        (run / name).unlink()
    cli(*resume, "--minutes", 360)
    assert "bbox" in results(run)
    (run / "model_final.pth").unlink()
    assert "Repeat --minutes 360" in cli(*resume, "--minutes", 30, status=1)
    assert "2 of 4 steps done" in cli(*resume, "--minutes", 360)

    said = cli(*resume, "--minutes", 300, status=1)
    assert f"--weights {run / 'model_final.pth'}" in said and "SOLVER.MAX_ITER above 4" in said
    cli(*command, "--weights", run / "model_final.pth", "--out", tmp_path / "on", "--minutes", 300)
    assert config(tmp_path / "on/config.yaml").SOLVER.MAX_ITER == len(metrics(tmp_path / "on")) == 3
    cli(*resume, "SOLVER.MAX_ITER=5")
    assert len(metrics(run)) == 5


def test_the_curves_end_with_the_last_models_score(tmp_path):
    class Spoil(HookBase):
        def after_step(self):
            if self.trainer.finished:
                self.trainer.model.linear.weight.data.neg_()

    data = write_tinted_noise(tmp_path / "data", 8, faintest=50)
    run = tmp_path / "run"
    opts = [*RESNET[1:], "TEST.KEEP_BEST", True, "TEST.EVAL_PERIOD", 15, "SOLVER.MAX_ITER", 30]
    for _ in range(2):  # The second time, model_final.pth holds the best weights.
        best = gn_plugins.train(
            RESNET[0], train=data, val=data, out=run, opts=opts, hooks=[Spoil()], resume=True
        )
        curve = validated(run, "classification/top1")
        assert best["classification"]["top1"] == curve[15] > curve[30]
        events = EventAccumulator(str(run)).Reload().Scalars("classification/top1")
        assert {event.step + 1: event.value for event in events} == pytest.approx(curve)
