"""The Python interface: train a model, and load one to call."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.engine import HookBase

from .engine.distributed import launch
from .messages import showing_messages
from .tasks import Results
from .workflows import train as training
from .workflows.predictor import Predictor, TrainedModel
from .workflows.request import Request
from .workflows.show import show_evaluations

__all__ = ["Predictor", "load", "train"]


def load(
    run_or_checkpoint: str | Path,
    device: Any = None,
    *,
    config: str | Path | None = None,
    opts: Sequence[Any] = (),
) -> Predictor:
    """Opens a trained model, without running any code from its files.

    Args:
        run_or_checkpoint: A run folder, a checkpoint, the name of a published model, or a Hugging
            Face export by its folder or hf:// name.
        device: Such as ``"cpu"`` or ``"cuda:1"``. The default is the GPU if there is one.
        config: Needed only for weights from other projects, and for a run that was built by a
            Python config.
        opts: Config keys and their values in turn, such as ``["TEST.AUG.ENABLED", True]``.
    """
    name = os.fspath(run_or_checkpoint)
    overrides = {} if device is None else {"MODEL.DEVICE": str(device)}
    request = Request(name, [*map(str, opts)], overrides=overrides)
    if config is not None:
        request = replace(request, config=str(config), weights=name)
    predictor = TrainedModel.open(request).predictor()
    predictor.model.to(predictor.cfg.MODEL.DEVICE)
    return predictor


def train(
    config: str | Path | None = None,
    *,
    train: str | Path | Sequence[str | Path] | None = None,
    val: str | Path | None = None,
    out: str | Path | None = None,
    opts: Sequence[Any] = (),
    hooks: Sequence[HookBase] = (),
    augmentations: Sequence[Any] = (),
    weights: str | Path | None = None,
    root: str | Path | None = None,
    epochs: float | None = None,
    minutes: float | None = None,
    resume: bool = False,
    skip_bad: bool = False,
    gn: bool = False,
    num_gpus: int = 1,
    imports: Sequence[str | Path] = (),
) -> Results | dict[str, Results]:
    """Trains a model as ``gn-plugins train`` does, and returns what it writes to results.json.

    The result is empty without validation data. Bad input raises ``gn_plugins.errors.InputError``.
    Ctrl-C saves the run and raises ``KeyboardInterrupt``.

    Args:
        config: A YAML or Python config. Without one, it is chosen for the data and the machine.
        train: The training data: a file, a folder or the name of a registered dataset. Several
            in a list are joined, with their classes matched by name.
        val: The validation data.
        out: The run's folder.
        opts: Config keys and their values in turn, such as ``["SOLVER.MAX_ITER", 500]``.
        hooks: detectron2 hooks. They run after each step, and after its validation if it has one.
        augmentations: These follow the config's own. A detector takes detectron2's
            augmentations, and a classifier takes functions of a uint8 tensor.
        weights: The weights to start from.
        root: The folder of the images or videos, if they are not next to the annotations.
        epochs: Passes over the data. The schedule is rescaled to fit.
        minutes: How long the run may take. A few steps are timed, and the schedule is rescaled
            to fit.
        resume: Whether to continue from the newest checkpoint in ``out``.
        skip_bad: Whether to skip missing or unreadable files.
        gn: Whether to apply ``use_group_norm`` to the config.
        num_gpus: How many GPUs to train on, with one process each.
        imports: Modules or .py files that register your own parts. Every process imports them.
    """
    paths = {
        "config": config,
        "val": val,
        "out": out,
        "weights": weights,
        "root": root,
    }
    given: dict[str, Any] = {
        name: None if path is None else os.fspath(path) for name, path in paths.items()
    }
    if isinstance(train, str | Path):
        train = [train]
    request = Request(
        train=None if train is None else [os.fspath(name) for name in train],
        options=[*map(str, opts)],
        epochs=epochs,
        minutes=minutes,
        resume=resume,
        skip_bad=skip_bad,
        gn=gn,
        imports=[*map(str, imports)],
        hooks=hooks,
        augmentations=augmentations,
        **given,
    )
    with showing_messages():
        evaluations = launch(partial(training.train, request), num_gpus) or []
        show_evaluations(evaluations)
    if len(evaluations) == 1:
        return evaluations[0].results
    return {evaluation.results["data"]["path"]: evaluation.results for evaluation in evaluations}
