"""gn-plugins demo: trains a small detector and a video model on generated shapes."""

import shutil
import sysconfig
from argparse import Namespace
from pathlib import Path

from ..errors import InputError
from ..files import DEMO_MARK

_OUTPUTS = ("data", "detection", "video", "report.html")


def run_demo(args: Namespace) -> None:
    from ..data.synthetic.files import write_motions, write_scenes
    from ..workflows.report import write_report

    out = args.out
    detection = out / "detection"
    video = out / "video"
    report = out / "report.html"
    _clear_earlier_demo(out)

    print(
        "1/2  A GN Mask R-CNN learns from scratch to find shapes, and is scored on new ones.",
        flush=True,
    )
    data = write_scenes(out / "data/scenes/train.json", 2000, seed=0)
    val = write_scenes(out / "data/scenes/val.json", 100, seed=1)
    examples = sorted(val.with_suffix("").iterdir())[:6]
    _train_and_predict("quick/demo_detection.yaml", data, val, examples, detection, args.options)

    print(
        "\n2/2  A GN I3D learns from scratch which way shapes move, and is scored on new videos.",
        flush=True,
    )
    data = write_motions(out / "data/motions/train", 150, seed=0)
    val = write_motions(out / "data/motions/val", 25, seed=1)
    examples = sorted(val.glob("*/*_000.mp4"))
    _train_and_predict("quick/demo_video.yaml", data, val, examples, video, args.options)

    write_report([detection, video], report)
    print(
        f"\nThe pictures are in {detection}/predictions and {video}/predictions.\n"
        f"The report of both runs is {report}: open it in a browser.\n"
        "\nNext, train on the folder that your labelling tool exported:"
    )
    if shutil.which("gn-plugins") is None:
        print(f'  export PATH="{sysconfig.get_path("scripts")}:$PATH"')
    print("  gn-plugins train --train YOUR_EXPORT --out output/mine --minutes 15")


def _train_and_predict(
    config: str, data: Path, val: Path, examples: list[Path], folder: Path, options: list[str]
) -> None:
    from ..api import train
    from ..config import SHIPPED_CONFIGS
    from ..workflows.predict import predict
    from ..workflows.request import Request

    train(SHIPPED_CONFIGS / config, train=data, val=val, out=folder, opts=options)
    predict(Request(str(folder)), list(map(str, examples)), folder / "predictions", threshold=0.5)


def _clear_earlier_demo(out: Path) -> None:
    """Only what a demo wrote is ever removed."""
    present = [out / name for name in _OUTPUTS if (out / name).exists()]
    if present and not (out / DEMO_MARK).exists():
        raise InputError(f"{present[0]} exists and is not from a demo. Choose another --out.")
    for path in present:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    out.mkdir(parents=True, exist_ok=True)
    (out / DEMO_MARK).touch()
