"""Each of detectron2's keys is honoured or refused."""

import shutil

import pytest
import torch
from detectron2.config import CfgNode, get_cfg
from torch.nn.utils import parameters_to_vector

from gn_plugins.config import SHIPPED_CONFIGS, flatten
from gn_plugins.data.sources import read_dataset
from gn_plugins.workflows.preparation import repeat_factors
from gn_plugins.workflows.request import Request, check_settings, configure

from ..classifiers import RESNET, write_tinted_noise
from ..support import DETECTOR, VIDEO_MODEL, config, final_weights, load_settings, results

# These belong to the other models, whose constructors are detectron2's, and to what is refused as
# a whole.
OF_OTHER_PARTS = (
    *("MODEL.KEYPOINT_ON", "MODEL.ROI_KEYPOINT_HEAD."),
    *("TEST.KEYPOINT_", "MODEL.SEM_SEG_HEAD.", "MODEL.PANOPTIC_FPN."),
    *("MODEL.RETINANET.", "TEST.AUG.", "MODEL.LOAD_PROPOSALS"),
    *("DATASETS.PRECOMPUTED_", "MODEL.ANCHOR_GENERATOR.ANGLES"),
    *("MODEL.ROI_BOX_HEAD.FED_LOSS_", "DATALOADER.RANDOM_SUBSET_"),
)
REFUSED = ("VERSION", "GLOBAL.HACK", "DATASETS.PROPOSAL_FILES_")
# detectron2's own deformable blocks, which need a GPU, and its newer schedules read these.
READ_ELSEWHERE = ("MODEL.RESNETS.DEFORM_", "SOLVER.NUM_DECAYS", "SOLVER.BASE_LR_END")


def test_a_detector_reads_every_key(cli, scenes, tmp_path, monkeypatch):
    """Notes the keys read once the config is checked. A key that detectron2 adds fails this."""
    sections, read, get = {}, set(), CfgNode.__getattr__
    for key in flatten(config(*DETECTOR)):
        sections.setdefault(key.rpartition(".")[0], set()).add(key.rpartition(".")[2])

    def noting(node, name):
        read.update(
            f"{path}.{name}".lstrip(".")
            for path, names in sections.items()
            if name in names and names <= node.keys()
        )
        return get(node, name)

    monkeypatch.setattr("gn_plugins.workflows.request.check_settings", lambda own: own)
    monkeypatch.setattr(CfgNode, "__getattr__", noting)
    monkeypatch.setattr(
        CfgNode,
        "get",
        lambda node, name, default=None: noting(node, name) if name in node else default,
    )
    options = """SOLVER.MAX_ITER=2 SOLVER.MICRO_BATCH=0 SOLVER.OPTIMIZER=SGD INPUT.CROP.ENABLED=True
    SOLVER.LR_SCHEDULER_NAME=WarmupMultiStepLR DATALOADER.SAMPLER_TRAIN=RepeatFactorTrainingSampler
    SOLVER.CLIP_GRADIENTS.ENABLED=True SOLVER.CLIP_GRADIENTS.CLIP_TYPE=norm MODEL.FPN.NORM=BN
    MODEL.RESNETS.DEPTH=50 MODEL.RESNETS.WIDTH_PER_GROUP=2 MODEL.ROI_HEADS.NAME=CascadeROIHeads
    TEST.PRECISE_BN.ENABLED=True TEST.PRECISE_BN.NUM_ITER=1 DATALOADER.REPEAT_THRESHOLD=0.1"""
    cli(
        *("train", *DETECTOR, *options.split()),
        *("--train", scenes, "--val", scenes, "--out", tmp_path / "a"),
    )
    cli("train", *DETECTOR, "SOLVER.MAX_ITER=1", "--train", scenes, "--out", tmp_path / "b")
    unread = flatten(get_cfg()).keys() - read
    assert not [
        key for key in unread if not key.startswith(OF_OTHER_PARTS + REFUSED + READ_ELSEWHERE)
    ]


@pytest.mark.parametrize(
    ("model", "setting"),
    [
        (DETECTOR, "VERSION=1"),
        (DETECTOR, "GLOBAL.HACK=2"),
        (DETECTOR, "DATASETS.PROPOSAL_FILES_TEST=['a.pkl']"),
        (DETECTOR, "DATALOADER.REPEAT_THRESHOLD=0.1"),
        (RESNET, "INPUT.MIN_SIZE_TRAIN=[64]"),
        (RESNET, "INPUT.CROP.ENABLED=True"),
        (VIDEO_MODEL, "INPUT.MAX_SIZE_TEST=100"),
        (VIDEO_MODEL, "MODEL.RESNETS.NUM_GROUPS=2"),
        (VIDEO_MODEL, "MODEL.RESNETS.RES2_OUT_CHANNELS=64"),
    ],
)
def test_a_key_that_would_be_ignored_is_refused(model, setting, cli):
    assert f"{setting.partition('=')[0]} would be ignored" in cli(
        "train", *model, setting, status=1
    )


