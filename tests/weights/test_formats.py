"""Each format is checked against the library that it comes from."""

import json
import re
import sys
import types
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.modeling import build_model
from PIL import Image
from pytorchvideo.models.hub import i3d_r50
from pytorchvideo.models.resnet import create_resnet
from pytorchvideo.models.stem import create_res_basic_stem

from gn_plugins.config import get_value
from gn_plugins.engine.checkpoint import read_weights
from gn_plugins.errors import InputError
from gn_plugins.weights.provenance import STEM_TIME_STRIDE
from gn_plugins.weights.settings import ADOPTED_KEYS, resnet_settings

from .builders import (
    AFFINE_BLOBS,
    BN_BLOBS,
    C4,
    CLASSIFIER,
    FPN,
    FROZEN_BN,
    GN_BLOBS,
    I3D,
    WS,
    adopt_settings,
    caffe2_blobs,
    config,
    load,
    loaded,
    randomized,
    same_tensors,
    save,
    save_pickle,
    trained,
    zoo_config,
)

IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
RESNEXT = {"MODEL.RESNETS.NUM_GROUPS": 4, "MODEL.RESNETS.WIDTH_PER_GROUP": 2}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def imported_logits(source, pixels):
    """The logits of our classifier for RGB ``pixels``, built and set up from the file alone."""
    weights = read_weights(source)
    settings = {
        "MODEL.RESNETS.NORM": weights.norm,
        "MODEL.CLASSIFIER.NUM_CLASSES": weights.num_classes,
    }
    # Every adopted setting starts out wrong.
    wrong = dict(zip(ADOPTED_KEYS, ("BGR", [0, 0, 0], [1, 1, 1], True), strict=True))
    cfg = config(CLASSIFIER, resnet_settings(weights) | settings | wrong)
    model, _ = load(source, cfg, evaluating=True, explicit=[WS])
    assert cfg.INPUT.FORMAT == "RGB"
    with torch.no_grad():
        return model.logits(model.normalize(pixels))[:, 0]


def assert_same_logits(source, original, mean=IMAGENET[0], std=IMAGENET[1]):
    pixels = torch.randint(256, (2, 3, 64, 64))
    with torch.no_grad():
        expected = original(torchvision.transforms.Normalize(mean, std)(pixels / 255))
    actual = imported_logits(source, pixels)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "resnet50.tv_in1k"])
def test_hub_models_give_timms_logits_on_real_photos(real_data, name):
    timm = pytest.importorskip("timm")
    try:
        read_weights(f"hf://timm/{name}")
    except InputError as error:
        if "Cannot download" not in str(error):
            raise
        pytest.skip("the hub is unreachable")
    original = timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(original))
    *resize, _to_tensor, _normalize = transform.transforms
    photos = [
        Image.open(path).convert("RGB") for path in sorted(real_data.glob("photos/test/*"))[:4]
    ]
    crop = torchvision.transforms.Compose([*resize, torchvision.transforms.PILToTensor()])
    with torch.no_grad():
        expected = original(torch.stack([transform(photo) for photo in photos]))
    actual = imported_logits(f"hf://timm/{name}", torch.stack([crop(photo) for photo in photos]))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def test_a_torchvision_resnet_from_a_distributed_trainer(tmp_path):
    original = randomized(torchvision.models.resnet18(num_classes=3))
    state = {f"module.{name}": tensor for name, tensor in original.state_dict().items()}
    assert_same_logits(
        save(tmp_path / "a.pth.tar", {"state_dict": state, "arch": "resnet18"}), original
    )


def test_a_torchvision_resnext_with_gn(tmp_path):
    block, norm = torchvision.models.resnet.Bottleneck, partial(torch.nn.GroupNorm, 32)
    original = torchvision.models.ResNet(
        block, [3, 4, 6, 3], 3, groups=8, width_per_group=4, norm_layer=norm
    )
    assert_same_logits(save(tmp_path / "a.pth", randomized(original).state_dict()), original)


@pytest.fixture(scope="module")
def timm_model():
    timm = pytest.importorskip("timm")
    return randomized(timm.create_model("resnet18", channels=(8, 16, 32, 64), num_classes=3))


