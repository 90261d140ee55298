"""Shipped configs and hf:// weights in plain detectron2 code."""

import ast
import pickle
from copy import deepcopy

import pytest
import torch
import torchvision
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import CfgNode, get_cfg
from detectron2.engine import DefaultTrainer
from detectron2.modeling import build_model
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet

import gn_plugins
from gn_plugins.config import SHIPPED_CONFIGS
from gn_plugins.errors import InputError
from gn_plugins.weights.fetch import fetch

from ..support import finish, start
from ..support import script_config as config
from ..weights.builders import C4, FPN, I3D, randomized

NAME = "hf://someone/resnet"


def small_config(name, weights=NAME):
    shape = ["MODEL.RESNETS.DEPTH", 18, "MODEL.RESNETS.RES2_OUT_CHANNELS", 64]
    heads = ["MODEL.FPN.OUT_CHANNELS", 32, "MODEL.ROI_BOX_HEAD.CONV_DIM", 32]
    return config(name, "MODEL.WEIGHTS", weights, *shape, *heads)


def load(cfg):
    model = build_model(cfg).eval()
    DetectionCheckpointer(model).load(cfg.MODEL.WEIGHTS)
    return model


def follow_remedy(cfg):
    """Returns the options that the refusal names, after adding them to ``cfg``."""
    with pytest.raises(InputError, match="other settings") as refusal:
        load(cfg)
    options = ast.literal_eval(str(refusal.value).partition("cfg.merge_from_list")[2])
    cfg.merge_from_list(options)
    return options


