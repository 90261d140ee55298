"""Chooses validation files so that none has a close relative among the training files."""

import logging
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import networkx as nx
import numpy as np

from .dataset import Dataset
from .records import Record
from .relatives import in_natural_order, lookalikes, looks_of, original_name, series_name

logger = logging.getLogger(__name__)


def hold_out_groups(dataset: Dataset, share: float) -> set[int]:
    """The positions of about ``share`` of each class's files, or of a detector's. The same every time."""
    strata = defaultdict(list)
    for place in in_natural_order(dataset.records, range(len(dataset.records))):
        strata[dataset.records[place].get("label")].append(place)
    looks, held, one_scene = looks_of(dataset.records, dataset.kind), set(), False
    for places in (places for places in strata.values() if len(places) > 1):
        records, wanted = (
            [dataset.records[place] for place in places],
            max(round(share * len(places)), 1),
        )
        pairs = list(lookalikes(looks[places]))
        # Numbered photos look like one video, of which nothing could be held out.
        chosen = _choose_groups(records, _groups(records, pairs, series_name), wanted)
        chosen = chosen or _choose_groups(records, _groups(records, pairs, original_name), wanted)
        if not chosen:
            runs = np.array_split(np.arange(len(places)), max(len(places) // wanted, 2))
            chosen = _choose(records, _shuffled([run.tolist() for run in runs]), wanted, 3 * wanted)
            one_scene = True
        held |= {places[index] for index in chosen}
    if one_scene:
        logger.warning(
            f"Files of {dataset.source} look like one scene, so a consecutive part of them is held out. "
            "The score will be higher than on other scenes. For a fair one, give those with --val."
        )
    return held


def _groups(
    records: Sequence[Record], pairs: Sequence[tuple[int, int]], name_of: Callable[[Record], str]
) -> list[list[int]]:
    first: dict[str, int] = {}
    namesakes = [
        (first.setdefault(name_of(record), index), index) for index, record in enumerate(records)
    ]
    return sorted(map(sorted, nx.connected_components(nx.Graph([*namesakes, *pairs]))))


def _shuffled(groups: list[list[int]]) -> list[list[int]]:
    return random.Random(0).sample(groups, len(groups))


def _choose_groups(records: Sequence[Record], groups: list[list[int]], wanted: int) -> list[int]:
    """Returns the indexes of about ``wanted`` records in whole groups, or none if that cannot be done."""
    chosen = _choose(records, _shuffled(groups), wanted, 3 * wanted)
    if 2 * len(chosen) < wanted:
        # Of a few long videos, a whole one must go, although that is more than was asked for.
        chosen = _choose(records, sorted(groups, key=len), wanted, len(records))
    return chosen if 2 * len(chosen) >= wanted else []


def _choose(
    records: Sequence[Record], groups: list[list[int]], wanted: int, most: int
) -> list[int]:
    """Whole groups, which leave at least half of the files, and of each class's images, for training."""
    classes = [
        {item["category_id"] for item in record.get("annotations", ())} for record in records
    ]
    totals = Counter(label for own in classes for label in own)
    most = min(most, len(records) // 2)
    chosen: list[int] = []
    taken: Counter[int] = Counter()
    for group in groups:
        own = Counter(label for index in group for label in classes[index])
        scores_nothing = totals and not own and not taken
        leaves_enough = all(
            2 * (taken[label] + count) <= totals[label] for label, count in own.items()
        )
        if (
            len(chosen) < wanted
            and len(chosen) + len(group) <= most
            and leaves_enough
            and not scores_nothing
        ):
            chosen += group
            taken.update(own)
    return chosen