@pytest.fixture
def timm_folder(tmp_path, timm_model):
    def write(**settings):
        safetensors.torch.save_file(timm_model.state_dict(), tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet18"} | settings))
        return str(tmp_path)

    return write


def test_timms_config_gives_the_preprocessing_and_the_classes(timm_folder, timm_model):
    data = {"mean": [0.5, 0.4, 0.3], "std": [0.5, 0.6, 0.7]}
    source = timm_folder(
        pretrained_cfg=data, label_names=["a", "b", "c"], model_args={"drop_path_rate": 0.1}
    )
    assert_same_logits(source, timm_model, **data)
    assert read_weights(source).class_names == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"architecture": "resnetblur18"}, "resnetblur18, which computes something other"),
        ({"architecture": "resnetaa50"}, "resnetaa50"),
        ({"model_args": {"act_layer": "silu"}}, "its own act_layer"),
        ({"global_pool": "max"}, "max pooling"),
        ({"pretrained_cfg": 3}, "not a valid timm config"),
    ],
)
def test_timm_variants_with_a_plain_resnets_keys_are_refused(timm_folder, settings, message):
    with pytest.raises(InputError, match=message):
        imported_logits(timm_folder(**settings), torch.zeros(1, 3, 32, 32))


@pytest.mark.parametrize(
    ("architecture", "message"),
    [("resnet18d", "no plain ResNet"), ("seresnet18", r"no place for res2\.0\.se")],
)
def test_timm_variants_with_other_keys_are_refused_without_a_config(
    tmp_path, architecture, message
):
    timm = pytest.importorskip("timm")
    variant = timm.create_model(architecture, channels=(8, 16, 32, 64))
    with pytest.raises(InputError, match=message):
        imported_logits(save(tmp_path / "a.pth", variant.state_dict()), torch.zeros(1, 3, 32, 32))


def stock_loaded(source, cfg):
    model = build_model(cfg)
    DetectionCheckpointer(model).load(source)
    return model


def test_a_whole_caffe2_gn_mask_rcnn_loads_as_in_detectron2(tmp_path):
    cfg = config(zoo_config("Misc/mask_rcnn_R_50_FPN_3x_gn.yaml"))
    blobs = caffe2_blobs(build_model(cfg), GN_BLOBS)
    blobs |= {"conv1_w_momentum": blobs["conv1_w"], "__preserve__/pred_w": blobs["fc6_w"]}
    source = save_pickle(
        tmp_path / "a.pkl", {"blobs": blobs, "cfg": "RESNETS: {STRIDE_1X1: false}"}
    )
    ours = config(FPN, {"MODEL.RESNETS.STRIDE_IN_1X1": True})
    assert same_tensors(load(source, ours, evaluating=True)[0], stock_loaded(source, cfg))
    assert not ours.MODEL.RESNETS.STRIDE_IN_1X1


@pytest.mark.parametrize(
    ("settings", "norm_blobs", "stride_in_1x1", "std"),
    [
        ({}, GN_BLOBS, False, [1, 1, 1]),
        (FROZEN_BN, AFFINE_BLOBS, True, [1, 1, 1]),
        (FROZEN_BN, BN_BLOBS, True, [1, 1, 1]),
        (FROZEN_BN | RESNEXT, AFFINE_BLOBS, False, [1, 1, 1]),
        (FROZEN_BN | RESNEXT, BN_BLOBS, False, [57.375, 57.12, 58.395]),
    ],
)
def test_caffe2_backbones_load_as_in_detectron2(tmp_path, settings, norm_blobs, stride_in_1x1, std):
    cfg = config(CLASSIFIER, settings)
    blobs = caffe2_blobs(build_model(cfg), norm_blobs)
    source = save_pickle(tmp_path / "a.pkl", blobs | {"conv1_b": blobs["conv1_w"][:, 0, 0, 0]})
    assert same_tensors(load(source, cfg)[0], stock_loaded(source, cfg))
    adopted = cfg.INPUT.FORMAT, cfg.MODEL.RESNETS.STRIDE_IN_1X1, cfg.MODEL.PIXEL_STD
    assert adopted == ("BGR", stride_in_1x1, std)


