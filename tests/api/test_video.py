"""The I3D, GN and the test protocol in a user's own video code."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from pytorchvideo.models.csn import create_csn
from pytorchvideo.models.r2plus1d import create_r2plus1d
from pytorchvideo.models.resnet import create_resnet
from pytorchvideo.models.slowfast import create_slowfast
from pytorchvideo.models.x3d import create_x3d
from torch import nn
from torchvision.models import resnet50

import gn_plugins
from gn_plugins.data.video.clips import write_video
from gn_plugins.errors import InputError
from gn_plugins.layers import GroupNorm, video_norm
from gn_plugins.layers.i3d import inflate

from ..support import ROOT, VIDEO_MODEL, finish, results, start


def test_the_default_is_the_papers_network():
    with torch.device("meta"):
        model = gn_plugins.i3d_resnet()
        assert model(torch.empty(2, 3, 32, 224, 224)).shape == (2, 400)
    assert sum(p.numel() for p in model.parameters()) == 28_043_472
    assert {layer.num_groups for layer in model.modules() if isinstance(layer, GroupNorm)} == {32}
    assert "blocks.6.proj.weight" in model.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        ["MODEL.GN.NUM_GROUPS", 2, "MODEL.GN.EPS", 0.1],
        ["INPUT.FORMAT", "BGR", "MODEL.PIXEL_MEAN", "90,110,130", "MODEL.PIXEL_STD", "30,50,70"],
        ["MODEL.RESNETS.NORM", "WideGN", "MODEL.GN.NUM_GROUPS", 32],
        ["MODEL.RESNETS.NORM", "BN", "MODEL.GN.NUM_GROUPS", 32, "MODEL.I3D.SLOW", True],
        ["MODEL.RESNETS.STRIDE_IN_1X1", True, "MODEL.I3D.STEM_TIME_STRIDE", 1],
    ],
)
def test_a_run_gives_the_probabilities_that_the_command_does(cli, motions, tmp_path, options):
    cli(
        "train", *VIDEO_MODEL, "--train", motions, "--out", tmp_path, "SOLVER.MAX_ITER", 6, *options
    )
    video = tmp_path / "colours.mp4"
    noise = np.random.default_rng(0).integers(256, size=(20, 6, 9, 3), dtype=np.uint8)
    write_video(video, noise.repeat(8, axis=1).repeat(8, axis=2))
    run = gn_plugins.load(tmp_path)
    model = gn_plugins.i3d_resnet(norm="BN" if "BN" in options else "GN", weights=tmp_path).eval()
    assert model.class_names == run.class_names
    expected = run(video)
    assert expected.std() > 1e-4
    found = gn_plugins.classify_video(model, video)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)


def test_other_classes_get_a_new_classifier_on_the_trained_body(video_run):
    trained = gn_plugins.i3d_resnet(weights=video_run)
    model = gn_plugins.i3d_resnet(num_classes=7, weights=video_run / "model_final.pth")
    assert (model.blocks[6].proj.out_features, model.class_names) == (7, [])
    assert torch.equal(model.blocks[0].conv.weight, trained.blocks[0].conv.weight)


def test_weights_that_do_not_fit_are_refused(video_run, tmp_path):
    with pytest.raises(InputError, match="does not fit an I3D of this depth"):
        gn_plugins.i3d_resnet(depth=101, weights=video_run)
    with pytest.raises(InputError, match='give norm="GN"'):
        gn_plugins.i3d_resnet(norm="BN", weights=video_run)
    torch.save(gn_plugins.i3d_resnet(weights=video_run).state_dict(), tmp_path / "bare.pth")
    with pytest.raises(InputError, match="load_state_dict"):
        gn_plugins.i3d_resnet(weights=tmp_path / "bare.pth")


@pytest.mark.slow
def test_an_inflated_resnet_sees_a_still_clip_as_torchvision_sees_its_frame(tmp_path):
    resnet = resnet50().eval()
    torch.save(resnet.state_dict(), tmp_path / "resnet.pth")
    with pytest.raises(InputError, match='give norm="BN"'):
        gn_plugins.i3d_resnet(weights=tmp_path / "resnet.pth")
    model = gn_plugins.i3d_resnet(50, 5, "BN", tmp_path / "resnet.pth", motion_gain=2).eval()
    assert model.pixel_mean == [123.675, 116.28, 103.53]
    frame = torch.randn(1, 3, 33, 33)
    clip = torch.stack([frame] * 17, dim=2)
    with torch.no_grad():
        stem = model.blocks[0]
        expected = resnet.bn1(resnet.conv1(frame))
        torch.testing.assert_close(stem.norm(stem.conv(clip))[:, :, 4], expected, atol=1e-4, rtol=0)
        maps = torch.randn(1, 256, 5, 5)
        found = model.blocks[3](torch.stack([maps] * 2, dim=2))
        torch.testing.assert_close(found[:, :, 0], resnet.layer2(maps), atol=1e-3, rtol=1e-4)


def test_a_motion_gain_adds_the_differences_from_both_neighbours():
    kernel, clip = torch.rand(4, 3, 3, 3).double(), torch.rand(1, 3, 5, 8, 8).double()
    _, before, frame, after, _ = clip.unbind(2)
    expected = torch.conv2d(frame + 3 * (frame - before) + 3 * (frame - after), kernel)
    found = torch.conv3d(clip, inflate(kernel, 5, 3).double())[:, :, 0]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_neither_needs_detectron2(video_run, motions):
    code = f"""
