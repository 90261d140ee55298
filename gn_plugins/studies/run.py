"""Runs a study: each arm with each seed, in a folder that remembers what is done."""

import json
import logging
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from detectron2.config import CfgNode

from ..config import Values, flatten
from ..data.synthetic.stream import SHAPESET, drawn
from ..engine.distributed import Comm
from ..errors import Diverged, InputError, capped, require_one_of
from ..files import STUDY_MARK, Json, read_json, require_folder, write_json
from ..workflows.inputs import RunData, open_run_data, read_training_sets
from ..workflows.models import build_on_cpu
from ..workflows.request import Request, configure
from ..workflows.resolve import resolve
from ..workflows.train import train
from .catalog import STUDIES, Arm, Study
from .results import FILES, Outcome, Results, Row
from .workers import side_by_side

logger = logging.getLogger(__name__)

MAX_SEEDS = 1000

_HOLD_OUT = 0.2
_SHARED_EXAMPLES = 500_000
_SET_BY_STUDY = ("SEED", "OUTPUT_DIR")
# These leave a run's result as it is. The data's fingerprints are compared in place of its paths.
_MAY_CHANGE = (
    *_SET_BY_STUDY,
    "DATASETS.TRAIN",
    "DATASETS.TEST",
    "DATASETS.ROOT",
    "DATALOADER.NUM_WORKERS",
    "DATALOADER.SKIP_BAD",
    "MODEL.DEVICE",
    "SOLVER.CHECKPOINT_PERIOD",
    "SOLVER.KEEP_CHECKPOINTS",
)


@dataclass(frozen=True)
class _Run:
    name: str
    request: Request
    folder: Path

    @property
    def outcome_file(self) -> Path:
        return self.folder / "outcome.json"

    def outcome(self) -> Outcome:
        try:
            return Outcome(**read_json(self.outcome_file))
        except TypeError:
            raise InputError(
                f"{self.outcome_file} is damaged. Delete it to score the run again."
            ) from None


def run_study(name: str, request: Request, out: Path, seeds: int, jobs: int | None) -> Results:
    """Does those runs of a study that its folder does not hold yet.

    Args:
        name: A key of ``STUDIES``.
        request: The user's data and settings. The study supplies its config.
        out: The study's folder.
        seeds: How many times to run each arm.
        jobs: How many runs to do at a time. With None, one for each GPU or core.

    Returns:
        The outcomes of all runs, by arm.
    """
    require_one_of("The study", name, STUDIES)
    if not 1 <= seeds <= MAX_SEEDS or (jobs is not None and jobs < 1):
        raise InputError(f"--seeds must be from 1 to {MAX_SEEDS}, and --jobs at least 1.")
    study = STUDIES[name]
    trained = " ".join([study.config, *request.options])
    request, cfg, data = _prepare_data(study, replace(request, config=study.config, resume=True))
    arms = study.arms(cfg)
    settings = {arm.name: _checked_settings(_with_settings(request, arm.settings)) for arm in arms}
    _claim(out, {"study": name, "data": data, "arms": settings})

    runs = [_plan(request, arm, seed, out) for seed in range(seeds) for arm in arms]
    distinct = {run.folder: run for run in runs}.values()  # Some arms share a run.
    pending = [run for run in distinct if not run.outcome_file.exists()]
    done = len(distinct) - len(pending)
    logger.info(f"{name}: {len(distinct)} runs, of which {done} are already done.")
    finished = side_by_side(_train_and_score, pending, jobs, cfg.MODEL.DEVICE)
    for count, run in enumerate(finished, done + 1):
        outcome = run.outcome()
        score = "diverged" if outcome.error is None else f"error {outcome.error:.1f}%"
        logger.info(
            f"[{count}/{len(distinct)}] {run.name}: {score} in {outcome.cpu_seconds:.0f} s of CPU"
        )

    rows = []
    for index, arm in enumerate(arms):
        own = runs[index :: len(arms)]
        rows.append(Row(arm, [run.outcome() for run in own], [run.folder for run in own]))
    examples = cfg.SOLVER.MAX_ITER * cfg.SOLVER.IMS_PER_BATCH
    # With its parent, because the folder itself is often just "train".
    source = capped([Path(*Path(source).parts[-2:]).as_posix() for source in cfg.DATASETS.TRAIN])
    ours = f"{trained} on {source}, {examples:,} examples a run, seeds: {seeds}"
    return Results(study, rows, ours, study.source(cfg))


