"""Chooses an image or video classifier for the data and the machine."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median

from ...data.dataset import Dataset
from ...data.image import shown_size
from ...data.video.clips import probe_video
from ...data.video.stream import FrameReader
from ...errors import UnreadableFile
from ..recipe import Hardware, Recipe, clamp, multiple_of_32

_FILES_TO_MEASURE = 20
_SLIM_RESNET = {
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 16,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 16,
    "MODEL.GN.NUM_GROUPS": 8,
}
_SLIM_I3D = {"MODEL.RESNETS.STEM_OUT_CHANNELS": 8, "MODEL.GN.NUM_GROUPS": 8}
_KINETICS_MODEL = "I3D_8x8_R50"
# The paper's clips span 64 frames of Kinetics.
_USUAL_FPS = 30
_CLIP_SECONDS = 64 / _USUAL_FPS
# The rest lets a training clip start at different times.
_MOST_OF_A_VIDEO = 0.8


def image_recipe(data: Dataset, hardware: Hardware) -> Recipe:
    """Proposes an image classifier for a user who gave no config.

    Args:
        data: the training set.
        hardware: the machine that will train on it.

    Returns:
        A shipped config, the changes that fit it to both, and the reasons for them.
    """
    native_side = _median_of(data, lambda path: min(shown_size(path)), default=224)
    max_side = 224 if hardware.gpu_memory or hardware.cores >= 8 else 128
    # A pre-trained network does better on small images if they are enlarged.
    side = multiple_of_32(clamp(2 * native_side, 96, max_side))
    changes = {"INPUT.CROP_SIZE": side, "INPUT.MIN_SIZE_TEST": side * 8 // 7}
    reasons = [f"Crops of {side} pixels, from images whose short side is about {native_side}."]
    if hardware.gpu_memory:
        changes["SOLVER.MICRO_BATCH"] = hardware.fitting(64, 0.1 * (side / 224) ** 2)
        samples = clamp(30 * len(data.records), 20_000, 3_000_000)
        return Recipe("auto/images_gpu.yaml", changes, reasons, samples, holds_out=True)
    changes["SOLVER.AMP.ENABLED"] = hardware.cpu_has_bf16
    samples = clamp(15 * len(data.records), 2000, 50_000)
    return Recipe("auto/images_cpu.yaml", changes, reasons, samples, _SLIM_RESNET, holds_out=True)


def video_recipe(data: Dataset, hardware: Hardware) -> Recipe:
    """Proposes a video classifier. Takes and returns the same as :func:`image_recipe`."""
    native_side = _median_of(data, lambda path: min(probe_video(path)[1:]), default=224)
    # Sampled by time, a clip covers as many seconds of any video. A folder of frames has no time.
    has_folders = any(Path(record["file_name"]).is_dir() for record in data.records)
    fps = 0 if has_folders else _median_of(data, lambda path: 1 / FrameReader(path).interval, 0)
    length = _median_of(data, partial(_length, fps=fps), default=64)
    max_side = 224 if hardware.gpu_memory else 96
    side = multiple_of_32(clamp(native_side, 64, max_side))
    span = min(_MOST_OF_A_VIDEO * length, _CLIP_SECONDS * (fps or _USUAL_FPS))
    frames = 32 if hardware.gpu_memory and span >= 64 else 16
    stride = max(round(span / frames), 1)
    changes = {
        "INPUT.CROP_SIZE": side,
        "INPUT.MIN_SIZE_TRAIN": (side, side * 5 // 4),
        "INPUT.MIN_SIZE_TEST": side,
        "INPUT.VIDEO.NUM_FRAMES": frames,
        "INPUT.VIDEO.STRIDE": stride,
        "INPUT.VIDEO.FPS": float(fps),
    }
    rate = f" at {fps} frames a second" if fps else ""
    reasons = [
        f"Clips of {frames} frames, {stride} apart{rate}, of {side} pixels, "
        f"from videos of about {length} frames at {native_side} pixels."
    ]
    recipe = Recipe("auto/videos_cpu.yaml", changes, reasons, holds_out=True)
    recipe.published = _KINETICS_MODEL
    if hardware.gpu_memory:
        recipe.config = "auto/videos_gpu.yaml"
        recipe.samples = clamp(30 * len(data.records), 5000, 1_000_000)
        changes["SOLVER.MICRO_BATCH"] = hardware.fitting(16, 0.8 * (side / 224) ** 2 * frames / 32)
    else:
        recipe.samples = clamp(15 * len(data.records), 600, 10_000)
        recipe.from_scratch = _SLIM_I3D
        changes["SOLVER.AMP.ENABLED"] = hardware.cpu_has_bf16
    return recipe


def _length(path: str, fps: float) -> float:
    """Returns how many frames a video has at that rate, or at its own for 0."""
    if not fps:
        return probe_video(path).frames
    video = FrameReader(path)
    return (video.seconds[-1] + video.interval) * fps


def _median_of(data: Dataset, measure: Callable[[str], float], default: int) -> int:
    values = []
    for record in data.records[:: max(len(data.records) // _FILES_TO_MEASURE, 1)]:
        with suppress(UnreadableFile):  # The run reports it.
            values.append(measure(record["file_name"]))
    return round(median(values or [default]))
