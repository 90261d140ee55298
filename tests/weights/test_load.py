import copy
import dataclasses

import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.modeling import build_model

from gn_plugins.engine.checkpoint import Checkpoint, read_weights
from gn_plugins.errors import InputError
from gn_plugins.layers.i3d import inflate
from gn_plugins.weights.load import load_weights
from gn_plugins.weights.provenance import FORMAT_VERSION

from .builders import (
    C4,
    CLASSIFIER,
    FPN,
    FROZEN_BN,
    I3D,
    R18,
    config,
    load,
    record_of,
    same_tensors,
    save,
    save_ours,
    trained,
    zoo_config,
)

FRUIT = R18 | {"MODEL.CLASS_NAMES": ["date", "fig", "hazelnut"], "MODEL.CATEGORY_IDS": [1, 5, 9]}


def saved(folder, name, settings=None):
    cfg = config(name, settings)
    model = trained(cfg)
    return save_ours(folder / "model_final.pth", cfg, model), model


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("backbone"), CLASSIFIER)


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("detector"), FPN, FRUIT)


def test_our_checkpoint_restores_the_model_and_its_classes(detector):
    source, original = detector
    model, lines = load(source, config(FPN, FRUIT), evaluating=True)
    assert same_tensors(model, original)
    assert lines == [f"Loaded {source}."]
    weights = read_weights(source)
    assert (weights.norm, weights.num_classes) == ("GN", 3)
    assert (weights.class_names, weights.category_ids) == (["date", "fig", "hazelnut"], [1, 5, 9])


def test_stock_detectron2_loads_our_checkpoint(detector):
    source, original = detector
    model = build_model(config(FPN, FRUIT))
    DetectionCheckpointer(model).load(source)
    assert same_tensors(model, original)


def test_the_record_is_the_same_for_a_wrapped_model(detector):
    cfg, model = config(FPN, FRUIT), detector[1]
    assert record_of(cfg, torch.nn.ModuleDict({"module": model})) == record_of(cfg, model)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"version": FORMAT_VERSION + 1}, "Upgrade"),
        ({"version": FORMAT_VERSION}, "damaged"),
        ([], "damaged"),
    ],
)
def test_a_newer_or_broken_record_is_refused(tmp_path, record, message):
    source = save(
        tmp_path / "a.pth", {"model": {"stem.conv1.weight": torch.ones(1)}, "gn_plugins": record}
    )
    with pytest.raises(InputError, match=message):
        read_weights(source)


def test_resuming_refuses_a_newer_record_too(tmp_path):
    save(tmp_path / "a.pth", {"gn_plugins": {"version": FORMAT_VERSION + 1}})
    with pytest.raises(InputError, match="Upgrade"):
        Checkpoint.load(tmp_path / "a.pth")


@pytest.mark.parametrize(
    "name",
    [FPN, zoo_config("Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml")],
    ids=["ours", "stock cascade"],
)
def test_a_backbone_feeds_an_fpn(backbone, name):
    source, original = backbone
    model, lines = load(source, config(name, {"MODEL.RESNETS.NORM": "GN"}))
    assert same_tensors(model.backbone.bottom_up, original.backbone)
    assert len(lines) == 1
    assert "initialised: FPN, RPN, box head" in lines[0]


def test_res5_goes_to_the_c4_head_and_back(backbone, tmp_path):
    source, original = backbone
    cfg = config(C4)
    model, _ = load(source, cfg)
    assert same_tensors(model.backbone.res4, original.backbone.res4)
    assert same_tensors(model.roi_heads.res5, original.backbone.res5)
    classifier, _ = load(save_ours(tmp_path / "c4.pth", cfg, model), config(CLASSIFIER))
    assert same_tensors(classifier.backbone, original.backbone)


def test_deformable_offsets_stay_zero(backbone):
    source, original = backbone
    cfg = config(CLASSIFIER, {"MODEL.RESNETS.DEFORM_ON_PER_STAGE": [False, False, False, True]})
    block = load(source, cfg)[0].backbone.res5[0]
    assert not block.conv2_offset.weight.any()
    assert torch.equal(block.conv2.weight, original.backbone.res5[0].conv2.weight)
    with pytest.raises(InputError, match=r"lacks res5\.0\.conv2_offset"):
        load(source, cfg, evaluating=True)


