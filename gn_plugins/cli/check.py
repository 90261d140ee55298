"""gn-plugins check"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from .arguments import DATA_HELP, add_root


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=DATA_HELP)
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE.png",
        help="draw sample images with their labels into this .png or .jpg file",
    )
    parser.add_argument(
        "--as-coco",
        type=Path,
        metavar="FILE.json",
        help="write the boxes and masks, as they were read, in COCO's format",
    )
    add_root(parser)


def run(arguments: Namespace) -> int:
    from ..workflows.check import check

    check(
        arguments.data,
        arguments.root or "",
        *(path and path.expanduser() for path in (arguments.out, arguments.as_coco)),
    )
    return 0
