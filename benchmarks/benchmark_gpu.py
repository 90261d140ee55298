"""Checks the kernels, trains both quick models, and times Mask R-CNN beside detectron2.

python benchmarks/benchmark_gpu.py --out gpu.md

It writes one report, which keeps every result so far if a part fails. Without a GPU it goes through
the same steps at a tiny size, and its figures mean nothing.
"""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import torch
from common.hardware import hardware
from common.models import FROZEN, OURS, STOCK
from common.trainers import CONFIG, PRECISIONS, Figures, Setting, measure
from tabulate import tabulate

from gn_plugins.data.synthetic.files import write_motions, write_scenes
from gn_plugins.engine.devices import usable_cores
from gn_plugins.errors import InputError
from gn_plugins.ops.backends import BACKENDS, obstacle_to_kernels

# The largest check holds about twelve float64 tensors of 51 million values.
_BYTES_OF_A_CHECK = 6 * 2**30
COMPILED = "ours, compiled"
_COCO = "coco/annotations/instances_train2017.json"
_COCO_SIZES = [(480, 640), (427, 640), (640, 480), (375, 500), (640, 427), (612, 612)]
_HEADER = ["Batch", "Precision", "Model"]
_HEADER += ["Training, images/s", "Peak, MB", "Inference, images/s", "Peak, MB"]
_TINY = """MODEL.RESNETS.DEPTH=18 MODEL.RESNETS.STEM_OUT_CHANNELS=32
MODEL.RESNETS.RES2_OUT_CHANNELS=64 MODEL.FPN.OUT_CHANNELS=32 MODEL.ROI_BOX_HEAD.CONV_DIM=32
MODEL.ROI_BOX_HEAD.FC_DIM=32 MODEL.ROI_MASK_HEAD.CONV_DIM=32
MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE=8 MODEL.RPN.POST_NMS_TOPK_TEST=8
INPUT.MIN_SIZE_TRAIN=[48,64] INPUT.MIN_SIZE_TEST=64 MODEL.GN.BATCHING=together
DATALOADER.NUM_WORKERS=0"""


