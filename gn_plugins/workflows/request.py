"""What the user asked for, and the config that follows from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..config import Changes, Settings, load_settings
from ..config.run_config import for_training, runs_config
from ..config.settings import COMMAND_LINE
from ..data.sources import locate, other_splits
from ..engine.devices import choose_device
from ..errors import InputError
from ..extensions import import_parts
from ..modeling.builders import FIXED_GROUPS_BACKBONE, META_ARCH, our_builders
from ..tasks import check_settings

_IGNORE_PADDING, _BACKBONE = "MODEL.GN.IGNORE_PADDING", "MODEL.BACKBONE.NAME"


@dataclass(frozen=True)
class Request:
    config: str | None
    options: Sequence[str] = ()
    train: str | None = None
    val: str | None = None
    root: str | None = None
    out: str | None = None
    weights: str | None = None
    epochs: float | None = None
    minutes: float | None = None
    resume: bool = False
    skip_bad: bool = False
    imports: Sequence[str] = ()
    hooks: Sequence[Any] = ()
    augmentations: Sequence[Any] = ()


def configure(
    request: Request,
    training: bool = False,
    saved: dict[str, Any] | None = None,
    chosen: Changes | None = None,
) -> Settings:
    """The checked config with the request's flags applied. The rest is as for ``load_settings``."""
    import_parts(request.imports)
    settings = load_settings(request.config or "", request.options, saved, chosen)
    if settings["MODEL.PYTHON_CONFIG"] and settings.lazy is None:
        raise InputError(
            "This model was built by a Python config. That is code, so it is run only when you name it. "
            f"Give {settings['MODEL.PYTHON_CONFIG']} as the config, and the run with --weights or --resume."
        )
    if request.weights is not None:
        sources = {**settings.sources, "MODEL.WEIGHTS": COMMAND_LINE}
        settings = replace(settings.changed({"MODEL.WEIGHTS": request.weights}), sources=sources)
    if training:
        settings = for_training(settings, request.resume, other_data=request.train is not None)
    settings = settings.changed(_flags(request, settings) | _builders(settings))
    check_settings(settings)
    return settings.changed({"MODEL.DEVICE": choose_device(settings, training)})


def _flags(request: Request, settings: Settings) -> Changes:
    train, test = settings["DATASETS.TRAIN"], settings["DATASETS.TEST"]
    root = request.root or settings["DATASETS.ROOT"]
    if request.train is not None:
        own = other_splits(request.train, root).get("val")
        # The config's validation set belongs to the config's training set.
        train, test = (
            (locate(request.train),),
            test if settings.typed("DATASETS.TEST") else (own,) if own else (),
        )
    if request.val is not None:
        test = (next(iter(other_splits(request.val, root).values()), locate(request.val)),)
    changes: Changes = {
        "DATASETS.TRAIN": train,
        "DATASETS.TEST": train if settings["DATASETS.HOLD_OUT"] and not test else test,
        "DATALOADER.SKIP_BAD": settings["DATALOADER.SKIP_BAD"] or request.skip_bad,
    }
    if request.root is not None:
        changes["DATASETS.ROOT"] = str(Path(request.root).expanduser().absolute())
    return changes | ({} if request.out is None else {"OUTPUT_DIR": request.out})


def _builders(settings: Settings) -> Changes:
    """Ours in place of detectron2's. Its model counts a batch's padding, so ours then does too."""
    changes: Changes = {} if settings.lazy is not None else dict(our_builders(settings.cfg))
    if (
        runs_config(settings)
        and not settings.given("HOOKS")
        and settings[_BACKBONE] == FIXED_GROUPS_BACKBONE
    ):
        changes.pop(_BACKBONE, None)
    if META_ARCH in changes and settings.sources.get(_IGNORE_PADDING) in (
        None,
        runs_config(settings),
    ):
        changes[_IGNORE_PADDING] = False
    return changes
