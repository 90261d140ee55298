"""Tiny image classifiers, and class folders for them."""

import numpy as np
from PIL import Image

from .support import COMMON

_TINY = [*COMMON, "INPUT.CROP_SIZE", "40", "INPUT.MIN_SIZE_TEST", "40", "SOLVER.IMS_PER_BATCH", "4"]
RESNET = [
    "quick/resnet_gn.yaml",
    *_TINY,
    *("MODEL.RESNETS.STEM_OUT_CHANNELS", "8", "MODEL.RESNETS.RES2_OUT_CHANNELS", "8"),
    *("SOLVER.BASE_LR", "0.003", "SOLVER.WARMUP_ITERS", "0"),
]
VGG = ["imagenet/vgg_16_gn.yaml", *_TINY, "MODEL.VGG.WIDTH", "2", "MODEL.VGG.FC_DIM", "16"]


def with_norm(norm):
    return [*RESNET, "MODEL.RESNETS.NORM", norm, "MODEL.GN.NUM_GROUPS", "32"]


def write_tinted_noise(folder, count, seed=0, faintest=0):
    """``count`` pictures of each of three classes."""
    generator = np.random.default_rng(seed)
    for channel, name in enumerate(["red", "green", "blue"]):
        (folder / name).mkdir(parents=True)
        for index in range(count):
            pixels = generator.integers(0, 200, (40, 48, 3), np.uint8)
            pixels[..., channel] += generator.integers(faintest, 55, dtype=np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{index}.png")
    return folder
