"""A run's config.yaml, whose MODEL.WEIGHTS are the trained ones so that detectron2's predictor runs those."""

from collections.abc import Mapping
from pathlib import Path

from detectron2.config import CfgNode

from .load import COMMAND_LINE

# Filled in from the data, so only a config that a run wrote has it.
WRITTEN_BY_A_RUN = "MODEL.CATEGORY_IDS"


def dump_run_config(cfg: CfgNode, final: Path) -> str:
    saved = cfg.clone()
    saved.OUTPUT_DIR = str(final.parent.absolute())
    saved.MODEL.INITIAL_WEIGHTS = cfg.MODEL.WEIGHTS
    saved.MODEL.WEIGHTS = saved.MODEL.TRAINED_WEIGHTS = str(final.absolute())
    return saved.dump(allow_unicode=True)


def runs_config(explicit: Mapping[str, str]) -> str | None:
    """The path of the run's config that the settings came from, if they came from one."""
    source = explicit.get(WRITTEN_BY_A_RUN)
    return source if source != COMMAND_LINE and explicit.get("VERSION") == source else None


def lies_in_a_run(config: str | Path) -> bool:
    return Path(config).name == "config.yaml" and Path(config).with_name("metrics.json").exists()


def names_other_weights(cfg: CfgNode, explicit: Mapping[str, str]) -> bool:
    """Whether the user has set MODEL.WEIGHTS since a run wrote this config."""
    edited = cfg.MODEL.TRAINED_WEIGHTS not in ("", cfg.MODEL.WEIGHTS)
    return edited or explicit.get("MODEL.WEIGHTS") != runs_config(explicit)


def prepare_for_training(cfg: CfgNode, explicit: dict[str, str], resume: bool, other_data: bool) -> None:
    """A run's config repeats that run from its first weights, or resumes it where the config lies now."""
    source, model = runs_config(explicit), cfg.MODEL
    if source is None:
        return
    own_folder = not model.TRAINED_WEIGHTS or Path(model.TRAINED_WEIGHTS).parent == Path(cfg.OUTPUT_DIR)
    if resume and own_folder and explicit["OUTPUT_DIR"] == source and Path(source).name == "config.yaml":
        cfg.OUTPUT_DIR = str(Path(source).parent)
    if model.TRAINED_WEIGHTS and not names_other_weights(cfg, explicit):
        model.WEIGHTS = model.INITIAL_WEIGHTS
    model.TRAINED_WEIGHTS = model.INITIAL_WEIGHTS = ""
    if other_data and explicit.get("INPUT.VALUE_RANGE") == source:
        cfg.INPUT.VALUE_RANGE = []
        del explicit["INPUT.VALUE_RANGE"]
