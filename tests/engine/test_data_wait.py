"""The warning about a slow loader."""

import time

import pytest

from gn_plugins.engine.hooks import data_wait
from gn_plugins.engine.step import TrainStep
from gn_plugins.tasks.classification.mappers import ImageMapper

from ..classifiers import RESNET, write_tinted_noise


@pytest.mark.parametrize(
    ("slow", "cores", "remedy"),
    [
        (ImageMapper, 2, "--resume DATALOADER.NUM_WORKERS 2"),
        (ImageMapper, 1, "more cores"),
        (TrainStep, 2, None),
    ],
)
def test_waiting_for_data_is_said_once(slow, cores, remedy, cli, tmp_path, monkeypatch):
    """Each call of the slow part moves the clock by ten seconds."""
    delays = []
    name = "train_on" if slow is TrainStep else "__call__"
    call = getattr(slow, name)
    clock = time.perf_counter
    monkeypatch.setattr(slow, name, lambda *words: delays.append(10) or call(*words))
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(delays))
    monkeypatch.setattr(data_wait, "usable_cores", lambda: cores)
    data = write_tinted_noise(tmp_path / "data", 4)
    command = ["train", *RESNET, "--train", data, "--out", tmp_path / "run"]
    said = cli(*command, "SOLVER.MAX_ITER", 9)
    assert said.count("waits for data") == bool(remedy) and (remedy or "") in said
    if remedy and "--resume" in remedy:
        assert "waits for data" not in cli(*command, "SOLVER.MAX_ITER", 14, *remedy.split())
