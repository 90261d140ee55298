"""gn_plugins.Trainer in a user's own script: the command's results, and detectron2's ways."""

import gc
import json
from argparse import Namespace
from itertools import islice

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.data import build_detection_test_loader, build_detection_train_loader
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultTrainer, HookBase, default_setup, hooks
from detectron2.evaluation import COCOEvaluator, DatasetEvaluator, DatasetEvaluators
from detectron2.utils.events import EventWriter, get_event_storage

import gn_plugins
from gn_plugins.data.synthetic.files import write_scenes
from gn_plugins.errors import InputError, Stopped

from ..classifiers import RESNET, write_tinted_noise
from ..support import DETECTOR, VIDEO_MODEL, final_weights, metrics, results, scores, script_config

SHORT = ["SOLVER.MAX_ITER", 6, "SOLVER.WARMUP_ITERS", 2]


def on_data(model, data, out, *options):
    names = ["DATASETS.TRAIN", (str(data),), "DATASETS.TEST", (str(data),)]
    return script_config(*model, *SHORT, *names, "OUTPUT_DIR", str(out), *options)


def run(cfg, resume=False, trainer_class=gn_plugins.Trainer, own_hooks=()):
    trainer = trainer_class(cfg)
    trainer.register_hooks(own_hooks)
    trainer.resume_or_load(resume=resume)
    return trainer.train()


def require_same_weights(first, second):
    torch.testing.assert_close(final_weights(first), final_weights(second), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["detector", "classifier", "video"])
def test_a_script_gives_the_commands_weights_and_results(task, cli, scenes, motions, tmp_path):
    model, data, options = {
        "detector": (DETECTOR, scenes, ["INPUT.SCALE_JITTER", 0.2, "SOLVER.MICRO_BATCH", 1]),
        "classifier": (
            RESNET,
            write_tinted_noise(tmp_path / "data", 4),
            ["SOLVER.OPTIMIZER", "Muon"],
        ),
        "video": (VIDEO_MODEL, motions, ["SOLVER.BASE_LR", 0.002]),
    }[task]
    given = ["--train", data, "--val", data, "--out", tmp_path / "command"]
    cli("train", *model, *SHORT, *options, *given)
    cfg = on_data(model, data, tmp_path / "script", *options)
    before = cfg.dump()
    returned = run(cfg)
    assert cfg.dump() == before and returned and issubclass(gn_plugins.Trainer, DefaultTrainer)
    require_same_weights(tmp_path / "script", tmp_path / "command")
    assert scores(tmp_path / "script") == scores(tmp_path / "command")
    cli("eval", tmp_path / "script")


@pytest.mark.slow
def test_the_config_of_a_run_without_one_trains_the_same_model(cli, tmp_path):
    data = write_tinted_noise(tmp_path / "data", 10)
    bn = ["MODEL.RESNETS.NORM", "BN", "SOLVER.MAX_ITER", 2]
    cli("train", *RESNET, *bn, "--train", data, "--out", tmp_path / "bn")
    command = ["train", "--train", data, "--weights", tmp_path / "bn", "--out", tmp_path / "a"]
    assert "converted to GN" in cli(*command, "MODEL.DEVICE", "cpu", "SOLVER.MAX_ITER", 3)
    run(script_config(tmp_path / "a/config.yaml", "OUTPUT_DIR", str(tmp_path / "b")))
    require_same_weights(tmp_path / "b", tmp_path / "a")


class Interrupt(HookBase):
    def after_step(self):
        self.trainer.interruptions.signal = 2 * (self.trainer.iter == 2)


@pytest.mark.slow
def test_a_script_resumes_exactly_with_a_schedule_of_its_own(scenes, tmp_path):
    class Own(gn_plugins.Trainer):
        @classmethod
        def build_lr_scheduler(cls, cfg, optimizer):
            return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

        def build_hooks(self):
            return [*[Interrupt()] * self.interrupts, *super().build_hooks()]

    options = ["SOLVER.LR_SCHEDULER_NAME", "Mine", "SEED", -1]
    cfg = on_data(DETECTOR, scenes, tmp_path / "run", *options)
    default_setup(cfg, Namespace(eval_only=True))
    Own.interrupts = True
    with pytest.raises(Stopped):
        run(cfg, True, Own)
    Own.interrupts = False
    with pytest.raises(InputError, match="already holds a run"):
        run(cfg, False, Own)
    run(cfg, True, Own)
    rates = [line["lr"] for line in metrics(tmp_path / "run")]
    assert rates == pytest.approx([0.002 / 2**step for step in range(6)])
    whole = script_config(tmp_path / "run/config.yaml", "OUTPUT_DIR", str(tmp_path / "whole"))
    run(whole, False, Own)
    require_same_weights(tmp_path / "run", tmp_path / "whole")