@pytest.mark.parametrize(
    ("setting", "needed"),
    [
        ("DATALOADER.SAMPLER_TRAIN=RepeatFactorTrainingSampler", "DATALOADER.REPEAT_THRESHOLD=0.5"),
        ("SOLVER.CLIP_GRADIENTS.CLIP_VALUE=2", "SOLVER.CLIP_GRADIENTS.ENABLED=True"),
        ("INPUT.CROP.SIZE=0.5,0.5", "INPUT.CROP.ENABLED=True"),
        ("MONITOR.PROBE_SIZE=2", "MONITOR.PERIOD=1"),
    ],
)
def test_a_setting_that_needs_another_is_refused_alone(setting, needed, cli, scenes, tmp_path):
    command = ["train", *DETECTOR, "--train", scenes, "--out", tmp_path / "run", setting]
    assert f"no effect without {needed.partition('=')[0]}" in cli(*command, status=1)
    cli(*command, needed, "SOLVER.MAX_ITER=1")


def test_nesterov_is_refused_with_adamw(cli):
    message = cli("train", *DETECTOR, "SOLVER.NESTEROV=True", status=1)
    assert "AdamW needs SOLVER.NESTEROV False" in message


@pytest.mark.slow
def test_a_copy_of_each_shipped_config_passes_as_the_users_own(tmp_path):
    for path in shutil.copytree(SHIPPED_CONFIGS, tmp_path / "configs").rglob("*.yaml"):
        if not path.name.startswith("base"):
            check_settings(load_settings(path))


def test_expected_results_are_checked(cli, detection_run, tmp_path):
    command, ap = (
        ["eval", detection_run, "--out", tmp_path, "TEST.EXPECTED_RESULTS"],
        results(detection_run)["segm"]["AP"],
    )
    cli(*command, [["segm", "AP", ap + 0.1, 0.2]])
    assert "segm AP is" in cli(*command, [["segm", "AP", ap + 0.3, 0.2]], status=1)
    assert "entries such as" in cli(*command, [["segm", "AP", ap]], status=1)


def test_a_schedule_that_this_detectron2_lacks_has_a_remedy(cli, scenes, tmp_path):
    command = ["train", *DETECTOR, "--train", scenes, "--out", tmp_path, "SOLVER.MAX_ITER=4"]
    command += ["SOLVER.LR_SCHEDULER_NAME=WarmupStepWithFixedGammaLR"]
    if "NUM_DECAYS" not in get_cfg().SOLVER:
        command += cli(*command, status=1).partition("add: ")[2].split()
    cli(*command)


@pytest.mark.parametrize(("root", "factor"), [(True, 2), (False, 4)])
def test_rare_classes_are_repeated(root, factor, tmp_path):
    data = write_tinted_noise(tmp_path, 7)
    for path in [*(data / "red").glob("[1-6].png"), *(data / "green").iterdir()]:
        path.unlink()
    options = [
        "DATALOADER.SAMPLER_TRAIN=RepeatFactorTrainingSampler",
        "DATALOADER.REPEAT_THRESHOLD=0.5",
    ]
    cfg = configure(Request(RESNET[0], [*RESNET[1:], *options]).sources()).cfg
    cfg.defrost()
    cfg.DATALOADER.REPEAT_SQRT = root
    assert repeat_factors(cfg, read_dataset(str(data))) == pytest.approx([1] * 7 + [factor])


@pytest.mark.parametrize("kind", ["value", "norm"])
def test_gradients_are_clipped(kind, cli, tmp_path):
    command = ["train", *RESNET, "--train", write_tinted_noise(tmp_path / "data", 2)]
    command += ["SOLVER.MAX_ITER=1"]
    command += [
        "SOLVER.OPTIMIZER=SGD",
        "SOLVER.NESTEROV=False",
        "SOLVER.WEIGHT_DECAY=0",
        "SOLVER.WEIGHT_DECAY_NORM=0",
    ]
    command += [
        f"SOLVER.CLIP_GRADIENTS.{s}"
        for s in ("ENABLED=True", f"CLIP_TYPE={kind}", "CLIP_VALUE=0.01")
    ]
    for rate in (1, 2):
        cli(*command, f"SOLVER.BASE_LR={rate}", "--out", tmp_path / str(rate))
    first, second = (final_weights(tmp_path / name) for name in "12")
    order = 2 if kind == "norm" else torch.inf
    sizes = [(second[name] - first[name]).flatten().norm(order) for name in first]
    assert parameters_to_vector(sizes).max().item() == pytest.approx(0.01, rel=1e-3)