def test_an_inflated_kernel_sees_a_still_clip_as_its_frame():
    kernel, frame = torch.rand(4, 3, 3, 3), torch.rand(1, 3, 8, 8)
    clip = torch.stack([frame] * 5, dim=2)
    torch.testing.assert_close(
        torch.conv3d(clip, inflate(kernel, 5))[:, :, 0], torch.conv2d(frame, kernel)
    )


def test_i3d_from_a_2d_backbone_computes_its_stages(tmp_path):
    torch.manual_seed(0)
    narrow = FROZEN_BN | {"MODEL.RESNETS.STEM_OUT_CHANNELS": 8, "MODEL.RESNETS.WIDTH_PER_GROUP": 8}
    source, original = saved(tmp_path, CLASSIFIER, narrow | {"MODEL.RESNETS.STRIDE_IN_1X1": True})
    cfg = config(I3D, narrow)
    model, _ = load(source, cfg)
    stages = {"res2": 1, "res3": 3, "res4": 4, "res5": 5}
    for name, index in stages.items():
        stage = getattr(original.backbone, name)
        frame = torch.rand(1, stage[0].in_channels, 6, 6)
        # The middle frame of a clip this long is out of reach of the padding in time.
        middle = model.backbone.blocks[index](torch.stack([frame] * 7, dim=2))[:, :, 3]
        torch.testing.assert_close(middle, stage(frame), rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(
        model.backbone.blocks[0].conv.weight.sum(2), original.backbone.stem.conv1.weight
    )

    video = save_ours(tmp_path / "i3d.pth", cfg, model)
    assert same_tensors(load(video, cfg, evaluating=True)[0], model)
    with pytest.raises(InputError, match=r"\(8, 3, 5, 7, 7\) in the file"):
        load(video, config(CLASSIFIER, narrow))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"MODEL.RESNETS.DEPTH": 34}, r"lacks res2\.2\.conv1\.weight.*MODEL\.RESNETS\.DEPTH"),
        (
            {"MODEL.RESNETS.STEM_OUT_CHANNELS": 64},
            r"stem\.conv1\.weight is \(32, 3, 7, 7\) in the file",
        ),
        ({"MODEL.FPN.NORM": ""}, "does not fit the model's FPN"),
        (FROZEN_BN, "holds GN weights, but the model has FrozenBN. Set MODEL.RESNETS.NORM GN"),
        ({"MODEL.RESNETS.NORM": ""}, "has no norm"),
        ({"MODEL.GN.NUM_GROUPS": 16}, "32 groups at .*has 16"),
        ({"MODEL.RESNETS.NORM": "LN"}, "32 groups at stem.*has 1"),
        ({"MODEL.ROI_MASK_HEAD.NORM": "LN"}, "32 groups at roi_heads.mask_head"),
    ],
)
def test_another_architecture_is_refused_and_leaves_the_model_alone(detector, settings, message):
    cfg = config(FPN, FRUIT | settings)
    model = build_model(cfg)
    before = copy.deepcopy(model)
    with pytest.raises(InputError, match=message):
        load_weights(model, read_weights(detector[0]), cfg, evaluating=False)
    assert same_tensors(model, before)


def test_a_deeper_file_is_refused(tmp_path):
    source, _ = saved(tmp_path, CLASSIFIER, {"MODEL.RESNETS.DEPTH": 34})
    with pytest.raises(InputError, match=r"no place for res2\.2\."):
        load(source, config(CLASSIFIER, R18))


def test_bn_weights_for_a_gn_model_name_the_convert_command(tmp_path):
    source, _ = saved(tmp_path, CLASSIFIER, R18 | FROZEN_BN)
    with pytest.raises(InputError, match=r"gn-plugins convert \S+ --calibrate DATA --out NEW_RUN"):
        load(source, config(FPN, R18))


@pytest.mark.parametrize("name", [I3D, FPN])
def test_a_whole_bn_model_is_not_evaluated_as_a_gn_one(name, tmp_path):
    cfg = config(name, FROZEN_BN)
    source = save_ours(tmp_path / "a.pth", cfg, trained(cfg))
    with pytest.raises(
        InputError, match=r"gn-plugins convert .* or set MODEL\.RESNETS\.NORM FrozenBN"
    ):
        load(source, config(name), evaluating=True)
    load(source, config(name, FROZEN_BN), evaluating=True)


