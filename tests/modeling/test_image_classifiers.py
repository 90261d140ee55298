import pytest
import torch
import torchvision
from detectron2.modeling import build_model
from detectron2.solver import build_optimizer

from gn_plugins.errors import InputError
from gn_plugins.modeling.norms import has_batch_statistics

from ..classifiers import VGG, with_norm
from ..support import config, validate

NORMS = ["GN", "LN", "IN", "BN", "BR", "WN", ""]
RESNET_50, VGG_16 = "imagenet/resnet_50_gn.yaml", "imagenet/vgg_16_gn.yaml"
FPN, C4 = "coco/mask_rcnn_R_50_FPN_gn_2x.yaml", "coco/mask_rcnn_R_50_C4_gn_2x.yaml"
I3D = "kinetics/i3d_R_50_gn_32x2.yaml"
WS = "MODEL.WEIGHT_STANDARDIZATION True"


def vgg(norm, *options):
    groups = ["MODEL.GN.NUM_GROUPS", "2"] if norm == "GN" else []
    torch.manual_seed(0)
    return build_model(config(*VGG, "MODEL.VGG.NORM", norm, *groups, *options))


def samples(count, side=40):
    images = torch.randint(256, (count, 3, side, side), generator=torch.Generator().manual_seed(0))
    return [
        {"image": image, "label": index % 3, "seed": 10 * index}
        for index, image in enumerate(images)
    ]


@pytest.mark.parametrize("norm", ["BN", ""])
def test_vgg_equals_torchvisions(norm):
    with torch.device("meta"):
        theirs = (torchvision.models.vgg16_bn if norm else torchvision.models.vgg16)()
        full = build_model(config(VGG_16, "MODEL.VGG.NORM", norm, "MODEL.DEVICE", "meta"))
    shapes = [[p.shape for p in model.parameters() if p.dim() > 1] for model in (full, theirs)]
    assert shapes[0] == shapes[1]

    # Its layers, in its order, with a slim model's tensors.
    model = vgg(norm, "INPUT.CROP_SIZE", "64").eval()
    convs = iter(conv for name, conv in model.backbone.named_children() if name.startswith("conv"))
    for index, layer in enumerate(theirs.features):
        if isinstance(layer, torch.nn.Conv2d):
            conv = next(convs)
            layer.weight, layer.bias = conv.weight, conv.bias
        elif isinstance(layer, torch.nn.BatchNorm2d):
            theirs.features[index] = conv.norm
    theirs.avgpool = torch.nn.Identity()
    for index, fc in zip(
        (0, 3, 6), (model.backbone.fc6, model.backbone.fc7, model.linear), strict=True
    ):
        theirs.classifier[index] = fc
    x = torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(model.logits(x)[:, 0], theirs.eval()(x), rtol=1e-4, atol=1e-7)


def test_vggs_fc6_and_fc7_start_as_in_the_recipe_at_its_sizes():
    wide_fc6 = vgg("", "MODEL.VGG.WIDTH", "64", "INPUT.CROP_SIZE", "224").backbone
    assert wide_fc6.fc6.weight.std().item() == pytest.approx(0.001, rel=0.02)
    assert wide_fc6.conv1_1.weight.std().item() == pytest.approx((2 / 27) ** 0.5, rel=0.1)
    assert vgg("", "MODEL.VGG.FC_DIM", "4096").backbone.fc7.weight.std().item() == pytest.approx(
        0.001, rel=0.02
    )


def test_vggs_dropout_follows_the_sample_and_not_the_batch():
    backbone, x = vgg("GN").backbone, torch.randn(1, 3, 40, 40).expand(3, -1, -1, -1)
    together = backbone(x, [1, 2, 1])["fc7"]
    torch.testing.assert_close(together[2], together[0])
    torch.testing.assert_close(backbone(x[:1], [2])["fc7"][0], together[1])
    assert not torch.allclose(together[0], together[1])
    with pytest.raises(InputError, match="takes 40x40 crops, not 64x64"):
        backbone(torch.zeros(1, 3, 64, 64))


def test_vggs_first_stages_freeze():
    backbone = vgg("BR", "MODEL.BACKBONE.FREEZE_AT", "2").backbone
    assert not any(p.requires_grad for p in backbone.conv2_2.parameters())
    assert not has_batch_statistics(backbone.conv2_2)
    assert backbone.conv3_1.weight.requires_grad


