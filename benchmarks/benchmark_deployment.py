"""Measures a trained run at work. docs/results/performance.md gives the commands and results."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnxruntime
import torch
from PIL import Image

import gn_plugins
from gn_plugins.data.video.clips import write_video
from gn_plugins.data.video.stream import FrameReader

# A child's ru_maxrss would count its parent's memory.
_WITH_PEAK = """
import sys
from gn_plugins.cli import main
status = main()
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
sys.exit(status)
"""
MEASURES: dict[str, Callable[[str, Path, Path], str]] = {}


def measure(function: Callable[[str, Path, Path], str]) -> Callable[[str, Path, Path], str]:
    MEASURES[function.__name__] = function
    return function


def command(*words: Any) -> float:
    """Runs gn-plugins, and returns its peak memory in MB."""
    program = [sys.executable, "-c", _WITH_PEAK, *map(str, words)]
    *lines, peak = subprocess.run(
        program, stdout=subprocess.PIPE, text=True, check=True
    ).stdout.splitlines()
    print(*lines, sep="\n")
    return int(peak) / 1024


def frames_of(video: Path) -> np.ndarray:
    return np.stack([frame.pixels for frame in FrameReader(str(video))])


@measure
def onnx(run: str, photos: Path, scratch: Path) -> str:
    """Each in turn on 20 photos, with the same number of threads."""
    command("export", run, "--format", "onnx", "--out", scratch / "onnx", "--check-on", photos)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry(
        "session.intra_op.allow_spinning", "0"
    )  # Or it would slow torch down.
    session, model = (
        onnxruntime.InferenceSession(scratch / "onnx/model.onnx", options),
        gn_plugins.load(run, "cpu"),
    )
    ways: list[Callable[[Any], Any]] = [model, lambda image: session.run(None, {"image": image})]
    seconds: list[list[float]] = [[], []]
    for path in sorted(photos.rglob("*.jpg"))[:20]:
        image = np.array(Image.open(path).convert("RGB"))
        for way, own in zip(ways, seconds, strict=True):
            time.sleep(0.2)  # torch's threads spin for a while.
            began = time.perf_counter()
            way(image)
            own.append(time.perf_counter() - began)
    eager, exported = map(median, seconds)
    return f"eager {1000 * eager:.0f} ms, ONNX {1000 * exported:.0f} ms: {eager / exported:.2f}x"


@measure
def tiles(run: str, photo: Path, scratch: Path) -> str:
    """As many copies of the photo as fit into 6000x4000 pixels."""
    picture, large = Image.open(photo).convert("RGB"), Image.new("RGB", (6000, 4000), "grey")
    places = list(np.ndindex(6000 // picture.width, 4000 // picture.height))
    for column, row in places:
        large.paste(picture, (column * picture.width, row * picture.height))
    large.save(scratch / "large.png", compress_level=1)
    counts: list[int] = []
    for path, options in ((photo, []), (scratch / "large.png", ["--tile", min(picture.size)])):
        out = scratch / f"out_{len(counts)}"
        peak = command("predict", run, path, "--out", out, "--labels", "voc", *options)
        counts.append(next(out.rglob("*.xml")).read_text().count("<object>"))
    return f"{counts[1]} in {len(places)} copies, {counts[0] * len(places)} singly; {peak:.0f} MB"


@measure
def video(run: str, clip: Path, scratch: Path) -> str:
    """Peak memory on 60 frames, and on ten times as many."""
    peaks = []
    for times in (1, 10):
        write_video(scratch / f"{times}.mp4", np.tile(frames_of(clip)[:60], (times, 1, 1, 1)))
        peaks.append(command("predict", run, scratch / f"{times}.mp4", "--out", scratch / "out"))
    return f"{peaks[0]:.0f} MB, and {peaks[1]:.0f} MB at ten times the length"


@measure
def timeline(run: str, folders: Path, scratch: Path) -> str:
    """The videos of class folders, shuffled with seed 0 and joined end to end."""
    paths = sorted(folders.glob("*/*.mp4"))
    videos = [
        (paths[i].parent.name, frames_of(paths[i]))
        for i in np.random.default_rng(0).permutation(len(paths))
    ]
    write_video(scratch / "joined.mp4", np.concatenate([frames for _, frames in videos]), fps=25)
    command("predict", run, scratch / "joined.mp4", "--out", scratch / "out", "--timeline")
    segments = json.loads((scratch / "out/joined_timeline.json").read_text())["segments"]
    truth = [name for name, frames in videos for _ in frames]
    places = np.searchsorted([own["end"] for own in segments], (np.arange(len(truth)) + 0.5) / 25)
    right = sum(segments[place]["class"] == name for place, name in zip(places, truth, strict=True))
    return f"{right / len(truth):.1%} of {len(truth)} frames are right"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=MEASURES)
    parser.add_argument("run")
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="a new folder in which to keep the outputs"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = arguments.keep or Path(temporary)
        scratch.mkdir(exist_ok=True)
        print(MEASURES[arguments.measure](arguments.run, arguments.data, scratch))


if __name__ == "__main__":
    main()