def test_group_counts_come_from_the_record_and_are_32_without_one(tmp_path):
    settings = R18 | {"MODEL.GN.CHANNELS_PER_GROUP": 16}
    source, original = saved(tmp_path, CLASSIFIER, settings)
    assert same_tensors(load(source, config(CLASSIFIER, settings))[0], original)
    with pytest.raises(InputError, match=r"in 2 groups at stem\.conv1\.norm, but the model has 32"):
        load(source, config(CLASSIFIER, R18))
    with pytest.raises(InputError, match="in 32 groups"):
        load(save(tmp_path / "bare.pth", original.state_dict()), config(CLASSIFIER, settings))


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_values_that_are_not_finite_are_refused(detector, value):
    weights, cfg = read_weights(detector[0]), config(FPN, FRUIT)
    weights.tensors["res3.1.conv2.weight"][0, 0, 0, 0] = value
    with pytest.raises(InputError, match=r"NaN or infinite values in .*res3\.1\.conv2\.weight"):
        load_weights(build_model(cfg), weights, cfg, evaluating=False)


def test_one_missing_tensor_is_refused(detector):
    weights, cfg = read_weights(detector[0]), config(FPN, FRUIT)
    model = build_model(cfg)
    for missing in ("res5.1.conv2.norm.bias", "backbone.fpn_output3.weight"):
        tensors = {name: tensor for name, tensor in weights.tensors.items() if name != missing}
        with pytest.raises(InputError, match=f"lacks {missing}"):
            load_weights(
                model,
                dataclasses.replace(weights, tensors=tensors, exact={}),
                cfg,
                evaluating=False,
            )


def test_classes_in_another_order_keep_their_rows_or_are_refused(detector):
    source, original = detector
    cfg = config(FPN, FRUIT | {"MODEL.CLASS_NAMES": ["date", "hazelnut", "fig"]})
    model, (_, line) = load(source, cfg)
    assert "know 3 of the 3 classes" in line
    trained_rows = original.roi_heads.box_predictor.cls_score.weight
    assert torch.equal(model.roi_heads.box_predictor.cls_score.weight, trained_rows[[0, 2, 1, 3]])
    with pytest.raises(InputError, match="'fig' in the place of 'hazelnut'"):
        load(source, cfg, evaluating=True)


def test_a_predictor_for_other_classes_is_replaced_or_refused(detector):
    source, original = detector
    cfg = config(FPN, FRUIT | {"MODEL.ROI_HEADS.NUM_CLASSES": 2, "MODEL.CLASS_NAMES": []})
    difference = "3 classes, not 2"
    model, (_, line) = load(source, cfg)
    assert line.startswith("Replaced the box predictor and mask predictor")
    assert difference in line
    assert same_tensors(model.roi_heads.box_head, original.roi_heads.box_head)
    assert same_tensors(model.roi_heads.mask_head.deconv, original.roi_heads.mask_head.deconv)
    assert not model.roi_heads.box_predictor.cls_score.bias.any()
    assert not model.roi_heads.mask_head.predictor.bias.any()
    with pytest.raises(InputError, match=difference):
        load(source, cfg, evaluating=True)


def test_a_classifier_for_other_classes_is_replaced(backbone):
    model, lines = load(backbone[0], config(CLASSIFIER, {"MODEL.CLASSIFIER.NUM_CLASSES": 5}))
    assert lines[1] == "Replaced the classifier: the weights predict 3 classes, not 5."
    assert not model.linear.bias.any()


def test_a_head_that_is_built_differently_starts_afresh_with_its_predictor(detector):
    source, original = detector
    cfg = config(FPN, FRUIT | {"MODEL.ROI_BOX_HEAD.NUM_CONV": 2})
    model, lines = load(source, cfg)
    assert lines[1].endswith("architecture there: box head, box predictor.")
    assert not model.roi_heads.box_predictor.cls_score.bias.any()
    assert same_tensors(model.roi_heads.mask_head, original.roi_heads.mask_head)
    with pytest.raises(InputError, match=r"no place for roi_heads\.box_head\.conv3"):
        load(source, cfg, evaluating=True)


