"""gn-plugins report"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from .arguments import add_root


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", type=Path, metavar="RUN", help="folders from train or eval"
    )
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FILE.html", help="the page to write"
    )
    parser.add_argument(
        "--val",
        metavar="DATA",
        help="the COCO file to take pictures from, if a run does not know where it is",
    )
    add_root(parser)


def run(arguments: Namespace) -> int:
    from ..workflows.report import write_report

    write_report(arguments.runs, arguments.out, arguments.val or "", arguments.root or "")
    print(f"Wrote {arguments.out}")
    return 0
