"""Resolves a config from its sources. No other module asks where a value came from."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from detectron2.config import CfgNode
from omegaconf import DictConfig

from ..config import (
    ConfigSource,
    Origin,
    Proposal,
    Rule,
    Values,
    as_lists,
    changed,
    default_config,
    get_value,
)
from ..config.load import checked_values
from ..config.schedule import rescaled_for
from ..config.sources import DEFAULTS
from ..errors import InputError

logger = logging.getLogger(__name__)


class _Action(Enum):
    REPLACE = auto()
    KEEP = auto()
    REFUSE = auto()


_REPLACE, _KEEP, _REFUSE = _Action
# What each rule does with a value from the plugin, a run, the user's file and the command line.
_ACTIONS = {
    Rule.SUGGESTED: (_REPLACE, _KEEP, _KEEP, _KEEP),
    Rule.ADAPTED: (_REPLACE, _REPLACE, _REPLACE, _KEEP),
    Rule.DERIVED: (_REPLACE, _REPLACE, _REPLACE, _REFUSE),
    Rule.REQUIRED: (_REPLACE, _REFUSE, _REFUSE, _REFUSE),
    Rule.IGNORED: (_KEEP, _KEEP, _REFUSE, _REFUSE),
    Rule.UNKNOWN: (_REFUSE, _KEEP, _KEEP, _KEEP),
}


@dataclass(frozen=True)
class Settings:
    """A resolved config, which can take further proposals.

    Attributes:
        cfg: The frozen config.
        lazy: The contents of a Python config, if the user gave one.
    """

    cfg: CfgNode
    lazy: DictConfig | None = None
    _sources: Mapping[str, ConfigSource] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.cfg.freeze()

    def __getitem__(self, key: str) -> Any:
        return get_value(self.cfg, key)

    def adopt(self, *proposals: Proposal) -> "Settings":
        """Returns the settings after these proposals. Raises ``InputError`` on a conflict."""
        return resolve(proposals, self)

    def changed(self, values: Values) -> "Settings":
        """Returns a copy with values that are the plugin's own business, and so never conflict."""
        sources = {key: source for key, source in self._sources.items() if key not in values}
        return Settings(changed(self.cfg, values), self.lazy, sources)


def resolve(sources: Iterable[ConfigSource | Proposal], start: Settings | None = None) -> Settings:
    """Builds a config from an ordered list of sources.

    Args:
        sources: A ``ConfigSource`` overrides all that came before it. A ``Proposal`` acts on each
            value as its rule says, which depends on where that value came from.
        start: The settings to begin with, in place of the defaults.

    Raises:
        InputError: For an unknown key, a value of the wrong type, or a conflict.
    """
    settings = start or Settings(default_config())
    for source in sources:
        if isinstance(source, ConfigSource):
            settings = _override(settings, source)
        else:
            settings = _propose(settings, source)
    return settings


def _override(settings: Settings, source: ConfigSource) -> Settings:
    cfg = settings.cfg
    values = checked_values(source)
    if source.origin is Origin.COMMAND_LINE:
        cfg = rescaled_for(cfg, values)
    sources = {**settings._sources, **dict.fromkeys(values, source)}
    return Settings(changed(cfg, values), source.lazy or settings.lazy, sources)


def _propose(settings: Settings, proposal: Proposal) -> Settings:
    accepted = {}
    refused = {}
    for key, value in proposal.values.items():
        current = settings[key]
        if as_lists(value) == as_lists(current) and proposal.rule is not Rule.UNKNOWN:
            continue
        origin = settings._sources.get(key, DEFAULTS).origin
        action = _ACTIONS[proposal.rule][origin]
        if action is _REFUSE:
            refused[key] = value
        elif action is _REPLACE:
            accepted[key] = type(current)(value) if isinstance(current, list | tuple) else value
            if origin is not Origin.PLUGIN and proposal.subject and not proposal.note:
                logger.info(f"{key} is {value}, from {proposal.subject}, and not {current}.")
    if refused:
        raise InputError(_describe_conflict(settings, proposal, refused))
    if not accepted:
        return settings
    if proposal.note:
        listed = ", ".join(f"{key} {value}" for key, value in accepted.items())
        logger.info(f"{proposal.note}: {listed}.")
    return settings.changed(accepted)


def _describe_conflict(settings: Settings, proposal: Proposal, refused: Values) -> str:
    if proposal.rule is Rule.UNKNOWN:
        examples = " ".join(f"{key} {value}" for key, value in refused.items())
        return f"{proposal.note}: {examples}"
    key, value = next(iter(refused.items()))
    if proposal.rule is Rule.IGNORED:
        return f"{key} would be ignored by {proposal.subject}. Set it to {value!r}."
    return (
        f"{proposal.subject} needs {key} {value}, but {settings._sources[key].name} sets "
        f"{settings[key]}. Remove that setting."
    )
