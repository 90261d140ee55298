"""gn-plugins train"""

from argparse import ArgumentParser, Namespace

from .arguments import DATA_HELP, add_launch_arguments, add_model_arguments, is_key


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "config",
        nargs="?",
        metavar="CONFIG",
        help="a YAML or Python config, such as quick/mask_rcnn_gn.yaml (default: chosen for the data)",
    )
    parser.add_argument("--train", metavar="DATA", help=DATA_HELP)
    parser.add_argument("--val", metavar="DATA", help="the validation data")
    parser.add_argument(
        "--out", metavar="RUN", help="the run's folder (default: the config's OUTPUT_DIR)"
    )
    parser.add_argument(
        "--resume", action="store_true", help="continue from the newest checkpoint in RUN"
    )
    parser.add_argument(
        "--epochs", type=float, help="passes over the data; the schedule is rescaled to fit"
    )
    parser.add_argument(
        "--minutes", type=float, help="how long the run may take; the schedule is rescaled to fit"
    )
    add_model_arguments(parser)
    add_launch_arguments(parser)


def run(arguments: Namespace) -> int:
    from ..api import train

    flags = dict(vars(arguments))
    if is_key(flags["config"] or ""):
        flags["options"], flags["config"] = [flags["config"], *flags["options"]], None
    train(opts=flags.pop("options"), **flags)
    return 0