def test_folded_statistics_in_trainable_bn_draw_a_warning(tmp_path):
    cfg = config(CLASSIFIER, RESNEXT | {"MODEL.RESNETS.NORM": "BN"})
    source = save_pickle(tmp_path / "a.pkl", caffe2_blobs(build_model(cfg), AFFINE_BLOBS))
    assert "FrozenBN" in load(source, cfg)[1][-1]


@pytest.mark.parametrize(
    ("name", "settings", "norm_blobs"),
    [
        ("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml", FROZEN_BN, BN_BLOBS),
        (
            "COCO-InstanceSegmentation/mask_rcnn_X_101_32x8d_FPN_3x.yaml",
            FROZEN_BN | RESNEXT,
            BN_BLOBS,
        ),
        (
            "Misc/cascade_mask_rcnn_X_152_32x8d_FPN_IN5k_gn_dconv.yaml",
            FROZEN_BN | RESNEXT,
            AFFINE_BLOBS,
        ),
        ("Misc/mask_rcnn_R_50_FPN_3x_gn.yaml", {}, GN_BLOBS),
    ],
)
def test_detectron2s_configs_run_unchanged(tmp_path, name, settings, norm_blobs):
    source = save_pickle(
        tmp_path / "a.pkl", caffe2_blobs(build_model(config(CLASSIFIER, settings)), norm_blobs)
    )
    cfg, explicit = loaded(zoo_config(name))
    before = cfg.clone()
    assert adopt_settings(cfg, read_weights(source), explicit, evaluating=False) == {}
    assert cfg == before


def test_a_detectron2_file_follows_the_config_beside_it_or_else_the_users(tmp_path, caplog):
    settings = {"INPUT.FORMAT": "RGB", "MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS": (1.0, 1.0, 2.0, 2.0)}
    trained_with = config(zoo_config("Misc/mask_rcnn_R_50_FPN_3x_gn.yaml"), settings)
    original = trained(trained_with)
    arrays = {name: tensor.numpy() for name, tensor in original.state_dict().items()}
    arrays["proposal_generator.anchor_generator.cell_anchors.0"] = torch.ones(3, 4).numpy()
    source = save_pickle(
        tmp_path / "model_final.pkl", {"model": arrays, "__author__": "Detectron2 Model Zoo"}
    )

    cfg = config(FPN)
    caplog.set_level("INFO", "gn_plugins")
    adopt_settings(cfg, read_weights(source), {}, evaluating=True)
    assert "assuming INPUT.FORMAT BGR" in caplog.text
    assert cfg == config(FPN)

    (tmp_path / "config.yaml").write_text(trained_with.dump())
    assert same_tensors(load(source, cfg, evaluating=True)[0], original)
    assert tuple(settings.values()) == (cfg.INPUT.FORMAT, cfg.MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS)


def test_detectron2s_copy_of_a_torchvision_resnet_keeps_torchvisions_input(tmp_path, timm_model):
    tensors = read_weights(save(tmp_path / "a.pth", timm_model.state_dict())).tensors
    arrays = {
        name.replace("linear.", "stem.fc."): tensor.numpy() for name, tensor in tensors.items()
    }
    assert_same_logits(
        save_pickle(tmp_path / "a.pkl", {"model": arrays, "__author__": "torchvision"}), timm_model
    )


MMDETECTION_2 = """
norm_cfg = dict(type='GN', num_groups=32, requires_grad=True)
model = dict(type='MaskRCNN',
    backbone=dict(type='ResNet', depth=50, norm_cfg=norm_cfg, style='caffe'))
img_norm_cfg = dict(mean=[103.53, 116.28, 123.675], std=[1.0, 1.0, 1.0], to_rgb=False)
gpu_ids = range(0, 8)
"""
MMDETECTION_3 = """
model = dict(
    backbone=dict(type='mmdet.ResNet', norm_cfg=dict(type='GN', num_groups=32), style='pytorch'),
    data_preprocessor=dict(bgr_to_rgb=True, mean=[1, 2, 3], std=[4, 5, 6],
        type='DetDataPreprocessor'))
"""


