"""What the user asked for, and the sources of the config that follow from it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.modeling import build_model
from torch import nn

from ..config import ConfigSource, Origin, Proposal, Rule, Values, read_config
from ..config.load import read_options
from ..config.node import implied_values
from ..config.validate import require_known_builders, validate
from ..data.sources import locate
from ..engine.checkpoint import upgrade_run_config
from ..engine.devices import choose_device
from ..engine.run_folder import RunFolder
from ..errors import InputError
from ..modeling.norm_settings import check_norm_settings, unused_norm_values
from ..tasks import task_of
from .resolve import Settings, resolve


@dataclass(frozen=True)
class Request:
    """The arguments of a command. ``gn_plugins.train`` documents them."""

    config: str | None
    options: Sequence[str] = ()
    train: str | Sequence[str] | None = None
    val: str | None = None
    root: str | None = None
    out: str | None = None
    weights: str | None = None
    epochs: float | None = None
    minutes: float | None = None
    resume: bool = False
    skip_bad: bool = False
    gn: bool = False
    imports: Sequence[str] = ()
    hooks: Sequence[HookBase] = ()
    augmentations: Sequence[Any] = ()
    # Config values that a caller sets in code. They count as part of the command line.
    overrides: Values = field(default_factory=dict)
    # A script's trainer may build the model in its own way.
    build: Callable[[CfgNode], nn.Module] = build_model
    # When --minutes began to count.
    began: float = field(default_factory=time.monotonic)

    @property
    def is_timed(self) -> bool:
        """Whether the run's length or its validations are planned from its speed."""
        return self.minutes is not None or (self.config is None and self.train is not None)

    def command_line(self) -> ConfigSource:
        """Returns the KEY VALUE options, and over them the keys that the flags stand for."""
        values = read_options(self.options, self.config) | self.overrides
        if self.train is not None:
            names = [self.train] if isinstance(self.train, str) else self.train
            values["DATASETS.TRAIN"] = tuple(dict.fromkeys(map(locate, names)))
        if self.val is not None:
            values["DATASETS.TEST"] = (locate(self.val),)
        if self.root is not None:
            values["DATASETS.ROOT"] = str(Path(self.root).expanduser().absolute())
        if self.out is not None:
            values["OUTPUT_DIR"] = self.out
        if self.weights is not None:
            values["MODEL.WEIGHTS"] = self.weights
        if self.skip_bad:
            values["DATALOADER.SKIP_BAD"] = True
        return ConfigSource(Origin.COMMAND_LINE, "the command line", values)

    def config_files(self) -> list[ConfigSource]:
        """Returns the config and its bases, oldest first, with a run's config in today's format."""
        if self.config is None:
            return []
        files = []
        for file in read_config(self.config, self.options):
            file = replace(file, values=upgrade_run_config(file.values))
            folder = RunFolder(Path(file.name).parent)
            in_its_run = Path(file.name) == folder.config and folder.metrics.exists()
            if in_its_run and "FORMAT_VERSION" in file.values:
                file = replace(file, origin=Origin.RUN)
            files.append(file)
        return files

    def sources(self) -> list[ConfigSource]:
        return [*self.config_files(), self.command_line()]


def configure(sources: Sequence[ConfigSource], training: bool = False) -> Settings:
    """Resolves and checks a config, before any data or weights have a say.

    Args:
        sources: The config's sources in order.
        training: Whether a GPU that torch cannot use is an error, and not only a warning.

    Returns:
        The settings, with the plugin's models in place of detectron2's and the device chosen.
    """
    settings = resolve(sources)
    require_known_builders(settings.cfg)
    return complete(settings, training)


def complete(settings: Settings, training: bool) -> Settings:
    """Does the rest of ``configure`` for resolved settings."""
    if settings.lazy is None:
        settings = _with_our_builders(settings)
    return with_device(check_settings(settings), training)


def check_settings(settings: Settings) -> Settings:
    """Returns the settings, unless one is out of range or would be ignored by the model."""
    settings = settings.adopt(*validate(settings.cfg))
    settings = settings.adopt(*task_of(settings.cfg).config.check(settings.cfg))
    check_norm_settings(settings.cfg)
    return settings


def with_device(settings: Settings, training: bool) -> Settings:
    """Returns the settings with MODEL.DEVICE set to a device that works."""
    proposal = choose_device(settings["MODEL.DEVICE"], training)
    if settings["MODEL.DEVICE"] == "auto":
        return settings.changed(proposal.values)
    return settings.adopt(proposal)


def _with_our_builders(settings: Settings) -> Settings:
    if python_config := settings["MODEL.PYTHON_CONFIG"]:
        raise InputError(
            "This model was built by a Python config. That is code, so it is run only when you "
            f"name it. Give {python_config} as the config, and the run with --weights or --resume."
        )
    suggested, builders = implied_values(settings.cfg)
    suggested |= unused_norm_values(settings.cfg)
    return settings.adopt(Proposal(Rule.SUGGESTED, suggested)).changed(builders)
