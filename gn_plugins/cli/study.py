"""gn-plugins study"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from .arguments import add_root


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="batch-size, norms, groups, features or init")
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="the study's folder; the same command resumes it",
    )
    parser.add_argument(
        "--train",
        metavar="DATA",
        help="class folders, a file list or a table; batch-size needs it, and the others default to shapeset",
    )
    parser.add_argument(
        "--val", metavar="DATA", help="the validation data (default: a fifth of --train, held out)"
    )
    add_root(parser)
    parser.add_argument("--skip-bad", action="store_true", help="skip missing or unreadable files")
    parser.add_argument(
        "--seeds",
        type=int,
        default=3,
        metavar="N",
        help="how many seeds to train each variant with (default 3)",
    )
    parser.add_argument(
        "--jobs",
        type=int,
        metavar="N",
        help="runs at a time (default: one for each GPU, or else each core)",
    )
    parser.add_argument(
        "options", nargs="*", metavar="KEY VALUE", help="config settings for every run"
    )


def run(arguments: Namespace) -> int:
    from tabulate import tabulate

    from ..studies.run import run_study
    from ..workflows.request import Request

    request = Request(
        "",
        arguments.options,
        arguments.train,
        arguments.val,
        arguments.root,
        skip_bad=arguments.skip_bad,
        imports=arguments.imports,
    )
    out = arguments.out.expanduser()
    results = run_study(arguments.name, request, out, arguments.seeds, arguments.jobs)
    print(
        f"\nTop-1 error (%) at a small scale: {results.ours}; {results.cpu_minutes:.1f} minutes of CPU."
    )
    print(f"Published: {results.published}. Compare the trends, not the levels.\n")
    print(tabulate(results.table(), "keys", floatfmt=".2f", missingval="-"), end="\n\n")
    print(f"Wrote {', '.join(path.name for path in results.write(out))} in {out}")
    return 0