@pytest.fixture(scope="module")
def timm_gn():
    timm = pytest.importorskip("timm")
    return randomized(
        timm.create_model("resnet50_gn", channels=(8, 16, 32, 64), base_width=256, num_classes=3)
    )


@pytest.fixture
def mmdetection_file(tmp_path, timm_gn):
    def write(**contents):
        state = {
            "backbone." + re.sub(r"bn(\d)", r"gn\1", name): tensor
            for name, tensor in timm_gn.state_dict().items()
            if not name.startswith("fc.")
        }
        state["neck.lateral_convs.0.conv.weight"] = torch.ones(1)
        return save(tmp_path / "mm.pth", {"state_dict": state} | contents)

    return write


def test_timms_gn_resnet(tmp_path, timm_gn):
    assert_same_logits(save(tmp_path / "a.pth", timm_gn.state_dict()), timm_gn)


@pytest.mark.parametrize(
    ("meta", "expected"),
    [
        ({"config": MMDETECTION_2}, ["BGR", [103.53, 116.28, 123.675], [1, 1, 1], True]),
        ({"cfg": MMDETECTION_3}, ["RGB", [1, 2, 3], [4, 5, 6], False]),
    ],
)
def test_mmdetections_config_is_followed(mmdetection_file, tmp_path, timm_gn, meta, expected):
    weights = read_weights(mmdetection_file(meta=meta))
    assert [weights.settings[key] for key in ADOPTED_KEYS] == expected
    from_timm = read_weights(save(tmp_path / "a.pth", timm_gn.state_dict())).tensors
    torch.testing.assert_close(
        weights.tensors, {k: v for k, v in from_timm.items() if "linear" not in k}
    )


def test_mmengines_logs_are_skipped(mmdetection_file, monkeypatch):
    class HistoryBuffer:
        __module__, __qualname__ = "mmengine.logging.history_buffer", "HistoryBuffer"

        def mean(self):
            pass

        mean.__module__, mean.__qualname__ = __module__, "HistoryBuffer.mean"

    log = HistoryBuffer()
    log.history, log.methods = torch.ones(3).numpy(), {"mean": HistoryBuffer.mean}
    with monkeypatch.context() as patch:
        for name in ("mmengine", "mmengine.logging", HistoryBuffer.__module__):
            patch.setitem(sys.modules, name, types.SimpleNamespace(HistoryBuffer=HistoryBuffer))
        source = mmdetection_file(
            meta={"cfg": MMDETECTION_3}, message_hub={"log_scalars": {"loss": log}}
        )
    assert read_weights(source).norm == "GN"


def test_mmdetection_without_its_config_needs_explicit_settings(mmdetection_file):
    source = mmdetection_file()
    cfg = config(FPN, {"MODEL.RESNETS.STEM_OUT_CHANNELS": 64})
    with pytest.raises(InputError, match="does not say how its input was prepared") as refusal:
        load(source, cfg, explicit=ADOPTED_KEYS[:2])
    named = str(refusal.value).partition("they are: ")[2].split()[::2]
    assert named == ["MODEL.PIXEL_STD", "MODEL.RESNETS.STRIDE_IN_1X1"]
    assert "initialised: FPN" in load(source, cfg, explicit=[*ADOPTED_KEYS[:2], *named, WS])[1][0]
    with pytest.raises(InputError, match="only the ResNet"):
        load(source, cfg, explicit=[*ADOPTED_KEYS, WS], evaluating=True)


def test_mmdetections_copies_of_caffe_backbones_are_not_taken_for_torchvisions(
    tmp_path, timm_model
):
    state = {
        name: tensor for name, tensor in timm_model.state_dict().items() if "tracked" not in name
    }
    with pytest.raises(InputError, match="does not say how its input was prepared"):
        load(save(tmp_path / "a.pth", {"state_dict": state}), config(CLASSIFIER))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("depth=50", "conv_cfg=dict(type='ConvAWS')", "its own conv_cfg"),
        ("'ResNet'", "'TridentResNet'", "is a TridentResNet"),
        ("num_groups=32", "num_groups=16", "16 groups"),
    ],
)
def test_mmdetection_variants_are_refused(mmdetection_file, old, new, message):
    source = mmdetection_file(meta={"config": MMDETECTION_2.replace(old, new)})
    with pytest.raises(InputError, match=message):
        load(source, config(FPN, {"MODEL.RESNETS.STEM_OUT_CHANNELS": 64}))


