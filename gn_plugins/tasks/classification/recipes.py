"""Chooses an image or video classifier for the data and the machine."""

from collections.abc import Callable
from contextlib import suppress
from statistics import median

from ...data.dataset import Dataset
from ...data.image import shown_size
from ...data.video.clips import probe_video
from ...errors import UnreadableFile
from ..recipe import Hardware, Recipe, clamp, multiple_of_32

_FILES_TO_MEASURE = 20
_SLIM = {
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 16,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 16,
    "MODEL.GN.NUM_GROUPS": 8,
}


def image_recipe(data: Dataset, hardware: Hardware) -> Recipe:
    own = _typical(data, lambda path: min(shown_size(path)), 224)
    most = 224 if hardware.gpu_memory or hardware.cores >= 8 else 128
    # A pre-trained network does better on small images if they are enlarged.
    side, files = min(multiple_of_32(max(2 * own, 96)), most), len(data.records)
    changes = {"INPUT.CROP_SIZE": side, "INPUT.MIN_SIZE_TEST": side * 8 // 7}
    reasons = [f"Crops of {side} pixels, from images whose short side is about {own}."]
    if not hardware.gpu_memory:
        return Recipe(
            "auto/images_cpu.yaml", changes, reasons, clamp(15 * files, 2000, 50_000), _SLIM, True
        )
    changes["SOLVER.MICRO_BATCH"] = hardware.fitting(64, 0.1 * (side / 224) ** 2)
    return Recipe(
        "auto/images_gpu.yaml", changes, reasons, clamp(30 * files, 20_000, 3_000_000), {}, True
    )


def video_recipe(data: Dataset, hardware: Hardware) -> Recipe:
    own = _typical(data, lambda path: min(probe_video(path)[1:]), 224)
    length, files = _typical(data, lambda path: probe_video(path).frames, 64), len(data.records)
    side = min(multiple_of_32(max(own, 64)), 224 if hardware.gpu_memory else 96)
    frames = 32 if hardware.gpu_memory and length >= 32 else 16
    stride = clamp(length // (2 * frames), 1, 64 // frames)
    changes = {
        "INPUT.CROP_SIZE": side,
        "INPUT.MIN_SIZE_TRAIN": (side, side * 5 // 4),
        "INPUT.MIN_SIZE_TEST": side,
        "INPUT.VIDEO.NUM_FRAMES": frames,
        "INPUT.VIDEO.STRIDE": stride,
    }
    reasons = [
        f"Clips of {frames} frames, {stride} apart, at {side} pixels, from videos of about {length} frames "
        f"at {own} pixels."
    ]
    if not hardware.gpu_memory:
        slim = {"MODEL.RESNETS.STEM_OUT_CHANNELS": 8, "MODEL.GN.NUM_GROUPS": 8}
        return Recipe(
            "auto/videos_cpu.yaml", changes, reasons, clamp(15 * files, 600, 10_000), slim, True
        )
    changes["SOLVER.MICRO_BATCH"] = hardware.fitting(16, 0.8 * (side / 224) ** 2 * frames / 32)
    return Recipe(
        "auto/videos_gpu.yaml", changes, reasons, clamp(30 * files, 5000, 1_000_000), {}, True
    )


def _typical(data: Dataset, measure: Callable[[str], int], otherwise: int) -> int:
    values = []
    for record in data.records[:: max(len(data.records) // _FILES_TO_MEASURE, 1)]:
        with suppress(UnreadableFile):  # The run reports it.
            values.append(measure(record["file_name"]))
    return round(median(values or [otherwise]))
