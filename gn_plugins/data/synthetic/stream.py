"""Shapeset-3x2 as DATA: an endless stream to train on, and a fixed test set.

Pictures are drawn a block at a time from each pixel's distance to the outline, since drawing them
one by one would cost several times as much as training a small net on them.
"""

import numpy as np
from numpy.random import Generator

from ..dataset import Dataset
from ..findings import Findings
from ..records import Record
from .shapes import OUTLINES, SHAPE_SETS, SHAPES, SIDE, random_poses

SHAPESET = "shapeset"
CLASSES = ["+".join(SHAPES[kind] for kind in kinds) for kinds in SHAPE_SETS]
TEST_SIZE = 4500
# A stream has no epochs. This many examples count as one, for --epochs and the like.
EPOCH_SIZE = 9000

_BLOCK = 25 * len(CLASSES)
_TRAINING = 0
_TESTING = 1
_ELLIPSE = SHAPES.index("ellipse")
_NONE = -1
_KINDS = np.array([(*kinds, _NONE)[:2] for kinds in SHAPE_SETS])
# x, y and 1 of each pixel's centre, as rows.
_CENTRES = np.indices((SIDE, SIDE))[::-1].reshape(2, -1) + 0.5
_PIXELS = np.vstack([_CENTRES, np.ones(SIDE**2)]).astype(np.float32)


class _BlockCache:
    """Keeps the latest ``capacity`` pictures, at 1 kB each, for one process's runs to share."""

    def __init__(self) -> None:
        self.capacity = TEST_SIZE + EPOCH_SIZE
        self._blocks: dict[tuple[int, int, int], tuple[np.ndarray, list[int]]] = {}

    def block(self, purpose: int, seed: int, number: int) -> tuple[np.ndarray, list[int]]:
        key = (purpose, number, seed)
        if key not in self._blocks:
            while len(self._blocks) * _BLOCK >= self.capacity:
                del self._blocks[next(iter(self._blocks))]
            pictures, labels, _ = draw_block(np.random.default_rng(key))
            self._blocks[key] = pictures, labels.tolist()
        return self._blocks[key]


drawn = _BlockCache()


def shapeset_test_set() -> Dataset:
    """The same for every run, and from random numbers that no training stream uses."""
    records = [_record(_TESTING, 0, index) for index in range(TEST_SIZE)]
    return Dataset(SHAPESET, "image", records, list(CLASSES), Findings(SHAPESET))


def stream_start(seed: int) -> list[Record]:
    """Returns the first epoch of the training stream with this seed.

    Each record's "stream" lets a loader go on from there.
    """
    return [stream_record(seed, place) | {"stream": seed} for place in range(EPOCH_SIZE)]


def stream_record(seed: int, place: int) -> Record:
    return _record(_TRAINING, seed, place)


def draw_block(rng: Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Draws a block of pictures with equally many of each class.

    Returns:
        uint8 pictures (N, 32, 32), their labels (N,), and the share of each pixel that the lower
        and the upper shape cover (2, N, 1024).
    """
    labels = rng.permutation(_BLOCK) % len(CLASSES)
    first, second = _KINDS[labels].T
    swapped = (second != _NONE) & (rng.random(_BLOCK) < 0.5)
    lower_kinds, upper_kinds = np.where(swapped, [second, first], [first, second])
    lower, upper = covers = np.zeros((2, _BLOCK, SIDE**2), np.float32)
    lower[:] = _covers(rng, lower_kinds)
    pending = np.flatnonzero(upper_kinds != _NONE)
    while len(pending):
        upper[pending] = trial = _covers(rng, upper_kinds[pending])
        below = lower[pending]
        pending = pending[2 * np.einsum("np,np->n", trial, below) > below.sum(axis=1)]

    # Two shapes take their shades from different halves of the range, or they could merge.
    halves = np.where(rng.random(_BLOCK) < 0.5, [[0], [1]], [[1], [0]])
    spread = rng.uniform(0.2, 0.8, (2, _BLOCK))
    shades = 0.55 + 0.45 * np.where(upper_kinds == _NONE, spread, (halves + spread) / 2)
    levels = np.vstack([rng.uniform(0, 0.45, _BLOCK), shades])
    levels = np.where(rng.random(_BLOCK) < 0.5, 1 - levels, levels)
    background, lower_shade, upper_shade = (255 * levels + 0.5).astype(np.float32)[..., None]
    pictures = background + lower * (lower_shade - background)
    pictures += upper * (upper_shade - pictures)
    return pictures.astype(np.uint8).reshape(-1, SIDE, SIDE), labels, covers


def _record(purpose: int, seed: int, index: int) -> Record:
    pictures, labels = drawn.block(purpose, seed, index // _BLOCK)
    name = f"{SHAPESET} {'test' if purpose == _TESTING else 'training'} example {index}"
    offset = index % _BLOCK
    return {"file_name": name, "name": name, "label": labels[offset], "values": pictures[offset]}


def _covers(rng: Generator, kinds: np.ndarray) -> np.ndarray:
    """(N, 1024): the share of each pixel that a random shape of each kind covers."""
    covers = np.empty((len(kinds), SIDE**2), np.float32)
    for kind, outline in enumerate(OUTLINES):
        count = int((kinds == kind).sum())
        if count:
            matrices, centres = random_poses(rng, outline, count)
            if kind == _ELLIPSE:
                depths = _depth_in_ellipse(matrices, centres)
            else:
                depths = _depth_in_polygon(outline @ matrices + centres)
            covers[kinds == kind] = np.clip(depths + 0.5, 0, 1)
    return covers


def _depth_in_polygon(corners: np.ndarray) -> np.ndarray:
    """How many pixels each pixel lies inside the nearest edge. The corners run anticlockwise."""
    edges = np.roll(corners, -1, axis=1) - corners
    inward = edges[..., ::-1] * (-1, 1) / np.linalg.norm(edges, axis=2, keepdims=True)
    return _along(inward, corners).min(axis=1)


def _depth_in_ellipse(matrices: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """The same to first order: the distance in the unit circle, over its slope in the picture."""
    to_circle = np.linalg.inv(matrices).transpose(0, 2, 1)
    position = _along(to_circle, centres)
    slope = _along(to_circle.transpose(0, 2, 1) @ to_circle, centres)
    radius, steepness = (np.sqrt(np.einsum("ndp,ndp->np", v, v) + 1e-12) for v in (position, slope))
    return (1 - radius) * radius / steepness


def _along(directions: np.ndarray, origins: np.ndarray) -> np.ndarray:
    """(N, K, 1024): each pixel's offset from an origin, along each of the directions (N, K, 2)."""
    planes = np.concatenate(
        [directions, -(directions * origins).sum(axis=2, keepdims=True)], axis=2
    )
    return (planes.astype(np.float32).reshape(-1, 3) @ _PIXELS).reshape(*planes.shape[:2], -1)