def test_detectron2s_own_list_of_hooks_trains_and_resumes_alike(tmp_path):
    class Stock(gn_plugins.Trainer):
        build_hooks = DefaultTrainer.build_hooks

    data = write_tinted_noise(tmp_path / "data", 4)
    options = ["SOLVER.CHECKPOINT_PERIOD", 3, "TEST.MEDIAN_EPOCHS", 0]
    ours = run(on_data(RESNET, data, tmp_path / "ours", *options))
    cfg = on_data(RESNET, data, tmp_path / "stock", *options)
    for resume in (False, True):
        assert run(cfg, resume, Stock) == ours
        require_same_weights(tmp_path / "stock", tmp_path / "ours")
        assert metrics(tmp_path / "stock")[-1]["iteration"] == 5
        (tmp_path / "stock/model_final.pth").unlink()
        (tmp_path / "stock/model_0000005.pth").unlink()


def test_the_loader_is_endless_as_precise_bn_expects(tmp_path):
    cfg = on_data(RESNET, write_tinted_noise(tmp_path / "data", 2), tmp_path / "run")
    assert len([*islice(gn_plugins.Trainer.build_train_loader(cfg), 20)]) == 20


class Watcher(HookBase):
    def __init__(self):
        self.losses, self.scores = [], []

    def after_step(self):
        latest = self.trainer.storage.latest()
        self.losses.append(latest["total_loss"][1])
        self.scores.append(latest.get("classification/top1", (0, None))[1])
        self.trainer.storage.put_scalar("mine", 10 * self.trainer.iter)

    def after_train(self):
        self.last = self.trainer.storage.latest()["classification/top1"]


@pytest.mark.parametrize("is_registered", [True, False])
def test_a_hook_sees_each_loss_and_score_at_once_and_is_logged(is_registered, tmp_path):
    data, hook = write_tinted_noise(tmp_path / "data", 4), Watcher()
    options = ["TEST.EVAL_PERIOD", 2, "TEST.MEDIAN_EPOCHS", 0]
    if is_registered:
        run(on_data(RESNET, data, tmp_path / "run", *options), own_hooks=[hook])
    else:
        opts = [*RESNET[1:], *SHORT, *options]
        gn_plugins.train(
            RESNET[0], train=data, val=data, out=tmp_path / "run", opts=opts, hooks=[hook]
        )
    assert hook.losses == [*range(6)] and hook.scores == [None, 1, 1, 3, 3, 3]
    assert hook.last == (results(tmp_path / "run")["classification"]["top1"], 6)
    assert [line["mine"] for line in metrics(tmp_path / "run")] == [*range(0, 60, 10)]


def test_a_writer_and_stock_hooks_follow_every_validation_set(tmp_path):
    sets = [str(write_tinted_noise(tmp_path / name, 2, seed)) for seed, name in enumerate("abc")]
    written = {}

    class Writer(EventWriter):
        def write(self):
            for name, (value, step) in get_event_storage().latest().items():
                written.setdefault(name, {})[step] = value

    class Own(gn_plugins.Trainer):
        def build_writers(self):
            return [*super().build_writers(), Writer()]

        def build_hooks(self):
            own = super().build_hooks()
            assert isinstance(own[-1], hooks.PeriodicWriter)
            own.insert(-1, hooks.BestCheckpointer(2, self.checkpointer, "total_loss", "min"))
            return [hooks.IterationTimer(), *own]

    options = ["TEST.EVAL_PERIOD", 2, "DATASETS.TEST", tuple(sets[1:]), "TEST.KEEP_BEST", True]
    options += ["TEST.MEDIAN_EPOCHS", 0]
    returned = run(on_data(RESNET, sets[0], tmp_path / "run", *options), trainer_class=Own)
    for name in sets[1:]:
        curve = written[f"{name}/classification/top1"]
        assert [*curve] == [1, 3, 6] and curve[6] == returned[name]["classification"]["top1"]
    losses = {step: written["total_loss"][step] for step in (1, 3, 5)}
    assert torch.load(tmp_path / "run/model_best.pth")["iteration"] == min(losses, key=losses.get)
    assert gn_plugins.load(tmp_path / "run/model_best.pth").class_names == ["blue", "green", "red"]


@pytest.mark.parametrize("part", ["evaluator", "both evaluators", "test loader", "train loader"])
def test_detectron2s_own_parts_take_the_place_of_ours(
    part, detection_run, registered_scenes, tmp_path
):
    class Own(gn_plugins.Trainer):
        @classmethod
        def build_evaluator(cls, cfg, name):
            stock = COCOEvaluator(name, ("bbox", "segm"), use_fast_impl=False)
            ours = super().build_evaluator(cfg, name)
            both = DatasetEvaluators([DatasetEvaluator(), ours])
            return {"evaluator": stock, "both evaluators": both}.get(part, ours)

    if part == "test loader":
        Own.build_test_loader = staticmethod(build_detection_test_loader)
    if part == "train loader":
        Own.build_train_loader = staticmethod(build_detection_train_loader)
    options = ["MODEL.WEIGHTS", str(detection_run), "SOLVER.BASE_LR", 0.0]
    cfg = on_data(DETECTOR, registered_scenes, tmp_path, *options, "INPUT.MASK_FORMAT", "bitmask")
    found = run(cfg, trainer_class=Own)["bbox"]["AP"]
    assert found == pytest.approx(results(detection_run)["bbox"]["AP"], abs=0.01)


