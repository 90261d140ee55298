"""Warns of images that are shrunk so much more than in training that small objects are lost."""

import logging
from collections.abc import Sequence
from contextlib import suppress

from detectron2.config import CfgNode

from ...data.image import shown_size
from ...data.media import VIDEO_SUFFIXES, suffix_of
from ...data.records import Record
from ...data.video.clips import probe_video
from ...errors import UnreadableFile, capped

logger = logging.getLogger(__name__)

_FAR_MORE = 2.5
# Taken as the training images' shrinking, for runs that did not record their size.
_USUAL_SHRINKING = 3


def warn_of_shrinking(cfg: CfgNode, records: Sequence[Record]) -> bool:
    short, long = cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST
    if cfg.INPUT.TILE or not short:
        return False
    trained, large = cfg.INPUT.TRAINED_SIDE or _USUAL_SHRINKING * short, []
    for record in records:
        with suppress(UnreadableFile):  # Whoever decodes it reports that.
            size = _size(record)
            if (shrinking := max(min(size) / short, max(size) / long)) > _FAR_MORE * max(
                trained / short, 1
            ):
                large.append(f"{record.get('name', record['file_name'])} ({shrinking:.0f} times)")
    if large:
        logger.warning(
            f"These are shrunk far more than the training images: {capped(large)}. If they show more "
            f"objects, and not the same ones in finer detail, add --tile {max(trained, 32)}. "
            "In Python, that is the option INPUT.TILE."
        )
    return bool(large)


def _size(record: Record) -> tuple[int, ...]:
    if suffix_of(record["file_name"]) in VIDEO_SUFFIXES:
        return probe_video(record["file_name"])[1:]
    return shown_size(record.get("picture") or record["file_name"])
