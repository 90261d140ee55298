from functools import partial

import pytest
import torch
from detectron2.modeling import build_model
from pytorchvideo.models.resnet import create_resnet
from pytorchvideo.models.stem import create_res_basic_stem
from torch import nn

from gn_plugins.errors import InputError

from ..support import VIDEO_MODEL, config

PAPER = "kinetics/i3d_R_50_gn_32x2.yaml"


@pytest.mark.parametrize("frames", [32, 64])
def test_the_papers_size_and_shapes(frames):
    with torch.device("meta"):
        model = build_model(config(PAPER, "MODEL.DEVICE", "meta"))
        features = model.backbone(torch.empty(1, 3, frames, 224, 224))
    assert sum(p.numel() for p in model.parameters()) == 28_043_472
    assert features["res5"].shape == (1, 2048, frames // 8, 7, 7)


def plain_network(head_activation=None):
    temporal, pointwise = (3, 1, 1), (1, 1, 1)
    return create_resnet(
        model_num_class=400,
        norm=lambda num_features, eps, momentum: nn.GroupNorm(4, num_features, eps),
        stem=lambda pool_padding, **rest: create_res_basic_stem(pool_padding=(0, 0, 0), **rest),
        stem_dim_out=8,
        stem_conv_kernel_size=(5, 7, 7),
        stem_conv_stride=(2, 2, 2),
        stem_pool_kernel_size=(2, 3, 3),
        stem_pool_stride=(2, 2, 2),
        stage1_pool=nn.MaxPool3d,
        stage_conv_a_kernel_size=(
            temporal,
            [temporal, pointwise],
            [temporal, pointwise],
            [pointwise, temporal],
        ),
        head_pool_kernel_size=(2, 2, 2),
        head_activation=head_activation,
    ).eval()


def test_logits_and_sliding_softmax_equal_a_plain_pytorchvideo_network():
    torch.manual_seed(0)
    slim = ["MODEL.RESNETS.STEM_OUT_CHANNELS", "8"]
    slim += ["MODEL.GN.NUM_GROUPS", "4", "INPUT.CROP_SIZE", "64"]
    model = build_model(config(PAPER, *slim)).eval()
    for parameter in model.parameters():
        if parameter.dim() < 3:
            nn.init.normal_(parameter, 0.1, 0.3)
    state = model.backbone.state_dict() | {
        f"blocks.6.proj.{k}": v for k, v in model.linear.state_dict().items()
    }
    plain, sliding = plain_network(), plain_network(partial(nn.Softmax, dim=1))
    plain.load_state_dict(state)
    sliding.load_state_dict(state)

    clips = torch.randint(256, (2, 3, 16, 64, 130), dtype=torch.uint8)
    x = (clips - 114.75) / 57.375
    with torch.no_grad():
        torch.testing.assert_close(
            model.logits(x[..., :64])[:, 0], plain(x[..., :64]), rtol=1e-4, atol=1e-4
        )
        torch.testing.assert_close(
            model([{"image": clip} for clip in clips]), sliding(x), rtol=1e-3, atol=1e-6
        )


@pytest.mark.parametrize("norm", ["GN", "BN", "FrozenBN", "LN", "IN"])
def test_every_norm_starts_its_blocks_at_zero_and_trains(norm):
    groups = "1" if norm == "GN" else "32"
    model = build_model(
        config(*VIDEO_MODEL, "MODEL.GN.NUM_GROUPS", groups, "MODEL.RESNETS.NORM", norm)
    )
    gammas = {
        name: value
        for name, value in model.state_dict().items()
        if "norm" in name and "weight" in name
    }
    assert sum("norm_c" in name for name in gammas) == 16
    assert all((value == ("norm_c" not in name)).all() for name, value in gammas.items())
    samples = [{"image": torch.randint(256, (3, 16, 48, 48)), "label": label} for label in (0, 1)]
    model(samples)["loss_cls"].backward()
    assert model.backbone.blocks[0].conv.weight.grad.abs().sum() > 0


def test_r101_has_23_blocks_in_res4():
    assert (
        len(
            build_model(config(*VIDEO_MODEL, "MODEL.RESNETS.DEPTH", "101"))
            .backbone.blocks[4]
            .res_blocks
        )
        == 23
    )


def test_channels_that_do_not_divide_name_their_part():
    with pytest.raises(InputError, match=r"In the I3D, 4 channels .* MODEL\.GN\.NUM_GROUPS"):
        build_model(config(*VIDEO_MODEL, "MODEL.GN.NUM_GROUPS", "3"))
