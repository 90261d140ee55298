"""Watches a run's layers."""

from detectron2.config import CfgNode
from detectron2.engine import HookBase


def monitor_hooks(cfg: CfgNode) -> list[HookBase]:
    return []
