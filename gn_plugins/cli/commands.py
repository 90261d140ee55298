"""What each command does with its parsed arguments.

The imports are inside the functions, so that --help and a mistyped flag need not wait for torch.
"""

import re
from argparse import Namespace
from dataclasses import fields
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import InputError

if TYPE_CHECKING:
    from ..workflows.request import Request

_CONFIG_KEY = re.compile(
    r"(MODEL|INPUT|TEST|SOLVER|DATALOADER|DATASETS|MONITOR)\.[A-Z]"
    r"|(SEED|HOOKS|OUTPUT_DIR|VIS_PERIOD|CUDNN_BENCHMARK)(=|$)"
    r"|(model|dataloader|train)\.[\w.]+="
)


def run_train(args: Namespace) -> None:
    from ..api import train

    if _is_config_key(args.config or ""):
        args.options = [args.config, *args.options]
        args.config = None
    flags = dict(vars(args))
    train(opts=flags.pop("options"), **flags)


def run_eval(args: Namespace) -> None:
    from ..engine.distributed import launch
    from ..workflows.evaluate import evaluate, evaluate_predictions
    from ..workflows.show import show_evaluations

    if (args.config is None) == (args.predictions is None):
        raise InputError("Give exactly one of a run folder, a config and --predictions.")
    if args.predictions is None:
        show_evaluations(launch(partial(evaluate, _as_request(args)), args.num_gpus) or [])
    elif args.val is None:
        raise InputError("--predictions needs --val, the annotations to score against.")
    else:
        out = None
        if args.out:
            out = Path(args.out).expanduser()
        show_evaluations([evaluate_predictions(args.predictions, args.val, args.root or "", out)])


def run_predict(args: Namespace) -> None:
    from ..workflows.predict import predict
    from ..workflows.show import require_none_failed

    inputs = list(takewhile(lambda word: not _is_config_key(word), args.inputs))
    if not inputs:
        raise InputError("Give at least one INPUT.")
    _require_score(args.threshold)
    args.options = args.inputs[len(inputs) :]
    if args.tile is not None:
        args.options += ["INPUT.TILE", str(args.tile)]
    out = Path(args.out).expanduser()
    failed = predict(
        _as_request(args), inputs, out, args.threshold, args.labels, args.timeline, args.pictures
    )
    require_none_failed(failed, args.skip_bad)


def run_export(args: Namespace) -> None:
    from ..workflows.export import export

    _require_score(args.threshold)
    request = _as_request(args, out=None)
    export(request, args.format, args.out, args.threshold, args.check_on, args.precision)


def run_check(args: Namespace) -> None:
    from ..workflows.check import check

    check(args.data, args.root or "", args.out, args.as_coco)


def run_convert(args: Namespace) -> None:
    from ..weights.convert.convert import MIN_AGREEMENT
    from ..workflows.convert import convert

    if args.min_agreement is None:
        args.min_agreement = MIN_AGREEMENT
    convert(_as_request(args, out=None), args.calibrate, args.out, args.min_agreement)


def run_study(args: Namespace) -> None:
    from tabulate import tabulate

    from ..studies import run

    request = _as_request(args, config="", out=None)
    results = run.run_study(args.name, request, args.out, args.seeds, args.jobs)
    table = tabulate(results.table(), "keys", floatfmt=".2f", missingval="-")
    print(
        f"\nTop-1 error (%) at a small scale: {results.ours}.\n"
        f"Published: {results.published}. Compare the trends, not the levels.\n\n{table}\n"
    )
    print(f"Wrote {', '.join(path.name for path in results.write(args.out))} in {args.out}")


def run_report(args: Namespace) -> None:
    from ..workflows.report import write_report

    write_report(args.runs, args.out, args.val or "", args.root or "")
    print(f"Wrote {args.out}")


def _as_request(args: Namespace, **overrides: str | None) -> "Request":
    from ..workflows.request import Request

    values = dict(vars(args), **overrides)
    return Request(**{f.name: values[f.name] for f in fields(Request) if f.name in values})


def _require_score(threshold: float | None) -> None:
    if threshold is not None and not 0 <= threshold <= 1:
        raise InputError("--threshold is a score from 0 to 1.")


def _is_config_key(word: str) -> bool:
    return bool(_CONFIG_KEY.match(word)) and not Path(word).exists()