def test_pytorchvideo(tmp_path):
    temporal, pointwise = (3, 1, 1), (1, 1, 1)
    alternating = [temporal, pointwise]
    original = create_resnet(
        model_num_class=3,
        stem=lambda **arguments: create_res_basic_stem(**arguments | {"pool_padding": (0, 0, 0)}),
        stem_dim_out=8,
        stem_conv_kernel_size=(5, 7, 7),
        stem_conv_stride=(2, 2, 2),
        stem_pool_kernel_size=(2, 3, 3),
        stem_pool_stride=(2, 2, 2),
        stage1_pool=torch.nn.MaxPool3d,
        stage_conv_a_kernel_size=(temporal, alternating, alternating, alternating[::-1]),
        head_pool_kernel_size=(1, 2, 2),
    )
    state = randomized(original).state_dict()
    cfg = config(I3D, {"MODEL.RESNETS.NORM": "BN", "MODEL.RESNETS.STEM_OUT_CHANNELS": 8})
    with pytest.raises(InputError, match=f"does not record {STEM_TIME_STRIDE}"):
        load(save(tmp_path / "own.pth", state), cfg, evaluating=True)
    model, _ = load(str(tmp_path / "own.pth"), cfg, evaluating=True, explicit=[STEM_TIME_STRIDE])
    pixels = torch.randint(256, (1, 3, 8, 64, 64))
    expected = original((pixels / 255 - 0.45) / 0.225)
    torch.testing.assert_close(
        model.logits(model.normalize(pixels))[:, 0], expected, rtol=1e-4, atol=1e-4
    )


def test_pytorchvideos_published_i3d(tmp_path):
    original = randomized(
        i3d_r50(stem_dim_out=8, model_num_class=3, head_pool_kernel_size=(4, 2, 2))
    )
    cfg = config(I3D, {"MODEL.RESNETS.NORM": "BN", "MODEL.RESNETS.STEM_OUT_CHANNELS": 8})
    model, _ = load(
        save(tmp_path / "I3D_8x8_R50.pyth", {"model_state": original.state_dict()}),
        cfg,
        evaluating=True,
    )
    assert (cfg.INPUT.VIDEO.NUM_FRAMES, cfg.INPUT.VIDEO.STRIDE) == (8, 8)
    pixels = torch.randint(256, (1, 3, 8, 64, 64))
    expected = original((pixels / 255 - 0.45) / 0.225)
    torch.testing.assert_close(
        model.logits(model.normalize(pixels))[:, 0], expected, rtol=1e-4, atol=1e-4
    )


def test_a_file_that_says_it_is_standardized_loads_only_as_such(mmdetection_file):
    source = mmdetection_file(
        meta={"config": MMDETECTION_2.replace("depth=50", "conv_cfg=dict(type='ConvWS')")}
    )
    cfg = config(FPN, {"MODEL.RESNETS.STEM_OUT_CHANNELS": 64})
    with pytest.raises(InputError, match=f"Set {WS} True"):
        load(source, cfg)
    cfg.MODEL.WEIGHT_STANDARDIZATION = True
    assert "initialised: FPN" in load(source, cfg)[1][0]


@pytest.mark.parametrize("answer", [True, False])
def test_the_user_is_asked_about_a_gn_file_that_does_not_say(answer, tmp_path, timm_gn):
    source = save(tmp_path / "a.pth", timm_gn.state_dict())
    cfg = config(FPN, {"MODEL.RESNETS.STEM_OUT_CHANNELS": 64, WS: answer})
    with pytest.raises(InputError, match=f"add {WS} True. If not, add: {WS} False"):
        load(source, cfg)
    assert "initialised: FPN" in load(source, cfg, explicit=[WS])[1][0]