def test_a_loader_or_an_optimizer_of_ones_own_does_not_hide_our_keys(registered_scenes, tmp_path):
    class OwnLoader(gn_plugins.Trainer):
        build_train_loader = staticmethod(build_detection_train_loader)

    class OwnOptimizer(gn_plugins.Trainer):
        build_optimizer = DefaultTrainer.build_optimizer

    options = ["INPUT.SCALE_JITTER", 0.2, "INPUT.MASK_FORMAT", "bitmask"]
    cfg = on_data(DETECTOR, registered_scenes, tmp_path, *options)
    for trainer_class, key in ((OwnLoader, "SCALE_JITTER"), (OwnOptimizer, "OPTIMIZER")):
        with pytest.raises(InputError, match=f"{key}, and this needs gn_plugins.Trainer"):
            run(cfg, trainer_class=trainer_class)


def test_a_stock_evaluator_does_not_take_one_class_for_another(detection_run, scenes, tmp_path):
    content = json.loads(scenes.read_text())
    for part, key in (("categories", "id"), ("annotations", "category_id")):
        for entry in content[part]:
            entry[key] = 4 - entry[key]
    (tmp_path / "reversed.json").write_text(json.dumps(content))
    register_coco_instances("reversed", {}, str(tmp_path / "reversed.json"), str(scenes.parent))
    cfg = script_config(detection_run / "config.yaml", "DATASETS.TEST", ("reversed",))
    model = gn_plugins.Trainer.build_model(cfg)
    DetectionCheckpointer(model).load(cfg.MODEL.WEIGHTS)
    with pytest.raises(InputError, match="takes them for reversed's: ellipse"):
        gn_plugins.Trainer.test(cfg, model, COCOEvaluator("reversed"))
    assert gn_plugins.Trainer.test(cfg, model)["bbox"]["AP"] == results(detection_run)["bbox"]["AP"]


def test_a_model_is_tested_without_a_trainer(detection_run):
    cfg = script_config(detection_run / "config.yaml")
    model = gn_plugins.Trainer.build_model(cfg)
    DetectionCheckpointer(model).load(cfg.MODEL.WEIGHTS)
    found = gn_plugins.Trainer.test(cfg, model)
    assert found["segm"]["AP"] == results(detection_run)["segm"]["AP"]
    other = script_config(detection_run / "config.yaml", "MODEL.GN.NUM_GROUPS", 4)
    with pytest.raises(InputError, match="was trained in 2 groups"):
        DetectionCheckpointer(gn_plugins.Trainer.build_model(other)).load(cfg.MODEL.WEIGHTS)


def train_in_a_group(rank, data, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder / 'meeting'}", rank=rank, world_size=2)
    options = ["SOLVER.MICRO_BATCH", 1, "SOLVER.OPTIMIZER", "SGD", "SOLVER.BASE_LR", 1e-4]
    run(on_data(DETECTOR, data, folder / "two", *options, "SOLVER.MAX_ITER", 3))
    run(on_data(DETECTOR, data, folder / "two", *options, "SOLVER.MAX_ITER", 3), resume=True)
    gc.collect()  # A trainer that still holds the group would keep its Gloo threads alive at exit.
    dist.destroy_process_group()
    if not rank:
        run(on_data(DETECTOR, data, folder / "one", *options, "SOLVER.MAX_ITER", 3))


@pytest.mark.slow
def test_processes_that_the_script_has_started_train_the_same_model(scenes, tmp_path):
    mp.spawn(train_in_a_group, (scenes, tmp_path), nprocs=2)
    torch.testing.assert_close(final_weights(tmp_path / "two"), final_weights(tmp_path / "one"))


@pytest.mark.slow
def test_a_set_without_annotations_gives_the_file_to_submit(cli, detection_run, tmp_path):
    labelled = write_scenes(tmp_path / "data/val.json", 3, 5, [(64, 64)])
    content = json.loads(labelled.read_text())
    del content["annotations"]
    (dev := labelled.with_name("test-dev.json")).write_text(json.dumps(content))
    cli("eval", detection_run, "--val", labelled, "--out", tmp_path / "scored")
    expected = json.loads((tmp_path / "scored/coco_results.json").read_text())
    assert "to submit" in cli("eval", detection_run, "--val", dev, "--out", tmp_path / "1")
    cli(
        "eval",
        detection_run,
        "--val",
        dev,
        "--out",
        tmp_path / "2",
        "--num-gpus",
        2,
        "MODEL.DEVICE=cpu",
    )
    for count in "12":
        assert json.loads((tmp_path / count / "coco_results.json").read_text()) == expected != []
    command = ["train", *DETECTOR, "--train", labelled, "--val", dev, "--out", tmp_path / "run"]
    assert "no objects" in cli(*command, status=1)
