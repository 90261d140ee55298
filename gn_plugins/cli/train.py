"""gn-plugins train"""

from argparse import ArgumentParser, Namespace
from functools import partial

from .arguments import DATA_HELP, add_launch_arguments, add_model_arguments, as_request
from .console import print_evaluations, set_up_console


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "config", metavar="CONFIG", help="a YAML file, or a shipped one: quick/mask_rcnn_gn.yaml"
    )
    parser.add_argument("--train", metavar="DATA", help=DATA_HELP)
    parser.add_argument("--val", metavar="DATA", help="data to score the model on")
    parser.add_argument("--out", metavar="RUN", help="the run's folder (default: the config's OUTPUT_DIR)")
    parser.add_argument("--resume", action="store_true", help="go on from the newest checkpoint in RUN")
    parser.add_argument("--epochs", type=float, help="passes over the data; the schedule is rescaled to fit")
    add_model_arguments(parser)
    add_launch_arguments(parser)


def run(arguments: Namespace) -> int:
    from ..engine.distributed import Cluster, launch
    from ..engine.train import train

    evaluations = launch(partial(train, as_request(arguments)), Cluster(arguments.num_gpus), set_up_console)
    print_evaluations(evaluations)
    return 0
