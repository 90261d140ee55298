"""Time `read_clips` against pytorchvideo's EncodedVideo, or watch loader workers' memory."""

import argparse
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stderr
from fractions import Fraction
from io import StringIO
from pathlib import Path

import numpy as np
import torch
from pytorchvideo.data.clip_sampling import ConstantClipsPerVideoSampler
from pytorchvideo.data.encoded_video import EncodedVideo
from torch.utils.data import DataLoader, Dataset

from gn_plugins.data.video.clips import ClipSampler, probe_video, read_clips, sample_clips
from gn_plugins.errors import InputError

NUM_CLIPS, NUM_FRAMES = 10, 64
LOADER_TIMEOUT_SECONDS = 120


def read_with_pytorchvideo(path: Path, frames: int) -> list[torch.Tensor]:
    """The calls that LabeledVideoDataset makes for one test video."""
    # iopath prints a harmless telemetry traceback.
    with redirect_stderr(StringIO()):
        video = EncodedVideo.from_path(str(path), decode_audio=False, decoder="pyav")
    sampler = ConstantClipsPerVideoSampler(
        Fraction(video.duration) * NUM_FRAMES / frames, NUM_CLIPS
    )
    windows = [sampler(None, video.duration, {}) for _ in range(NUM_CLIPS)]
    clips = [
        video.get_clip(window.clip_start_sec, window.clip_end_sec)["video"] for window in windows
    ]
    video.close()
    return clips


def timed(read: Callable[[], object]) -> tuple[float, float]:
    """Wall and CPU seconds."""
    wall, cpu = time.perf_counter(), time.process_time()
    read()
    return time.perf_counter() - wall, time.process_time() - cpu


def compare(path: Path, repeats: int) -> None:
    info = probe_video(path)
    print(
        f"{info.frames} frames shown at {info.width}x{info.height}; "
        f"{NUM_CLIPS} clips of {NUM_FRAMES}"
    )
    readers: dict[str, Callable[[], object]] = {
        "read_clips": lambda: read_clips(path, NUM_FRAMES, 1, NUM_CLIPS),
        "pytorchvideo": lambda: read_with_pytorchvideo(path, info.frames),
    }
    rounds = [[timed(read) for read in readers.values()] for _ in range(repeats + 1)]
    medians = np.median(rounds[1:], axis=0)  # the first round warms up
    for name, (wall, cpu) in zip(readers, medians, strict=True):
        print(f"{name:<13} median of {repeats}: {wall:.3f} s wall, {cpu:.3f} s CPU")
    wall_ratio, cpu_ratio = medians[1] / medians[0]
    print(f"ratio: {wall_ratio:.1f}x wall, {cpu_ratio:.1f}x CPU")


def measure_alone(path: Path, short_side: int) -> None:
    before = resident_megabytes()
    clip_wall, _ = timed(
        lambda: sample_clips(path, ClipSampler(NUM_FRAMES, 1, position=0.9), short_side)
    )
    wall, _ = timed(lambda: read_clips(path, NUM_FRAMES, 1, NUM_CLIPS, short_side=short_side))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    print(f"one training clip: {clip_wall:.2f} s; {NUM_CLIPS} test clips: {wall:.2f} s")
    print(f"memory: {before:.0f} MB before, {peak:.0f} MB at the peak")


def resident_megabytes() -> float:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6


class RandomClips(Dataset):
    """Training clips, each with the memory of the worker that read it."""

    def __init__(self, path: Path, count: int, short_side: int) -> None:
        self.path, self.short_side = path, short_side
        self.positions = np.random.default_rng(0).random(count)

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, float]:
        position = self.positions[index]
        clip = sample_clips(
            self.path, ClipSampler(NUM_FRAMES // 2, 2, position=position), self.short_side
        )[0]
        return clip, resident_megabytes()


def watch_loader(path: Path, count: int, workers: int, short_side: int) -> None:
    clips = RandomClips(path, count, short_side)
    clips[0]  # Workers are at risk of hanging when their parent has decoded before the fork.
    loader = DataLoader(
        clips,
        None,
        num_workers=workers,
        multiprocessing_context="fork",
        timeout=LOADER_TIMEOUT_SECONDS,
    )
    start = time.perf_counter()
    memory = [megabytes for _, megabytes in loader]
    print(f"{count} clips through {workers} worker(s) in {time.perf_counter() - start:.1f} s")
    tenth = max(count // 10, 1)
    first, last = statistics.median(memory[:tenth]), statistics.median(memory[-tenth:])
    print(
        f"worker memory: {first:.0f} MB at the start, {last:.0f} at the end, "
        f"{max(memory):.0f} at most"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", type=Path)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--loader", type=int, nargs="?", const=2000, metavar="CLIPS", help="watch workers' memory"
    )
    mode.add_argument(
        "--alone", action="store_true", help="time and peak memory of our readers, for long files"
    )
    parser.add_argument("--repeats", type=int, default=5, help="of the comparison")
    parser.add_argument("--workers", type=int, default=2, help="with --loader")
    parser.add_argument("--short-side", type=int, default=256, help="with --loader and --alone")
    args = parser.parse_args()
    torch.set_num_threads(1)
    try:
        if args.loader:
            watch_loader(args.video, args.loader, args.workers, args.short_side)
        elif args.alone:
            measure_alone(args.video, args.short_side)
        else:
            compare(args.video, args.repeats)
    except InputError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
