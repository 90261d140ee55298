"""One table decides between the sources of a config, and a run reads each input once."""

from collections import Counter

import pytest
import torch
import yaml

from gn_plugins.config import ConfigSource, Origin, Proposal, Rule
from gn_plugins.data.inventory import Inventory
from gn_plugins.engine import checkpoint
from gn_plugins.errors import InputError
from gn_plugins.tasks import TASKS, Detection, register_task
from gn_plugins.workflows import inputs
from gn_plugins.workflows.resolve import resolve

from ..classifiers import RESNET, write_tinted_noise
from ..support import COMMON, DETECTOR, ROOT


def manuals_table():
    rows = {}
    for line in (ROOT / "docs/reference/config.md").read_text().splitlines():
        name, *cells = [cell.strip() for cell in line.strip("|").split("|")]
        if name.upper() in Rule.__members__:
            rows[Rule[name.upper()]] = cells[:4]
    return rows


@pytest.mark.parametrize("rule", Rule)
@pytest.mark.parametrize("origin", Origin)
def test_each_rule_acts_as_the_manual_says(rule, origin):
    sources = [ConfigSource(origin, "mine", {"SEED": 1}), Proposal(rule, {"SEED": 2}, "the data")]
    action = manuals_table()[rule][origin]
    if action == "Error":
        with pytest.raises(InputError, match="SEED"):
            resolve(sources)
    else:
        assert resolve(sources)["SEED"] == {"Kept": 1, "Replaced": 2}[action]


def test_a_files_value_is_replaced_aloud_and_the_command_lines_never(cli, scenes, tmp_path):
    mine = tmp_path / "mine.yaml"
    mine.write_text(f"_BASE_: {DETECTOR[0]}\nMODEL:\n  ROI_HEADS:\n    NUM_CLASSES: 9")
    command = ["train", mine, *DETECTOR[1:], "SOLVER.MAX_ITER=1", "--train", scenes]
    printed = cli(*command, "--out", tmp_path / "a")
    assert "MODEL.ROI_HEADS.NUM_CLASSES is 3" in printed and "and not 9" in printed
    refusal = cli(*command, "--out", tmp_path / "b/c", "MODEL.ROI_HEADS.NUM_CLASSES=9", status=1)
    assert "needs MODEL.ROI_HEADS.NUM_CLASSES 3, but the command line sets 9" in refusal
    assert not (tmp_path / "b").exists()


def test_a_run_without_a_config_reads_its_data_and_its_weights_once(cli, tmp_path, monkeypatch):
    data = write_tinted_noise(tmp_path / "data", 6)
    cli("train", *RESNET, "SOLVER.MAX_ITER=1", "--train", data, "--out", tmp_path / "first")
    calls = Counter()

    def count(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: calls.update([name]) or function(*a, **k))

    count(inputs, "read_dataset")
    count(checkpoint, "read_tensor_file")
    count(Inventory, "account_for")
    options = [*COMMON, "SOLVER.MAX_ITER=1", "SOLVER.IMS_PER_BATCH=2", "INPUT.CROP_SIZE=32"]
    start = ["--weights", tmp_path / "first"]
    printed = cli("train", "--train", data, *start, "--out", tmp_path / "run", *options)
    assert "Holding out" in printed and "top-1" in printed
    assert calls == {"read_dataset": 1, "read_tensor_file": 1, "account_for": 1}


def test_a_run_states_its_format_and_a_newer_one_is_refused(cli, detection_run, tmp_path):
    values = yaml.safe_load((detection_run / "config.yaml").read_text())
    version = torch.load(detection_run / "model_final.pth")["gn_plugins"]["version"]
    assert values["FORMAT_VERSION"] == version == 4
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(values | {"FORMAT_VERSION": 5, "NEW": 1}))
    assert "Upgrade gn-plugins" in cli("eval", tmp_path, status=1)


def test_a_task_that_overrides_a_method_of_its_parts_is_refused():
    class Mine(Detection):
        def score(self, cfg, dataset, predictions):
            return {}

    with pytest.raises(InputError, match=r"Nothing would call Mine\.score"):
        register_task(Mine)
    assert not any(isinstance(task, Mine) for task in TASKS)