def run(*words: object, **variables: str) -> str:
    done = subprocess.run(
        [sys.executable, *map(str, words)],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(f"python {' '.join(map(str, words))}\n{done.stdout}{done.stderr}")
    return done.stdout


def check_kernels(on_gpu: bool) -> str:
    checks = partial(run, Path(__file__).parent / "common/kernel_checks.py")
    if not on_gpu:
        if find_spec("triton") is None:
            return "Kernels: not checked, because Triton is not installed."
        count = int(checks("cpu", 0, 16, TRITON_INTERPRET="1"))
        return f"Kernels: {count} checks passed in Triton's interpreter."
    if obstacle := obstacle_to_kernels(0):
        return f"Kernels: not used, because {obstacle}."
    # Nearly all the time goes to compiling, so the cores share it.
    fitting = torch.cuda.mem_get_info()[0] // _BYTES_OF_A_CHECK
    shares = max(min(usable_cores(), fitting, 10), 1)
    with ThreadPoolExecutor(shares) as pool:
        count = sum(map(int, pool.map(lambda share: checks("cuda", share, shares), range(shares))))
    return f"Kernels: {count} checks passed."


def train_detector(data: Path | None, folder: Path, options: list[str]) -> str:
    if data is None:
        count = 4 if options else 200
        sets = [write_scenes(folder / f"scenes/{seed}.json", count, seed) for seed in (0, 1)]
    else:
        sets = [data / "fruits_nuts/train.json", data / "fruits_nuts/val.json"]
    scores = _train("quick/mask_rcnn_gn.yaml", sets, folder / "detector", options)
    source = "generated scenes" if data is None else "fruits_nuts"
    return (
        f"Quick detector on {source}: "
        f"box AP {scores['bbox']['AP']:.1f}, mask AP {scores['segm']['AP']:.1f}."
    )


def train_video_model(data: Path | None, folder: Path, options: list[str]) -> str:
    if data is None:
        sets = [
            write_motions(folder / f"motions/{seed}", 1 if options else 20, seed) for seed in (0, 1)
        ]
        options = [*options, "INPUT.RANDOM_FLIP=none"]
    else:
        sets = [data / "weizmann/train", data / "weizmann/val"]
    scores = _train("quick/i3d_gn.yaml", sets, folder / "video", options)["classification"]
    source = "generated clips" if data is None else "weizmann"
    return f"Quick video model on {source}: top-1 {scores['top1']:.1f}."


def _train(
    config: str, sets: list[Path], out: Path, options: list[str]
) -> dict[str, dict[str, float]]:
    run(
        "-m",
        "gn_plugins",
        "train",
        config,
        "--train",
        sets[0],
        "--val",
        sets[1],
        "--out",
        out,
        "SEED=0",
        *options,
    )
    return json.loads((out / "results.json").read_text())


def row_of(figures: Figures, stock: Figures | None) -> list[str]:
    columns = {"training": 1, "training_peak": 0, "inference": 1, "inference_peak": 0}
    cells = []
    for field, digits in columns.items():
        value = getattr(figures, field)
        cell = "" if value is None else f"{value:.{digits}f}"
        if cell and stock:
            cell += f" ({value / getattr(stock, field):.2f})"
        cells.append(cell)
    return cells


def time_models(photos: Path, arguments: argparse.Namespace, on_gpu: bool) -> Iterator[list[str]]:
    """Yields the table's rows. A model that does not fit the GPU gets a row that says so."""
    workers = f"DATALOADER.NUM_WORKERS={min(usable_cores(), 8)}"
    options = (*([workers] if on_gpu else _TINY.split()), *arguments.options)
    variants = {name: (name, options) for name in (STOCK, FROZEN, OURS)}
    if arguments.compile:
        variants[COMPILED] = (OURS, (*options, "MODEL.GN.COMPILE=True"))
    batches = arguments.batches or ((2, 16) if on_gpu else (2,))
    has_bf16 = not on_gpu or torch.cuda.is_bf16_supported(including_emulation=False)
    precisions = arguments.precisions or ("fp32", "bf16" if has_bf16 else "fp16")
    for batch, precision in product(batches, precisions):
        steps = max(96 // batch, 20) if on_gpu else 2
        figures: dict[str, Figures] = {}
        for name, (variant, own) in variants.items():
            setting = Setting(str(photos), batch, PRECISIONS[precision], steps, own)
            try:
                figures[name] = measure(variant, setting)
                cells = row_of(figures[name], figures.get(STOCK))
            except (torch.OutOfMemoryError, InputError) as error:
                if "out of memory" not in str(error).lower():
                    raise
                cells = ["out of memory", "", "", ""]
            yield [str(batch), precision, name.replace("*", "\\*"), *cells]
            if "kernels" in BACKENDS and BACKENDS["kernels"].given_up:
                raise RuntimeError("A kernel failed, so the last row is not the kernels'.")


class Report:
    """Paragraphs and a table, which are printed as they come and written anew after each."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.paragraphs: list[str] = []
        self.rows: list[list[str]] = []
        self.has_failures = False

    def add(self, paragraph: str) -> None:
        self.paragraphs.append(paragraph)
        self._write(paragraph)

    def add_rows(self, rows: Iterator[list[str]]) -> str:
        for row in rows:
            self.rows.append(row)
            self._write(" | ".join(row))
        return "In brackets are the ratios to stock GN."

    def attempt(self, name: str, part: Callable[[], str]) -> None:
        print(f"{name}...", flush=True)  # A part is silent for minutes.
        try:
            self.add(part())
        except Exception:
            self.has_failures = True
            self.add(f"**{name} failed:**\n\n```text\n{traceback.format_exc()[-3000:]}```")

    def _write(self, news: str) -> None:
        print(news, flush=True)
        table = [tabulate(self.rows, _HEADER, "github")] if self.rows else []
        if self.path:
            self.path.write_text("\n\n".join([*self.paragraphs, *table]) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--out", type=Path, help="a Markdown file for the table")
    parser.add_argument(
        "--data",
        type=Path,
        default=os.environ.get("GN_TEST_DATA") or None,
        help="the data of docs/results/setup.md; default: GN_TEST_DATA, or else generated data",
    )
    parser.add_argument(
        "--photos", type=Path, help="a COCO file with masks, to time on in place of --data's"
    )
    parser.add_argument("--batches", nargs="+", type=int, help="default: 2 and 16")
    parser.add_argument(
        "--precisions",
        nargs="+",
        choices=PRECISIONS,
        help="default: fp32, and what training uses; fp16 needs a GPU",
    )
    parser.add_argument(
        "--compile", action="store_true", help="also time MODEL.GN.COMPILE; adds minutes"
    )
    parser.add_argument("--skip", nargs="+", choices=["kernels", "quick", "timing"], default=[])
    parser.add_argument(
        "options", nargs="*", metavar="KEY VALUE", help="config settings for the timed models"
    )
    arguments, began, on_gpu = parser.parse_args(), time.perf_counter(), torch.cuda.is_available()
    data = arguments.data
    # Or DefaultTrainer sets up a log on the terminal.
    logging.getLogger("detectron2").setLevel(logging.INFO)

    report = Report(arguments.out)
    report.add(f"{hardware('cuda' if on_gpu else 'cpu')}, torch {torch.__version__}.")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if "kernels" not in arguments.skip:
            report.attempt("The kernel checks", partial(check_kernels, on_gpu))
        if "quick" not in arguments.skip:
            short = [] if on_gpu else ["SOLVER.MAX_ITER=2", "TEST.NUM_CLIPS=1"]
            report.attempt("The detector", partial(train_detector, data, folder, short))
            report.attempt("The video model", partial(train_video_model, data, folder, short))
        if "timing" not in arguments.skip:
            photos = arguments.photos or (data and data / _COCO)
            source = "generated scenes" if photos is None else photos.name
            sizes = _COCO_SIZES if on_gpu else [(48, 64), (96, 64)]
            photos = photos or write_scenes(folder / "photos.json", 48 if on_gpu else 4, 0, sizes)
            report.add(f"The table is of {CONFIG} on {source}.")
            rows = time_models(photos, arguments, on_gpu)
            report.attempt("The timing", partial(report.add_rows, rows))
    report.add(f"All this took {time.perf_counter() - began:.0f} s.")
    sys.exit(int(report.has_failures))


if __name__ == "__main__":
    main()
