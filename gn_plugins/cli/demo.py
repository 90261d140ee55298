"""gn-plugins demo"""

import shutil
import sysconfig
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..errors import InputError
from ..files import DEMO_MARK

_PARTS = ("data", "detection", "video", "report.html")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, default=Path("output/demo"), metavar="DIR", help="default: output/demo"
    )
    parser.add_argument(
        "options", nargs="*", metavar="KEY VALUE", help="config settings for both runs"
    )


def run(arguments: Namespace) -> int:
    from ..data.synthetic.files import write_motions, write_scenes
    from ..workflows.report import write_report

    out = arguments.out.expanduser()
    _clear_earlier_demo(out)
    print("1/2  A GN Mask R-CNN learns to find shapes, from scratch.", flush=True)
    scenes = write_scenes(out / "data/scenes/train.json", 2000, seed=0)
    unseen_scenes = write_scenes(out / "data/scenes/val.json", 100, seed=1)
    examples = sorted(unseen_scenes.with_suffix("").iterdir())[:6]
    _show(
        "quick/demo_detection.yaml",
        scenes,
        unseen_scenes,
        examples,
        out / "detection",
        arguments.options,
    )

    print("\n2/2  A GN I3D learns which way shapes move, from scratch.", flush=True)
    videos = write_motions(out / "data/motions/train", 40, seed=0)
    unseen_videos = write_motions(out / "data/motions/val", 8, seed=1)
    examples = sorted(unseen_videos.glob("*/*_000.mp4"))
    _show(
        "quick/demo_video.yaml", videos, unseen_videos, examples, out / "video", arguments.options
    )

    write_report([out / "detection", out / "video"], out / "report.html")
    print(
        f"\nThe pictures are in {out / 'detection/predictions'} and {out / 'video/predictions'}.\n"
        f"The report of both runs is {out / 'report.html'}: open it in a browser.\n"
        "\nNext, train on the folder that your labelling tool exported:"
    )
    if shutil.which("gn-plugins") is None:
        print(f'  export PATH="{sysconfig.get_path("scripts")}:$PATH"')
    print("  gn-plugins train --train YOUR_EXPORT --out output/mine --minutes 15")
    return 0


def _show(
    config: str, data: Path, unseen: Path, examples: list[Path], folder: Path, options: list[str]
) -> None:
    from ..config import SHIPPED_CONFIGS
    from ..engine.distributed import World
    from ..workflows.predict import predict
    from ..workflows.request import Request
    from ..workflows.show import show_evaluations
    from ..workflows.train import train

    request = Request(
        str(SHIPPED_CONFIGS / config), options, train=str(data), val=str(unseen), out=str(folder)
    )
    evaluations = train(request, World())
    print("\nScores on data that the model has not seen:", flush=True)
    show_evaluations(evaluations)
    predict(
        Request(str(folder)),
        [str(path) for path in examples],
        folder / "predictions",
        threshold=0.5,
    )


def _clear_earlier_demo(out: Path) -> None:
    """Only what a demo wrote is ever removed."""
    present = [out / name for name in _PARTS if (out / name).exists()]
    if present and not (out / DEMO_MARK).exists():
        raise InputError(f"{present[0]} exists and is not from a demo. Choose another --out.")
    for path in present:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    out.mkdir(parents=True, exist_ok=True)
    (out / DEMO_MARK).touch()
