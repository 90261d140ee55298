"""gn-plugins convert"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from .arguments import add_root, as_request


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "weights",
        metavar="RUN|WEIGHTS",
        help="a BN model: a run, a file, or hf://timm/resnet50.tv_in1k",
    )
    parser.add_argument(
        "--config",
        metavar="CONFIG",
        help="the BN model's config, for weights that come without one",
    )
    parser.add_argument(
        "--calibrate",
        required=True,
        metavar="DATA",
        help="a folder of images or videos, or a dataset; labels are not used",
    )
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="NEW_RUN|FILE.pth",
        help="a folder for the whole model, or a .pth file for a ResNet that stock detectron2 loads",
    )
    parser.add_argument(
        "--min-agreement",
        type=float,
        metavar="A",
        help="fail if the GN model's agreement with the BN model is lower, from 0 to 1 (default 0.8)",
    )
    add_root(parser)
    parser.add_argument("--skip-bad", action="store_true", help="skip unreadable files")
    parser.add_argument(
        "options", nargs="*", metavar="KEY VALUE", help="e.g. INPUT.MIN_SIZE_TEST 600"
    )


def run(arguments: Namespace) -> int:
    from ..weights.convert.convert import MIN_AGREEMENT
    from ..workflows.convert import convert

    out, floor = arguments.out.expanduser(), arguments.min_agreement
    arguments.out = None
    convert(
        as_request(arguments), arguments.calibrate, out, MIN_AGREEMENT if floor is None else floor
    )
    return 0
