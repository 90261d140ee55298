"""Shapeset (Glorot & Bengio, 2010): seeded pictures of triangles, parallelograms and ellipses."""

from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw

SHAPES = ("triangle", "parallelogram", "ellipse")
# Shapeset-3x2's nine classes: each set of one or two shapes.
SHAPE_SETS = [kinds for count in (1, 2) for kinds in combinations_with_replacement(range(3), count)]
SIDE = 32
# The least and the most that a shape measures across, as a share of the side.
SCALES = (0.2, 0.8)
MOTIONS = {"down": (1, 0), "left": (0, -1), "right": (0, 1), "up": (-1, 0)}

_ANGLES = np.linspace(0, 2 * np.pi, 48, endpoint=False)
OUTLINES = (
    np.stack([np.cos(_ANGLES[::16]), np.sin(_ANGLES[::16])], axis=1),
    np.array([[1, 1], [-1, 1], [-1, -1], [1, -1]], float),
    np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1),
)
_SUPERSAMPLING = 4
_PLACEMENT_TRIES = 50


@dataclass
class Scene:
    image: np.ndarray  # uint8 (H, W)
    masks: list[np.ndarray]  # The visible part of each shape.


def draw_scene(
    rng: Generator, kinds: list[int], size: tuple[int, int], scales: tuple[float, float] = SCALES
) -> Scene:
    """Draws shapes of random form, scale, rotation, position and shade.

    No shape hides more than half of another.

    Args:
        rng: The source of all random numbers.
        kinds: An index into ``SHAPES`` for each shape, from the lowest up.
        size: The picture's height and width.
        scales: The bounds of a shape's diameter, as a share of the short side.
    """
    image = np.full(size, rng.uniform(0, 0.45))
    coverages = None
    while coverages is None:
        coverages = _arrange(rng, kinds, size, scales)
    # Shades are kept apart, or two touching shapes could merge into one.
    ranks = rng.permutation(len(kinds)) + rng.uniform(0.2, 0.8, len(kinds))
    shades = 0.55 + 0.45 * ranks / len(kinds)
    for coverage, shade in zip(coverages, shades, strict=True):
        image += coverage * (shade - image)
    if rng.random() < 0.5:
        image = 1 - image
    return Scene((image * 255).round().astype(np.uint8), _visible(coverages))


def moving_shapes(rng: Generator, motion: str, frames: int, side: int) -> np.ndarray:
    """uint8 (T, H, W, 3). The picture wraps around, so that no single frame tells the motion."""
    image = draw_scene(rng, rng.integers(3, size=2).tolist(), (side, side), (0.3, 0.6)).image
    start = rng.integers(side, size=2)
    velocity = np.array(MOTIONS[motion]) * rng.uniform(1, 2)
    shifts = [(start + velocity * frame).round().astype(int) for frame in range(frames)]
    grey = np.stack([np.roll(image, shift, axis=(0, 1)) for shift in shifts])
    return grey[..., None].repeat(3, axis=-1)


def random_poses(
    rng: Generator,
    outline: np.ndarray,
    count: int,
    size: tuple[int, int] = (SIDE, SIDE),
    scales: tuple[float, float] = SCALES,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns matrices and centres such that ``outline @ matrices + centres`` is in the picture."""
    squeeze, shear, angle, scale = rng.uniform(
        (0.55, -0.5, 0, scales[0]), (1, 0.5, 2 * np.pi, scales[1]), (count, 4)
    ).T
    cos = np.cos(angle)
    sin = np.sin(angle)
    rows = [[cos, sin], [squeeze * (shear * cos - sin), squeeze * (shear * sin + cos)]]
    matrices = np.transpose(rows, (2, 0, 1))
    points = outline @ matrices
    radii = np.sqrt(np.einsum("nkd,nkd->nk", points, points).max(axis=1))
    sizes = (scale * min(size) / 2 / radii)[:, None, None]
    points = np.ascontiguousarray((points * sizes).transpose(0, 2, 1))
    centres = rng.uniform(-points.min(axis=2), size[::-1] - points.max(axis=2))
    return matrices * sizes, centres[:, None]


def _arrange(
    rng: Generator, kinds: list[int], size: tuple[int, int], scales: tuple[float, float]
) -> list[np.ndarray] | None:
    placed: list[np.ndarray] = []
    for kind in kinds:
        for _ in range(_PLACEMENT_TRIES):
            trial = [*placed, _coverage(rng, kind, size, scales)]
            pairs = zip(_visible(trial), trial, strict=True)
            if all(2 * visible.sum() >= (whole >= 0.5).sum() > 0 for visible, whole in pairs):
                placed = trial
                break
        else:
            return None
    return placed


def _visible(coverages: list[np.ndarray]) -> list[np.ndarray]:
    masks: list[np.ndarray] = []
    for coverage in coverages:
        covered = coverage >= 0.5
        masks = [mask & ~covered for mask in masks] + [covered]
    return masks


def _coverage(
    rng: Generator, kind: int, size: tuple[int, int], scales: tuple[float, float]
) -> np.ndarray:
    """The share of each pixel that one random shape covers."""
    matrices, centres = random_poses(rng, OUTLINES[kind], 1, size, scales)
    points = OUTLINES[kind] @ matrices + centres
    canvas = Image.new("L", (size[1] * _SUPERSAMPLING, size[0] * _SUPERSAMPLING))
    ImageDraw.Draw(canvas).polygon((points * _SUPERSAMPLING).flatten().tolist(), fill=255)
    return np.asarray(canvas.reduce(_SUPERSAMPLING)) / 255
