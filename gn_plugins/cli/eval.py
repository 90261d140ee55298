"""gn-plugins eval"""

from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

from ..errors import InputError
from .arguments import DATA_HELP, add_launch_arguments, add_model_arguments, as_request


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "config",
        nargs="?",
        metavar="RUN|CONFIG",
        help="a run's folder or checkpoint, or a config with --weights",
    )
    parser.add_argument("--val", metavar="DATA", help=DATA_HELP)
    parser.add_argument("--out", metavar="DIR", help="where results.json goes (default: RUN)")
    parser.add_argument(
        "--predictions",
        type=Path,
        metavar="FILE",
        help="evaluate this COCO results file instead of a model",
    )
    add_model_arguments(parser)
    add_launch_arguments(parser)


def run(arguments: Namespace) -> int:
    from ..engine.distributed import Cluster, launch
    from ..workflows.evaluate import evaluate, evaluate_predictions
    from ..workflows.show import show_evaluations

    if (arguments.config is None) == (arguments.predictions is None):
        raise InputError("Give exactly one of a run folder, a config and --predictions.")
    if arguments.predictions is None:
        show_evaluations(
            launch(partial(evaluate, as_request(arguments)), Cluster(arguments.num_gpus)) or []
        )
        return 0
    if arguments.val is None:
        raise InputError("--predictions needs --val, the annotations to score against.")
    out = Path(arguments.out).expanduser() if arguments.out else None
    show_evaluations(
        [evaluate_predictions(arguments.predictions, arguments.val, arguments.root or "", out)]
    )
    return 0
