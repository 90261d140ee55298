"""gn-plugins convert"""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "weights", metavar="WEIGHTS", help="a BN ResNet: a file, or hf://timm/resnet50.tv_in1k"
    )
    parser.add_argument("--calibrate", type=Path, required=True, metavar="PHOTOS", help="a folder of photos")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="the .pth file to write")
    parser.add_argument("--skip-bad", action="store_true", help="go on without unreadable photos")
    parser.add_argument("options", nargs="*", metavar="KEY VALUE", help="e.g. MODEL.GN.NUM_GROUPS 16")


def run(arguments: Namespace) -> int:
    from ..workflows.convert import convert

    photos, out = arguments.calibrate.expanduser(), arguments.out.expanduser()
    agreement = convert(arguments.weights, photos, out, arguments.options, arguments.skip_bad)
    print(f"Agreement with the BN network on {agreement.photos} photos kept out of the fit:")
    if agreement.same_class is not None:
        print(f"  same top class: {agreement.same_class:.0f}%")
    print(f"  cosine similarity of the pooled features: {agreement.feature_similarity:.2f}")
    print(f"Wrote {out}. Fine-tune from it with: gn-plugins train CONFIG --weights {out}")
    return 0