@pytest.mark.parametrize("norm", NORMS)
def test_vgg_trains_from_32_pixels_with_each_norm(norm):
    model = vgg(norm, "INPUT.CROP_SIZE", "32", "MODEL.VGG.WIDTH", "4")
    model(samples(4, 32))["loss_cls"].backward()
    assert all(0 < p.grad.abs().max() < float("inf") for p in model.parameters())
    assert has_batch_statistics(model) == (norm in ("BN", "BR"))


@pytest.mark.parametrize("norm", NORMS[1:-1])
def test_last_gammas_start_at_zero_and_all_decay_as_norms(norm):
    cfg = config(*with_norm(norm), "SOLVER.WEIGHT_DECAY_NORM", "0.25")
    model = build_model(cfg)
    groups = build_optimizer(cfg, model).param_groups
    decay = {p: group["weight_decay"] for group in groups for p in group["params"]}
    for name, p in model.named_parameters():
        assert (decay[p] == 0.25) == (".norm." in name)
        if name.endswith("norm.weight"):
            assert p.any() != name.endswith("conv2.norm.weight")


@pytest.mark.parametrize("norm", ["BN", "BR"])
def test_sub_batches_equal_separate_devices(norm):
    gradients = []
    for options, size in (([], 2), (["MODEL.BN.BATCH", "2"], 6)):
        torch.manual_seed(0)
        model = build_model(
            config(*with_norm(norm), *options, "MODEL.RESNETS.ZERO_LAST_GAMMA", "False")
        ).double()
        for layer in model.modules():
            layer.momentum = 0.0  # Separate devices do not see each other's updates within a step.
        for start in range(0, 6, size):
            (model(samples(6)[start : start + size])["loss_cls"] * size).backward()
        gradients.append([p.grad for p in model.parameters()])
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        (RESNET_50, "MODEL.BN.BATCH 2", "MODEL.BN.BATCH would be ignored"),
        (
            RESNET_50,
            "MODEL.RESNETS.NORM SyncBN MODEL.BN.BATCH 2",
            "MODEL.BN.BATCH would be ignored",
        ),
        (
            RESNET_50,
            "MODEL.RESNETS.NORM BN MODEL.BN.RENORM_R_MAX 3",
            "RENORM_R_MAX would be ignored",
        ),
        (C4, "MODEL.RESNETS.NORM BN MODEL.BN.BATCH 2", "normalises RoIs"),
        (RESNET_50, "MODEL.VGG.NORM BN", "MODEL.VGG.NORM would be ignored"),
        (RESNET_50, "MODEL.VGG.WIDTH 8", "MODEL.VGG.WIDTH would be ignored"),
        (VGG_16, "MODEL.RESNETS.NORM BN", "Set MODEL.VGG.NORM instead"),
        (VGG_16, "MODEL.VGG.NORM gn", "MODEL.VGG.NORM is 'gn'"),
        (VGG_16, "MODEL.VGG.NORM BN MODEL.GN.NUM_GROUPS 8", "NUM_GROUPS would be ignored"),
        (VGG_16, f"MODEL.VGG.NORM '' {WS}", "MODEL.VGG.NORM is empty"),
        (VGG_16, "MODEL.VGG.WIDTH 8", "In the VGG, 8 channels"),
        (FPN, "MODEL.BACKBONE.NAME build_vgg_backbone", "needs MODEL.META_ARCHITECTURE Classifier"),
        (RESNET_50, f"MODEL.RESNETS.NORM WN {WS}", "not both"),
        (I3D, WS, "ignored by build_i3d_backbone"),
        (I3D, "MODEL.RESNETS.NORM WN", "I3D takes one of"),
        (
            FPN,
            f"MODEL.ROI_BOX_HEAD.NAME FastRCNNConvFCHead {WS}",
            "Set MODEL.ROI_BOX_HEAD.NAME GNConvFCHead",
        ),
        (FPN, f"MODEL.RESNETS.DEFORM_ON_PER_STAGE [False,True,True,True] {WS}", "supports neither"),
        *(
            (RESNET_50, f"MODEL.BACKBONE.NAME build_resnet_backbone {setting}", "does not support")
            for setting in (
                WS,
                "MODEL.RESNETS.NORM BR",
                "MODEL.RESNETS.NORM WN",
                "MODEL.RESNETS.NORM BN MODEL.BN.BATCH 2",
            )
        ),
    ],
)
def test_a_setting_that_would_not_be_followed_is_refused(name, options, message):
    cfg = config(name, *options.split(), "MODEL.DEVICE", "meta")
    with pytest.raises(InputError, match=message), torch.device("meta"):
        validate(cfg)
        build_model(cfg)