def _prepare_data(study: Study, request: Request) -> tuple[Request, CfgNode, list[str]]:
    """Checks the data, and holds out a part of it if there is no validation data.

    Returns:
        The request with that part held out, its config, and each dataset's fingerprint.
    """
    given = request.command_line().values
    taken = [key for key in (*study.varies, *_SET_BY_STUDY) if key in given]
    if taken:
        raise InputError(f"The study itself sets {' and '.join(taken)}. Leave that out.")
    cfg = resolve(request.sources()).cfg
    if not cfg.DATASETS.TRAIN:
        raise InputError(
            "This study needs real images or videos. Give --train a folder of classes."
        )
    if study.monitored and not cfg.MONITOR.PERIOD:
        raise InputError("This study reads the monitors, so MONITOR.PERIOD must be above 0.")
    cfg, data = _open_data(request)
    if not data.validation:
        if list(cfg.DATASETS.TRAIN) == [SHAPESET]:
            request = replace(request, val=SHAPESET)
        else:
            logger.info("Holding out a fifth of each class for validation.")
            request = _with_settings(request, {"DATASETS.HOLD_OUT": _HOLD_OUT})
        cfg, data = _open_data(request)
    data.check_files()
    return request, cfg, [dataset.fingerprint() for dataset in (*data.training, *data.validation)]


def _open_data(request: Request) -> tuple[CfgNode, RunData]:
    settings = configure(request.sources(), training=True)
    settings, data = open_run_data(request, settings, read_training_sets(settings))
    return settings.cfg, data


def _with_settings(request: Request, values: Values) -> Request:
    return replace(request, overrides={**request.overrides, **values})


def _checked_settings(request: Request) -> Json:
    settings = configure(request.sources())
    build_on_cpu(settings)  # An arm that cannot be built is refused before any other has run.
    values = {key: value for key, value in flatten(settings.cfg).items() if key not in _MAY_CHANGE}
    return json.loads(json.dumps(values))  # As they will be read back.


def _claim(out: Path, plan: Json) -> None:
    """Record the plan in a new folder, or require that it is the folder's own."""
    path = out / "study.json"
    remedy = "Repeat its command, or choose another --out."
    if not path.exists():
        taken = [name for name in (*FILES, "runs") if (out / name).exists()]
        if taken:
            raise InputError(f"{out} holds {capped(taken)}, but no study. Choose another --out.")
        require_folder(out)
        (out / STUDY_MARK).touch()
        write_json(path, plan)
        return
    saved = read_json(path)
    if not isinstance(saved, dict) or saved.keys() != plan.keys():
        raise InputError(f"{path} is not a study's record. Choose another --out.")
    if saved["study"] != plan["study"]:
        raise InputError(f"{out} holds the study {saved['study']}. {remedy}")
    if saved["data"] != plan["data"]:
        raise InputError(f"The study in {out} was begun on other data. {remedy}")
    changed: dict[str, str] = {}
    for arm, settings in plan["arms"].items():
        for key, before in saved["arms"].get(arm, {}).items():
            if settings.get(key, before) != before:
                changed.setdefault(key, f"{key} ({before} -> {settings[key]})")
    if changed:
        raise InputError(
            f"The study in {out} was begun with other settings: "
            f"{capped([*changed.values()])}. {remedy}"
        )


def _plan(request: Request, arm: Arm, seed: int, out: Path) -> _Run:
    name = arm.shared_run or arm.name
    folder = out / "runs" / f"{name.replace(' ', '_')}_seed{seed}"
    request = _with_settings(replace(request, out=str(folder)), {**arm.settings, "SEED": seed})
    return _Run(f"{name}, seed {seed}", request, folder)


def _train_and_score(run: _Run, comm: Comm) -> None:
    drawn.capacity = _SHARED_EXAMPLES  # The arms of one seed see the same Shapeset stream.
    start = _cpu_seconds()
    error = None
    message = ""
    try:
        evaluation = train(run.request, comm)[0]
    except Diverged as failure:
        message = failure.finding
    except InputError as failure:
        raise InputError(f"{run.name}: {failure}") from None
    else:
        if evaluation.headline is None or (evaluation.failed and not evaluation.skip_bad):
            failed = capped([f"{name} ({why})" for name, why in evaluation.failed])
            raise InputError(
                f"Validation files are unreadable: {failed}. Fix them, or use --skip-bad."
            )
        error = 100 - evaluation.headline
    outcome = Outcome(error, round(_cpu_seconds() - start, 1), message)
    write_json(run.outcome_file, asdict(outcome))


def _cpu_seconds() -> float:
    """Returns the CPU time of this process and of its children."""
    return sum(os.times()[:4])
