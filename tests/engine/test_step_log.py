"""The trainer reads each loss once, before the backward pass, and stops at one not finite."""

from collections import defaultdict
from contextlib import ExitStack
from itertools import islice

import pytest
import torch
from detectron2.engine import CallbackHook, HookBase
from torch.overrides import TorchFunctionMode

from gn_plugins.engine.distributed import Comm
from gn_plugins.errors import InputError
from gn_plugins.workflows.request import Request
from gn_plugins.workflows.train import prepare_job
from gn_plugins.workflows.trainer import Trainer

from ..classifiers import RESNET, write_tinted_noise
from ..support import metrics


@pytest.fixture
def trainer_with(tmp_path, device):
    def build(*options):
        settings = [*RESNET[1:], "MODEL.DEVICE", device]
        settings += ["SOLVER.MICRO_BATCH=2", "SOLVER.MAX_ITER=45", *options]
        data, run = write_tinted_noise(tmp_path / "data", 4), tmp_path / "run"
        request = Request(RESNET[0], settings, train=str(data), out=str(run))
        with ExitStack() as claims:
            job = prepare_job(request, Comm(), claims)
        return Trainer(job.cfg, job)

    return build


class Reads(TorchFunctionMode, HookBase):
    """For each step, the calls that would wait for a GPU, and the backward passes."""

    def __init__(self):
        super().__init__()
        self.calls = defaultdict(list)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("item", "tolist", "cpu", "numpy", "__bool__", "__float__", "backward"):
            self.calls[self.trainer.iter].append(func.__name__)
        return func(*args, **kwargs or {})

    def before_train(self):
        batches = list(islice(self.trainer.data_loader, self.trainer.max_iter))
        self.trainer._trainer._data_loader_iter = iter(batches)


@pytest.mark.parametrize("optimizer", ["SGD", "AdamW", "Muon"])
def test_nothing_is_read_after_a_backward_pass(optimizer, trainer_with):
    trainer, reads = (
        trainer_with("SOLVER.OPTIMIZER", optimizer, "MODEL.CLASSIFIER.DROPOUT=0.1"),
        Reads(),
    )
    trainer.register_hooks([reads])
    with reads:
        trainer.train()
    assert [reads.calls[step] for step in range(1, 45)] == [["tolist", "backward"] * 2] * 44
    lines = metrics(trainer.folder.path)
    assert [line["iteration"] for line in lines] == list(range(45))
    assert len({line["total_loss"] for line in lines}) == 45
    assert trainer.storage.history("total_loss").values() == [
        (m["total_loss"], m["iteration"]) for m in lines
    ]


class Spoiler(HookBase):
    """Makes one pixel of step 7's second micro-batch NaN."""

    def before_step(self):
        trainer = self.trainer
        if trainer.iter == 7:
            self.weights = {
                name: value.clone() for name, value in trainer.model.state_dict().items()
            }
            batch = next(trainer._trainer._data_loader_iter)
            self.names = [sample["name"] for sample in batch[2:]]
            batch[2]["image"] = batch[2]["image"].float()
            batch[2]["image"][0, 0, 0] = torch.nan
            trainer._trainer._data_loader_iter = iter([batch])


@pytest.mark.parametrize("optimizer", ["SGD", "AdamW", "Muon"])
def test_a_bad_loss_is_named_and_changes_no_weight(optimizer, trainer_with):
    trainer, spoiler = (
        trainer_with("SOLVER.OPTIMIZER", optimizer, "SOLVER.CHECKPOINT_PERIOD=6"),
        Spoiler(),
    )
    trainer.register_hooks([spoiler])
    with pytest.raises(InputError, match=r"not finite at step 7 \(loss_cls\)") as raised:
        trainer.train()
    assert f"on {', '.join(spoiler.names)}." in str(raised.value)
    assert trainer.iter == 7 and len(metrics(trainer.folder.path)) == 7
    assert [path.name for path in trainer.folder.path.glob("*.pth")] == ["model_0000005.pth"]
    torch.testing.assert_close(trainer.model.state_dict(), spoiler.weights, rtol=0, atol=0)


def test_the_training_accuracy_is_that_of_the_whole_batch_and_no_loss(trainer_with):
    trainer = trainer_with("SOLVER.MAX_ITER=12", "SOLVER.IMS_PER_BATCH=5")
    guesses, labels = [], []
    trainer.model.linear.register_forward_hook(lambda *call: guesses.extend(call[2].argmax(1)))
    trainer.model.register_forward_pre_hook(lambda _, x: labels.extend(s["label"] for s in x[0]))
    trainer.train()
    right = torch.stack(guesses).cpu() == torch.tensor(labels)
    expected = (100 * right.view(12, 5).double().mean(1)).tolist()
    lines = metrics(trainer.folder.path)
    assert [line["training/top1"] for line in lines] == pytest.approx(expected)
    assert len(set(expected)) > 1
    assert all(line["total_loss"] == line["loss_cls"] for line in lines)


def test_a_crash_is_logged_with_its_traceback(trainer_with, caplog):
    trainer = trainer_with()
    trainer.register_hooks([CallbackHook(after_step=lambda _: 1 / 0)])
    with caplog.at_level("DEBUG", "gn_plugins"), pytest.raises(ZeroDivisionError):
        trainer.train()
    assert "Step 0 has failed" in caplog.text and "ZeroDivisionError" in caplog.text
