"""Times the ten-clip evaluation from file to score, beside pytorchvideo with torch's GN.

Both sides run the same weights at a short side of 256. docs/results/performance.md has the results.
"""

import argparse
import time
from contextlib import redirect_stderr
from fractions import Fraction
from functools import partial
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common.hardware import hardware
from pytorchvideo.data.clip_sampling import ConstantClipsPerVideoSampler
from pytorchvideo.data.encoded_video import EncodedVideo
from tabulate import tabulate
from torch import nn
from torchvision.transforms.v2.functional import resize, uniform_temporal_subsample

import gn_plugins
from gn_plugins.data.video.stream import FrameReader
from gn_plugins.engine.inference import predict_dataset
from gn_plugins.layers.i3d import create_i3d
from gn_plugins.tasks import task_of
from gn_plugins.workflows.unlabelled import read_unlabelled

CLIPS = 10
SPAN = 64
SIDE = 256


def stock_i3d(run: str) -> Any:
    """Returns the run's network in pytorchvideo's own blocks, with torch's GN in 32 groups."""
    ours: Any = gn_plugins.i3d_resnet(weights=run)
    model = create_i3d(
        50,
        partial(nn.GroupNorm, 32),
        width=64,
        time_stride=2,
        slow=False,
        stride_in_1x1=False,
        bias=False,
        model_num_class=len(ours.class_names),
        head_pool=nn.AdaptiveAvgPool3d,
    )
    model.load_state_dict(ours.state_dict())
    model.mean = torch.tensor(ours.pixel_mean).view(3, 1, 1, 1)
    model.std = torch.tensor(ours.pixel_std).view(3, 1, 1, 1)
    return model.eval()


@torch.no_grad()
def classify_with_pytorchvideo(model: Any, path: Path, frames: int) -> np.ndarray:
    """Makes the calls that LabeledVideoDataset and its usual transforms make for a test video."""
    with redirect_stderr(StringIO()):  # iopath prints a harmless traceback.
        video = EncodedVideo.from_path(str(path), decode_audio=False, decoder="pyav")
    sampler = ConstantClipsPerVideoSampler(Fraction(SPAN * FrameReader(str(path)).interval), CLIPS)
    scores = []
    for _ in range(CLIPS):
        window = sampler(None, video.duration, {})
        clip = video.get_clip(window.clip_start_sec, window.clip_end_sec)["video"]
        # pytorchvideo's own transforms do not import with a current torchvision.
        clip = resize(uniform_temporal_subsample(clip.transpose(0, 1), frames), [SIDE])
        clip = clip.transpose(0, 1)
        scores.append(model(((clip - model.mean) / model.std)[None]).softmax(dim=1))
    video.close()
    return torch.cat(scores).mean(dim=0).numpy()


def time_ours(run: str, paths: list[Path], frames: int, mixed: bool) -> tuple[float, np.ndarray]:
    """Returns the seconds that the loop of eval and predict takes, and the probabilities."""
    options = {
        "INPUT.VIDEO.NUM_FRAMES": frames,
        "INPUT.VIDEO.STRIDE": SPAN // frames,
        "INPUT.VIDEO.FPS": 0.0,
        "INPUT.MIN_SIZE_TEST": SIDE,
        "TEST.NUM_CLIPS": CLIPS,
        "MODEL.GN.CHANNELS_LAST": True,  # As in the paper's configs.
        "TEST.MIXED_PRECISION": mixed,
    }
    predictor = gn_plugins.load(
        run, "cpu", opts=[word for pair in options.items() for word in pair]
    )
    dataset = read_unlabelled([*map(str, paths)], task_of(predictor.cfg), "")
    began = time.perf_counter()
    _, predictions = predict_dataset(predictor.cfg, predictor.model, dataset)
    return time.perf_counter() - began, np.stack(predictions)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a run of the ResNet-50 I3D with 32 groups")
    parser.add_argument("videos", type=Path, nargs="+")
    args = parser.parse_args()
    model = stock_i3d(args.run)
    rows = []
    for frames in (32, 64):
        began = time.perf_counter()
        expected = np.stack([classify_with_pytorchvideo(model, own, frames) for own in args.videos])
        stock = time.perf_counter() - began
        rows.append([frames, "pytorchvideo", stock / len(expected)])
        for name, mixed in (("gn_plugins", True), ("gn_plugins in fp32", False)):
            seconds, found = time_ours(args.run, args.videos, frames, mixed)
            same = (found.argmax(axis=1) == expected.argmax(axis=1)).sum()
            gap = np.abs(found - expected).max()
            rows.append([frames, name, seconds / len(found), stock / seconds, same, gap])
    print(hardware("cpu"))
    titles = ["Frames", "", "Seconds a video", "Speed-up", "Same top class", "Largest difference"]
    print(tabulate(rows, titles, floatfmt=".3g"))


if __name__ == "__main__":
    main()