@torch.no_grad()
def assert_same_features(model, source):
    image = torch.randint(256, (3, 64, 64), dtype=torch.uint8)
    normalize = torchvision.transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    expected = torch.nn.Sequential(*list(source.children())[:8])(normalize(image[None] / 255))
    pixels = model.preprocess_image([{"image": image}]).tensor
    found = model.backbone.bottom_up(pixels)["res5"]
    assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts a torchvision ResNet behind NAME."""

    def publish(norm, block=BasicBlock, blocks=(2, 2, 2, 2)):
        source = randomized(ResNet(block, blocks, num_classes=2, norm_layer=norm))
        torch.save(source.state_dict(), tmp_path / "resnet.pth")
        monkeypatch.setattr("gn_plugins.weights.fetch.from_hub", lambda _: tmp_path / "resnet.pth")
        return source

    return publish


def group_norm(channels):
    return torch.nn.GroupNorm(32, channels)


@pytest.mark.parametrize("base", [FPN, f"[{FPN}]", f"configs/{FPN}"])
def test_a_base_may_be_a_shipped_config(tmp_path, base):
    (tmp_path / "mine.yaml").write_text(f"_BASE_: {base}\nSOLVER:\n  STEPS: (1, 2)\n")
    expected = get_cfg()
    gn_plugins.add_gn_config(expected)
    expected.merge_from_file(str(SHIPPED_CONFIGS / FPN))
    expected.merge_from_list(["SOLVER.STEPS", (1, 2), "MODEL.DEVICE", "cpu"])
    assert config(str(tmp_path / "mine.yaml")) == expected


def test_ones_own_file_comes_first_and_a_missing_one_is_an_error(tmp_path):
    (tmp_path / "coco").mkdir()
    (tmp_path / FPN).write_text("VERSION: 2\nSEED: 7\n")
    (tmp_path / "mine.yaml").write_text(f"_BASE_: {FPN}\n")
    cfg = config(str(tmp_path / "mine.yaml"))
    assert cfg.SEED == 7 and not cfg.MODEL.MASK_ON
    (tmp_path / "mine.yaml").write_text(f"_BASE_: elsewhere/{FPN}\n")
    with pytest.raises(FileNotFoundError):
        config(str(tmp_path / "mine.yaml"))


def test_the_config_still_takes_own_sections_and_is_copied_and_dumped(tmp_path):
    cfg = pickle.loads(pickle.dumps(config(C4).clone()))
    cfg.MINE = CfgNode({"VALUE": 1})
    (tmp_path / "mine.yaml").write_text(cfg.dump().replace("VALUE: 1", "VALUE: 2"))
    cfg.merge_from_file(str(tmp_path / "mine.yaml"))
    cfg.merge_from_file(FPN)
    assert cfg.MINE.VALUE == 2 and cfg.MODEL.ROI_BOX_HEAD.NUM_CONV == 4


def test_default_trainer_gets_the_backbone_and_keeps_its_heads(publish, tmp_path):
    class Trainer(DefaultTrainer):
        build_train_loader = staticmethod(lambda cfg: [])
        build_hooks = staticmethod(list)

    source = publish(group_norm)
    cfg = small_config(FPN)
    cfg.OUTPUT_DIR = str(tmp_path)
    assert follow_remedy(cfg)[::2] == ["INPUT.FORMAT", "MODEL.PIXEL_MEAN", "MODEL.PIXEL_STD"]
    trainer = Trainer(cfg)
    head = trainer.model.roi_heads.box_head.conv1.weight.clone()
    other = small_config(FPN)  # A config that does not fit, and is not the one being loaded.
    assert other.MODEL.WEIGHTS == NAME
    random_state = torch.get_rng_state()
    trainer.resume_or_load()
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.equal(trainer.model.roi_heads.box_head.conv1.weight, head)
    assert_same_features(trainer.model.eval(), source)


@pytest.mark.slow
def test_stock_builders_are_checked_for_the_norm_and_the_stride(publish):
    source = publish(torch.nn.BatchNorm2d, Bottleneck, (3, 4, 6, 3))
    cfg = config(FPN, "MODEL.WEIGHTS", NAME, "MODEL.RESNETS.STRIDE_IN_1X1", True)
    cfg.MODEL.BACKBONE.NAME = "build_resnet_fpn_backbone"
    options = follow_remedy(cfg)
    assert options[-4:] == ["MODEL.RESNETS.STRIDE_IN_1X1", False, "MODEL.RESNETS.NORM", "FrozenBN"]
    assert_same_features(load(cfg), source)


@pytest.mark.slow
def test_c4_gets_res5_in_its_head_and_i3d_gets_inflated_kernels(publish, caplog):
    source = publish(group_norm, Bottleneck, (3, 4, 6, 3))
    models = []
    for name in (C4, I3D):
        cfg = config(name, "MODEL.WEIGHTS", NAME)
        follow_remedy(cfg)
        models.append(load(cfg))
    assert torch.equal(models[0].roi_heads.res5[2].conv3.weight, source.layer4[2].conv3.weight)
    torch.testing.assert_close(next(models[1].parameters()).sum(2), source.conv1.weight)
    assert "does not record MODEL.WEIGHT_STANDARDIZATION" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    "key, value, message",
    [("MODEL.GN.NUM_GROUPS", 16, "in 32 groups"), ("MODEL.RESNETS.DEPTH", 34, "does not fit")],
)
def test_another_architecture_is_refused(publish, key, value, message):
    publish(group_norm)
    cfg = small_config(FPN)
    follow_remedy(cfg)
    cfg.merge_from_list([key, value])
    with pytest.raises(InputError, match=message):
        load(cfg)


def test_weights_are_checked_against_the_config_that_built_the_model(publish):
    publish(group_norm)
    cfg = small_config(FPN)
    model = build_model(cfg)
    follow_remedy(cfg)  # Too late for that model.
    with pytest.raises(InputError, match="other settings"):
        DetectionCheckpointer(model).load(NAME)


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        ("detectron2://ImageNetPretrained/MSRA/R-50.pkl", [], "gn_plugins.Trainer converts"),
        ("catalog://ImageNetPretrained/FAIR/R-50-GN", ["MODEL.GN.NUM_GROUPS", 16], "in 32 groups"),
    ],
)
def test_a_published_file_is_known_by_its_name(weights, options, message):
    cfg = small_config(FPN, weights)
    cfg.merge_from_list(options)
    model = build_model(cfg)
    with pytest.raises(InputError, match=message):
        model.load_state_dict(dict(model.state_dict()))


def test_a_bn_checkpoint_for_a_gn_model_names_our_trainer(tmp_path):
    cfg = small_config(FPN, str(tmp_path / "bn.pth"))
    frozen = cfg.clone()
    frozen.merge_from_list(["MODEL.RESNETS.NORM", "FrozenBN"])
    recorded = build_model(frozen).state_dict()
    for state in (recorded, dict(recorded)):
        torch.save({"model": state}, tmp_path / "bn.pth")
        with pytest.raises(InputError, match=r"BN weights.*gn_plugins\.Trainer converts"):
            load(cfg)


@pytest.mark.slow
def test_add_gn_config_loads_only_the_keys_and_the_models():
    code = "import sys, gn_plugins; gn_plugins.add_gn_config; print(*sys.modules)"
    loaded = finish(start(launcher=("-c", code)))[0].split()
    packages = {name.split(".")[1] for name in loaded if name.startswith("gn_plugins.")}
    assert "modeling" in packages
    assert packages.isdisjoint({"data", "tasks", "weights", "engine", "workflows", "analysis"})


@pytest.mark.slow
def test_a_resnet_from_the_hub_gives_timms_features():
    timm = pytest.importorskip("timm")
    name = "hf://timm/resnet18.tv_in1k"
    try:
        path = fetch(name)
    except InputError:
        pytest.skip("the hub cannot be reached")
    source = timm.create_model("resnet18", checkpoint_path=path).eval()
    cfg = small_config(FPN, name)
    follow_remedy(cfg)
    assert_same_features(load(cfg), source)


def test_a_model_with_its_checks_is_copied_and_pickled():
    model = build_model(small_config(FPN, ""))
    for copy in (deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert copy.state_dict()._metadata["backbone"]["gn_plugins"]["norm"] == "GN"