import sys
sys.modules.update(dict.fromkeys(["detectron2", "pycocotools"]))
import torch, gn_plugins
model = torch.hub.load({str(ROOT)!r}, "i3d_resnet", source="local", weights=sys.argv[1]).eval()
print(gn_plugins.classify_video(model, sys.argv[2]).tolist())
"""
    video = next(motions.glob("*/*.mp4"))
    out, _ = finish(start(video_run, video, launcher=["-c", code]))
    assert json.loads(out) == pytest.approx(gn_plugins.load(video_run)(video).tolist(), abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "build", [create_resnet, create_slowfast, create_x3d, create_r2plus1d, create_csn]
)
def test_pytorchvideos_builders_take_the_norm_and_keep_no_bn(build):
    with torch.device("meta"):
        model = build(norm=video_norm())
        slow = torch.empty(2, 3, 8, 224, 224)
        clips = {
            create_slowfast: [slow, torch.empty(2, 3, 32, 224, 224)],
            create_x3d: torch.empty(2, 3, 13, 160, 160),
            create_r2plus1d: torch.empty(2, 3, 16, 224, 224),
        }
        assert model(clips.get(build, slow)).shape == (2, 400)
    assert not any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in model.modules())


@pytest.mark.parametrize(("width", "groups"), [(64, 32), (54, 27), (24, 24), (432, 27), (37, 1)])
def test_a_width_gets_the_most_groups_that_divide_it(width, groups):
    layer = video_norm()(num_features=width, eps=1e-3, momentum=0.1)
    x = torch.randn(2, width, 3, 4, 5)
    torch.testing.assert_close(layer(x), nn.functional.group_norm(x, groups, eps=1e-3))


class Brightness(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor([0.0, 1.0]))
        self.activation = activation

    def forward(self, clips):
        return self.activation(clips.mean(dim=(1, 2, 3, 4))[:, None] * self.scale)


@pytest.mark.parametrize("activation", [nn.Identity(), nn.Softmax(dim=1)])
def test_the_protocol_is_the_mean_softmax_of_evenly_spread_clips(tmp_path, activation):
    grey = 10 + 5 * np.arange(43, dtype=np.uint8)
    write_video(tmp_path / "ramp.mp4", np.tile(grey[:, None, None, None], (1, 16, 16, 3)))
    clips = [grey[first : first + 16 : 2] for first in range(0, 28, 3)]
    expected = np.mean([1 / (1 + math.exp((0.45 - own.mean() / 255) / 0.225)) for own in clips])
    model = Brightness(activation)
    with pytest.raises(InputError, match=r"model\.eval"):
        gn_plugins.classify_video(model, tmp_path / "ramp.mp4")
    found = gn_plugins.classify_video(model.eval(), tmp_path / "ramp.mp4", frames=8, short_side=16)
    assert found.tolist() == pytest.approx([1 - expected, expected], abs=0.005)


def test_the_named_config_decides_the_protocol_and_the_results_record_it(
    cli, video_run, motions, tmp_path
):
    own = {"frames": 8, "stride": 2, "fps": None, "clips": 2, "crops": 3}
    assert results(video_run)["protocol"] == own
    slim = ["MODEL.RESNETS.STEM_OUT_CHANNELS", 4, "MODEL.GN.NUM_GROUPS", 1]
    slim += ["INPUT.MIN_SIZE_TEST", 32, "DATALOADER.NUM_WORKERS", 0]
    config = "kinetics/i3d_R_50_gn_64x1.yaml"
    out = cli("eval", config, "--weights", video_run, "--val", motions, "--out", tmp_path, *slim)
    paper = {"frames": 64, "stride": 1, "fps": None, "clips": 10, "crops": 1}
    assert results(tmp_path)["protocol"] == paper
    assert "protocol 64 1 - 10 1" in " ".join(out.split())


def test_a_model_that_is_no_better_than_one_answer_says_so(cli, video_run, motions, tmp_path):
    for name in ("up", "down"):
        shutil.copytree(motions / "up", tmp_path / "same" / name)
    out = cli("eval", video_run, "--val", tmp_path / "same", "--out", tmp_path / "scores")
    assert "no better than always answering the most frequent class" in out
    assert results(tmp_path / "scores")["most_frequent_class"] == 50
