"""gn-plugins predict"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..errors import InputError
from .arguments import add_model_arguments, as_request, is_key


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "config", metavar="RUN", help="a run's folder or checkpoint, or a config with --weights"
    )
    parser.add_argument(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="files, folders or a dataset; then KEY VALUE pairs",
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="where results and pictures go")
    parser.add_argument(
        "--threshold",
        type=float,
        help="the minimum score to draw (default: the one with the best validation F1, or 0.5)",
    )
    parser.add_argument(
        "--tile",
        type=int,
        metavar="PIXELS",
        help="cut images into overlapping tiles of this size; 0 keeps them whole",
    )
    parser.add_argument(
        "--labels",
        choices=("yolo", "voc", "labelme", "coco"),
        help="also write annotations in this format",
    )
    parser.add_argument(
        "--timeline",
        action="store_true",
        help="write a video classifier's timeline for short videos too",
    )
    add_model_arguments(parser)


def run(arguments: Namespace) -> int:
    from ..workflows.predict import predict
    from ..workflows.show import require_none_failed

    words = arguments.inputs
    first_key = next((index for index, word in enumerate(words) if is_key(word)), len(words))
    if not first_key:
        raise InputError("Give at least one INPUT.")
    if arguments.threshold is not None and not 0 <= arguments.threshold <= 1:
        raise InputError("--threshold is a score from 0 to 1.")
    arguments.options = words[first_key:] + (
        [] if arguments.tile is None else ["INPUT.TILE", str(arguments.tile)]
    )
    failed = predict(
        as_request(arguments),
        words[:first_key],
        Path(arguments.out).expanduser(),
        arguments.threshold,
        arguments.labels,
        arguments.timeline,
    )
    require_none_failed(failed, arguments.skip_bad)
    return 0