@pytest.mark.parametrize(
    ("ratios", "stated"),
    [
        ([0.5, 1, 2], None),
        ([1, 2], "RPN:\n  ASPECT_RATIOS: !!python/tuple [1, 2.0]\n  RPN_ON: true"),
        ([1, 2], "RPN:\n  ASPECT_RATIOS: !!python/tuple\n  - 1\n  - 2\n  RPN_ON: true"),
    ],
)
def test_each_c4_anchor_gets_the_filters_that_detectron_had_for_it(tmp_path, ratios, stated):
    cfg = config(C4, {"MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": [ratios]})
    blobs = {
        name.replace("_fpn2", ""): blob
        for name, blob in caffe2_blobs(build_model(cfg), GN_BLOBS).items()
    }
    # In the order of Detectron's generate_anchors, each anchor's filters hold its size and ratio.
    marks = np.float32([size + ratio for ratio in ratios for size in (32, 64, 128, 256, 512)])
    blobs["rpn_cls_logits_b"], blobs["rpn_cls_logits_w"][:, 0, 0, 0] = marks, marks
    blobs["rpn_bbox_pred_b"] = (marks[:, None] * np.float32([1, 2, 3, 4])).ravel()
    source = save_pickle(tmp_path / "a.pkl", {"blobs": blobs, "cfg": stated})
    rpn = load(source, cfg, evaluating=True)[0].proposal_generator
    (cells,) = rpn.anchor_generator.cell_anchors
    widths, heights = (cells[:, 2:] - cells[:, :2]).T
    expected, head = (widths * heights).sqrt() + heights / widths, rpn.rpn_head
    torch.testing.assert_close(head.objectness_logits.bias, expected)
    torch.testing.assert_close(head.objectness_logits.weight[:, 0, 0, 0], expected)
    torch.testing.assert_close(
        head.anchor_deltas.bias.view(-1, 4), expected[:, None] * torch.arange(1, 5)
    )
    assert rpn.anchor_generator.offset == 0.5


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("COCO-Detection/faster_rcnn_R_50_C4_1x.yaml", {}),
        ("COCO-Detection/faster_rcnn_X_101_32x8d_FPN_3x.yaml", RESNEXT),
        ("Misc/cascade_mask_rcnn_X_152_32x8d_FPN_IN5k_gn_dconv.yaml", RESNEXT),
    ],
)
def test_a_zoo_file_needs_what_its_config_in_the_zoo_says(tmp_path, name, settings):
    cfg = config(zoo_config(name), settings)
    arrays = {key: tensor.numpy() for key, tensor in build_model(cfg).state_dict().items()}
    source = save_pickle(
        tmp_path / "a.pkl", {"model": arrays, "__author__": "Detectron2 Model Zoo"}
    )
    assert read_weights(source).settings == {key: get_value(cfg, key) for key in ADOPTED_KEYS}


def test_a_zoo_file_with_trained_bn_runs_with_its_own_config(tmp_path):
    name = zoo_config("Misc/scratch_mask_rcnn_R_50_FPN_9x_syncbn.yaml")
    arrays = {key: tensor.numpy() for key, tensor in build_model(config(name)).state_dict().items()}
    contents = {"model": arrays, "__author__": "Detectron2 Model Zoo"}
    source = save_pickle(tmp_path / "a.pkl", contents)
    cfg, explicit = loaded(name)
    assert adopt_settings(cfg, read_weights(source), explicit, evaluating=True) == {}
    assert cfg.MODEL.PIXEL_STD == [57.375, 57.12, 58.395]
    assert not cfg.MODEL.RESNETS.STRIDE_IN_1X1


@pytest.mark.parametrize("nested", [False, True])
def test_mmdetections_caffe_resnet_loads_without_its_stray_bias(tmp_path, timm_model, nested):
    state = {
        name: tensor for name, tensor in timm_model.state_dict().items() if "tracked" not in name
    }
    state["conv1.bias"] = torch.ones(8)
    source = save(tmp_path / "a.pth", {"state_dict": state} if nested else state)
    weights = read_weights(source)
    assert weights.needs_explicit_settings
    model, _ = load(
        source, config(CLASSIFIER, FROZEN_BN | resnet_settings(weights)), explicit=ADOPTED_KEYS
    )
    assert torch.equal(model.backbone.stem.conv1.weight, timm_model.conv1.weight)
