"""A run's length under --minutes, its validations, and the end of its curves."""

import shutil
import time

import pytest
from detectron2.engine import HookBase
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gn_plugins
from gn_plugins.engine.checkpoint import Pace
from gn_plugins.engine.hooks import clock, validation
from gn_plugins.engine.inference import Evaluation, Evaluator
from gn_plugins.errors import InputError, Stopped
from gn_plugins.workflows import preparation, timing, train

from ..classifiers import RESNET, write_tinted_noise
from ..support import config, load_settings, metrics, results

HOUR = 3600


def validated(run, score="classification/top1"):
    return {line["iteration"] + 1: line[score] for line in metrics(run) if score in line}


class Machine(HookBase):
    """A clock on which steps and validations take hours, so that real time does not count."""

    def __init__(self):
        self.now = 0
        self.hours_of_step = lambda step: 1
        self.validation_hours = 1
        self.validations = 0

    def monotonic(self):
        return self.now

    def before_step(self):
        self.now += HOUR * self.hours_of_step(self.trainer.iter)


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    evaluate = Evaluator.evaluate

    def slowly(evaluator):
        machine.validations += 1
        machine.now += HOUR * machine.validation_hours
        return evaluate(evaluator)

    monkeypatch.setattr(Evaluator, "evaluate", slowly)
    monkeypatch.setattr(clock, "time", machine)
    monkeypatch.setattr(validation, "time", machine)
    monkeypatch.setattr(
        train, "measure_pace", lambda *_: Pace(HOUR, HOUR * machine.validation_hours)
    )
    return machine


