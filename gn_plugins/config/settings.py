"""A frozen config, and where the user set each of its keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from detectron2.config import CfgNode

from .keys import get_value, set_value

COMMAND_LINE = "the command line"
# New values by dotted key.
Changes = dict[str, Any]


@dataclass(frozen=True)
class Settings:
    cfg: CfgNode
    # COMMAND_LINE or a file's path. Values from the shipped configs are defaults, and are not here.
    sources: Mapping[str, str] = field(default_factory=dict)
    # The contents of a Python config, if the user gave one.
    lazy: Any = None

    def __post_init__(self) -> None:
        self.cfg.freeze()

    def __getitem__(self, key: str) -> Any:
        return get_value(self.cfg, key)

    def given(self, key: str) -> bool:
        return key in self.sources

    def typed(self, key: str) -> bool:
        """Whether the command line set it. That outranks what the data suggests, and a file does not."""
        return self.sources.get(key) == COMMAND_LINE

    def changed(self, changes: Mapping[str, Any]) -> "Settings":
        return replace(self, cfg=changed(self.cfg, changes)) if changes else self


def changed(cfg: CfgNode, changes: Mapping[str, Any]) -> CfgNode:
    """A copy, which is frozen if ``cfg`` is."""
    copy = cfg.clone()
    for key, value in changes.items():
        set_value(copy, key, value)
    return copy
