import numpy as np

from gn_plugins.data.dataset import Dataset
from gn_plugins.data.findings import Findings
from gn_plugins.tasks.classification.scores import classification_scores


def test_top_k_per_class_and_the_account_of_files():
    records = [{"name": str(index), "label": label} for index, label in enumerate([0, 0, 4, 5])]
    dataset = Dataset(
        "list", "video", records, list("abcdef"), Findings("list"), skipped=[("cut.mp4", "cut")]
    )
    falling = np.array([6, 5, 4, 3, 2, 1]) / 21
    assert classification_scores(dataset, [falling, np.roll(falling, 2), falling, falling]) == {
        "top1": 25.0,
        "top5": 75.0,
        "listed": 5,
        "scored": 4,
        "failed": ["cut.mp4"],
        "per_class": {"a": 50.0, "e": 0.0, "f": 0.0},
    }
