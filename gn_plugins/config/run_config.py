"""A run's config.yaml, whose MODEL.WEIGHTS are the trained ones so that detectron2's predictor runs those."""

from dataclasses import replace
from pathlib import Path

from detectron2.config import CfgNode

from .settings import Changes, Settings, changed

# Filled in from the data, so only a config that a run wrote has it.
WRITTEN_BY_A_RUN = "MODEL.CATEGORY_IDS"


def dump_run_config(cfg: CfgNode, final: Path) -> str:
    paths = dict.fromkeys(("MODEL.WEIGHTS", "MODEL.TRAINED_WEIGHTS"), str(final.absolute()))
    paths |= {
        "MODEL.INITIAL_WEIGHTS": cfg.MODEL.WEIGHTS,
        "OUTPUT_DIR": str(final.parent.absolute()),
    }
    return changed(cfg, paths).dump(allow_unicode=True)


def runs_config(settings: Settings) -> str | None:
    """The path of the run's config that the settings came from, if they came from one."""
    source = settings.sources.get(WRITTEN_BY_A_RUN)
    return (
        source
        if not settings.typed(WRITTEN_BY_A_RUN) and settings.sources.get("VERSION") == source
        else None
    )


def lies_in_a_run(config: str | Path) -> bool:
    return Path(config).name == "config.yaml" and Path(config).with_name("metrics.json").exists()


def names_other_weights(settings: Settings) -> bool:
    """Whether the user has set MODEL.WEIGHTS since a run wrote this config."""
    edited = settings["MODEL.TRAINED_WEIGHTS"] not in ("", settings["MODEL.WEIGHTS"])
    return edited or settings.sources.get("MODEL.WEIGHTS") != runs_config(settings)


def for_training(settings: Settings, resume: bool, other_data: bool) -> Settings:
    """A run's config repeats that run from its first weights, or resumes it where the config lies now."""
    source, trained = runs_config(settings), settings["MODEL.TRAINED_WEIGHTS"]
    if source is None:
        return settings
    changes: Changes = {"MODEL.TRAINED_WEIGHTS": "", "MODEL.INITIAL_WEIGHTS": ""}
    own_folder = not trained or Path(trained).parent == Path(settings["OUTPUT_DIR"])
    if (
        resume
        and own_folder
        and settings.sources["OUTPUT_DIR"] == source
        and Path(source).name == "config.yaml"
    ):
        changes["OUTPUT_DIR"] = str(Path(source).parent)
    if trained and not names_other_weights(settings):
        changes["MODEL.WEIGHTS"] = settings["MODEL.INITIAL_WEIGHTS"]
    sources = dict(settings.sources)
    if other_data and sources.get("INPUT.VALUE_RANGE") == source:
        changes["INPUT.VALUE_RANGE"] = []
        del sources["INPUT.VALUE_RANGE"]
    return replace(settings.changed(changes), sources=sources)
