"""Arguments that several commands share."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..workflows.request import Request

_KEY = re.compile(
    r"(MODEL|INPUT|TEST|SOLVER|DATALOADER|DATASETS|MONITOR)\.[A-Z]"
    r"|(SEED|HOOKS|OUTPUT_DIR|VIS_PERIOD|CUDNN_BENCHMARK)(=|$)"
    r"|(model|dataloader|train)\.[\w.]+="
)
DATA_HELP = (
    "a COCO, YOLO, VOC, labelme or VIA export, class folders, a file list or a registered dataset"
)


def add_imports(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE|FILE.py",
        help="import a file or module that registers your own models, datasets or hooks",
    )


def add_root(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--root",
        metavar="DIR",
        help="the folder of the images or videos, if they are not next to DATA",
    )


def add_model_arguments(parser: ArgumentParser) -> None:
    add_root(parser)
    parser.add_argument(
        "--weights",
        metavar="W",
        help="a weights file, a run folder, or a catalog://, detectron2:// or hf:// name",
    )
    parser.add_argument("--skip-bad", action="store_true", help="skip missing or unreadable files")


def add_launch_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--num-gpus",
        type=int,
        default=1,
        metavar="N",
        help="how many GPUs to use, with one process each (default 1)",
    )
    parser.add_argument(
        "options", nargs="*", metavar="KEY VALUE", help="config settings, e.g. SOLVER.MAX_ITER 500"
    )


def as_request(arguments: Namespace) -> "Request":
    from ..workflows.request import Request

    return Request(
        **{
            field.name: getattr(arguments, field.name)
            for field in fields(Request)
            if field.name in arguments
        }
    )


def score(word: str) -> float:
    if not 0 <= float(word) <= 1:
        raise ArgumentTypeError("it must be a score from 0 to 1")
    return float(word)


def is_key(word: str) -> bool:
    """Whether a word of the command line is a config key, and not a file."""
    return bool(_KEY.match(word)) and not Path(word).exists()
