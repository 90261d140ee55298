"""gn-plugins check"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from .arguments import DATA_HELP, add_root


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=DATA_HELP)
    parser.add_argument(
        "--out", type=Path, help="draw a contact sheet: a .png or .jpg file, or a folder for it"
    )
    add_root(parser)


def run(arguments: Namespace) -> int:
    from ..workflows.check import check

    check(arguments.data, arguments.root or "", arguments.out and arguments.out.expanduser())
    return 0