def test_evaluation_needs_every_part(backbone):
    with pytest.raises(InputError, match="has no FPN, RPN"):
        load(backbone[0], config(FPN), evaluating=True)


def test_evaluation_may_leave_out_the_masks(detector):
    source, original = detector
    model, _ = load(source, config(FPN, FRUIT | {"MODEL.MASK_ON": False}), evaluating=True)
    assert same_tensors(model.roi_heads.box_predictor, original.roi_heads.box_predictor)


def test_evaluation_needs_the_same_eps(detector):
    with pytest.raises(InputError, match=r"Set MODEL\.GN\.EPS 1e-05"):
        load(detector[0], config(FPN, FRUIT | {"MODEL.GN.EPS": 1e-3}), evaluating=True)


def with_keypoints(names, count=None):
    return R18 | {
        "MODEL.KEYPOINT_ON": True,
        "MODEL.KEYPOINT_NAMES": names,
        "MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS": count or len(names),
        "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS": (32,),
    }


def heatmaps(model):
    features = torch.randn(2, 32, 7, 7, generator=torch.Generator().manual_seed(0))
    return model.roi_heads.keypoint_head.layers(features)


@pytest.mark.parametrize("names", [["tail", "Nose", "paw"], ["tail", "nose", "paw", "horn"]])
def test_keypoints_keep_their_heatmaps_by_name_and_new_ones_start_afresh(names, tmp_path):
    source, original = saved(tmp_path, FPN, with_keypoints(["nose", "ear", "tail"]))
    cfg = config(FPN, with_keypoints(names))
    model = build_model(cfg).eval()
    fresh = copy.deepcopy(model.roi_heads.keypoint_head.score_lowres)
    _, line = load_weights(model, read_weights(source), cfg, evaluating=False)
    assert f"know 2 of the {len(names)} keypoints by name. New keypoints: paw" in line
    torch.testing.assert_close(heatmaps(model)[:, :2], heatmaps(original)[:, [2, 0]])
    predictor = model.roi_heads.keypoint_head.score_lowres
    assert torch.equal(predictor.weight[:, 2:], fresh.weight[:, 2:])
    assert torch.equal(predictor.bias[2:], fresh.bias[2:])
    with pytest.raises(InputError, match="KEYPOINT_NAMES"):
        load(source, cfg, evaluating=True, explicit=["MODEL.KEYPOINT_NAMES"])


def test_keypoints_without_names_are_kept_only_if_there_are_as_many(tmp_path):
    source, original = saved(tmp_path, FPN, with_keypoints([], count=3))
    model, _ = load(source, config(FPN, with_keypoints(["a", "b", "c"])))
    assert torch.equal(heatmaps(model), heatmaps(original))
    model, (_, line) = load(source, config(FPN, with_keypoints(["a", "b"])))
    assert line.endswith("there: keypoint predictor.")
    head = model.roi_heads.keypoint_head
    assert same_tensors(head.conv_fcn1, original.roi_heads.keypoint_head.conv_fcn1)
    assert not head.score_lowres.bias.any()


@pytest.mark.parametrize("widths", [(32, 32), (64,)])
def test_no_keypoint_carries_over_to_a_head_that_is_built_differently(widths, tmp_path):
    source, _ = saved(tmp_path, FPN, with_keypoints(["nose", "tail"]))
    settings = with_keypoints(["tail", "nose"]) | {"MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS": widths}
    model, (_, line) = load(source, config(FPN, settings))
    assert line.endswith("there: keypoint head, keypoint predictor.")
    assert not model.roi_heads.keypoint_head.score_lowres.bias.any()


def test_keypoints_keep_their_names_in_a_head_without_convs(tmp_path):
    no_convs = {"MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS": ()}
    source, original = saved(tmp_path, FPN, with_keypoints(["nose", "tail"]) | no_convs)
    model, _ = load(source, config(FPN, with_keypoints(["tail", "nose"]) | no_convs))
    torch.testing.assert_close(heatmaps(model), heatmaps(original)[:, [1, 0]])