@pytest.fixture
def fit(machine, tmp_path):
    """Trains a tiny classifier on the machine, with a shipped recipe that validates four times."""
    data = write_tinted_noise(tmp_path / "data", 4)
    recipe = ["auto/images_cpu.yaml", *RESNET[1:], "MODEL.BACKBONE.FREEZE_AT", 0]
    recipe += ["MODEL.GN.NUM_GROUPS", 2, "SOLVER.KEEP_CHECKPOINTS", 9]

    def run(name, *opts, hooks=(), **arguments):
        arguments = {"train": data, "val": data, "weights": "", **arguments}
        opts = [*recipe[1:], *opts]
        gn_plugins.train(
            recipe[0], out=tmp_path / name, opts=opts, hooks=[machine, *hooks], **arguments
        )
        return tmp_path / name

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    "hours_of_step",
    [
        lambda step: 1,
        lambda step: 0.5,
        lambda step: 1 if step < 30 else 3,
        lambda step: 10 if step == 0 else 2 if step < 15 else 0.7,
    ],
    ids=["as timed", "faster", "busy later", "busy at first"],
)
def test_a_run_ends_on_time_with_its_rate_decayed(hours_of_step, machine, fit):
    machine.hours_of_step = hours_of_step
    run = fit("run", minutes=100 * 60)
    assert 96 < machine.now / HOUR < 102
    curve = rates(run)
    assert curve[-1] < 0.02 * max(curve) < 0.1 * curve[len(curve) // 2]
    assert config(run / "config.yaml").SOLVER.MAX_ITER == len(curve) == max(validated(run))


def rates(run):
    return [line["lr"] for line in metrics(run)]


@pytest.mark.slow
@pytest.mark.parametrize("kept", ["model_0000000.pth", "model_0000019.pth"])
@pytest.mark.parametrize("repeats_minutes", [False, True])
def test_lost_checkpoints_leave_the_length_as_it_was(kept, repeats_minutes, machine, fit, tmp_path):
    machine.hours_of_step = lambda step: 0.5  # So the plan is not the length.
    options = ["SOLVER.CHECKPOINT_PERIOD", 10, "TEST.EVAL_PERIOD", 0]
    whole = fit("whole", *options, minutes=30 * 60)
    resumed = shutil.copytree(whole, tmp_path / "resumed")
    for path in [*resumed.glob("model_*.pth"), *resumed.glob("*s.json")]:
        if path.name not in (kept, "metrics.json"):
            path.unlink()
    if repeats_minutes:
        fit("resumed", *options, minutes=30 * 60, resume=True)
    else:
        gn_plugins.train(resumed / "config.yaml", resume=True, hooks=[machine])
    assert 55 < len(rates(resumed)) == len(rates(whole))
    assert rates(resumed) == pytest.approx(rates(whole), abs=0.05 * max(rates(whole)))
    assert len(rates(whole)) == config(resumed / "config.yaml").SOLVER.MAX_ITER


@pytest.mark.slow
def test_a_pause_costs_its_time_but_not_the_warm_up(machine, fit):
    options = ["SOLVER.WARMUP_ITERS", 20, "TEST.EVAL_PERIOD", 0]
    machine.hours_of_step = lambda step: 31 if step == 3 else 1
    paused = rates(fit("run", *options, minutes=100 * 60))
    assert 98 < machine.now / HOUR < 101 and len(paused) in (68, 69)
    assert 0.19 < paused.index(max(paused)) / len(paused) < 0.25


def test_too_few_minutes_are_refused_before_the_weights_are_converted(machine, fit, monkeypatch):
    weights = fit("first", "SOLVER.MAX_ITER", 1)
    for module in (train, preparation):
        monkeypatch.setattr(module, "conversion_for", lambda *_: pytest.fail)
    with pytest.raises(InputError, match=r"too short.* Give 24\d or more"):
        fit("run", minutes=90, weights=weights)


def test_a_slow_conversion_leaves_half_of_the_time_for_training(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 1000)
    settings = timing.fit_length(load_settings(RESNET[0]), Pace(1, 20, left=100), deadline=900)
    assert settings["SOLVER.MAX_ITER"] == 40


@pytest.mark.slow
def test_an_interrupted_run_gets_the_rest_of_its_time(machine, fit):
    class Interrupt(HookBase):
        def after_step(self):
            self.trainer.interruptions.signal = 2 * (self.trainer.steps_done == 10)

    with pytest.raises(Stopped):
        fit("run", minutes=40 * 60, hooks=[Interrupt()])
    with pytest.raises(InputError, match="Repeat --minutes 2400"):
        fit("run", minutes=30, resume=True)
    machine.hours_of_step = lambda step: 0.5
    run = fit("run", minutes=40 * 60, resume=True)
    steps = len(metrics(run))
    assert 38 < machine.now / HOUR < 42 and steps > 50

    with pytest.raises(InputError, match=f"--weights .*model_final.pth.* above {steps}"):
        fit("run", minutes=40 * 60, resume=True)
    (run / "results.json").unlink()  # As if it were killed while it is scored.
    (run / "predictions.json").unlink()
    fit("run", minutes=40 * 60, resume=True)
    assert "classification" in results(run)
    fit("run", "SOLVER.MAX_ITER", steps + 2, resume=True)
    assert len(metrics(run)) == steps + 2


@pytest.mark.slow
@pytest.mark.parametrize(("hours", "periodic"), [(0.5, [15, 30, 45]), (1.5, [30]), (3, [])])
def test_periodic_validation_takes_a_twentieth_at_most(hours, periodic, machine, fit):
    machine.validation_hours = hours
    run = fit("run", minutes=(60 + hours) * 60)
    assert list(validated(run))[:-1] == periodic
    assert (run / "model_best.pth").exists()


def test_a_first_pass_that_compiles_is_not_taken_for_every_file(monkeypatch, scenes):
    """2.1 seconds of compiling, 0.3 to start the workers, and 10 ms a file."""
    now = [0.0]

    def predict(cfg, model, dataset):
        now[0] += 2.1 * (now[0] == 0) + 0.3 + 0.01 * len(dataset.records)

    dataset = gn_plugins.data.sources.read_dataset(str(scenes))
    dataset.records = dataset.records[:1] * 2000
    monkeypatch.setattr(timing, "predict_dataset", predict)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    assert 20 <= timing._time_validation(None, None, dataset) < 40


@pytest.mark.slow
@pytest.mark.parametrize("curve", [lambda step: step**2, lambda step: 50], ids=["steep", "flat"])
def test_scores_never_change_the_length(curve, machine, monkeypatch, tmp_path):
    machine.validation_hours = 0.1
    monkeypatch.setattr("gn_plugins.tasks.classification.recipes.clamp", lambda *_: 320)
    monkeypatch.setattr("gn_plugins.workflows.recipe._LONGER_FROM_SCRATCH", 1)
    monkeypatch.setattr(Evaluation, "headline", property(lambda _: curve(machine.now / HOUR)))
    data = write_tinted_noise(tmp_path / "data", 4)
    arguments = {"train": data, "val": data, "weights": "", "hooks": [machine]}
    opts = [*RESNET[1:], "SOLVER.IMS_PER_BATCH", 4, "MODEL.GN.NUM_GROUPS", 2]
    gn_plugins.train(out=tmp_path / "run", opts=opts, **arguments)
    assert len(metrics(tmp_path / "run")) == 80


def test_the_curves_end_with_the_last_models_score(machine, tmp_path):
    class Spoil(HookBase):
        def after_step(self):
            if self.trainer.finished:
                self.trainer.model.linear.weight.data.neg_()

    data = write_tinted_noise(tmp_path / "data", 8, faintest=50)
    run = tmp_path / "run"
    opts = [*RESNET[1:], "TEST.KEEP_BEST", True, "TEST.EVAL_PERIOD", 15, "SOLVER.MAX_ITER", 30]
    opts += ["TEST.MEDIAN_EPOCHS", 0]
    for _ in range(2):  # The second time, model_final.pth holds the best weights.
        best = gn_plugins.train(
            RESNET[0], train=data, val=data, out=run, opts=opts, hooks=[Spoil()], resume=True
        )
        curve = validated(run)
        assert best["classification"]["top1"] == curve[15] > curve[30]
        events = EventAccumulator(str(run)).Reload().Scalars("classification/top1")
        assert {event.step: event.value for event in events} == pytest.approx(
            {14: curve[15], 30: curve[30]}
        )
    assert machine.validations == 2 + 2  # The second run scores both models, and neither twice.
