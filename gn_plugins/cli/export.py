"""gn-plugins export"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from .arguments import add_model_arguments, as_request, score


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "config", metavar="RUN", help="a run's folder or checkpoint, or a config with --weights"
    )
    parser.add_argument(
        "--format",
        required=True,
        choices=("onnx", "torch", "detectron2", "hub"),
        help="what will run the model",
    )
    parser.add_argument(
        "--out", required=True, type=Path, metavar="DIR", help="a new or empty folder"
    )
    parser.add_argument(
        "--threshold",
        type=score,
        help="the minimum score that a detector returns (default: the config's)",
    )
    parser.add_argument(
        "--check-on",
        metavar="DATA",
        help="files on which to compare the export with the trained model (default: the run's data)",
    )
    add_model_arguments(parser)
    parser.add_argument(
        "options",
        nargs="*",
        metavar="KEY VALUE",
        help="config settings, e.g. INPUT.MIN_SIZE_TEST 640",
    )


def run(arguments: Namespace) -> int:
    from ..workflows.export import export

    out, arguments.out = arguments.out.expanduser(), None
    export(as_request(arguments), arguments.format, out, arguments.threshold, arguments.check_on)
    return 0
