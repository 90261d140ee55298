import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.modeling import build_model
from PIL import Image
from torchvision.models.resnet import BasicBlock, ResNet

from gn_plugins.cli import main

from ..easy_data import shapeset_example
from ..support import COMMON, ZOO, config, results

SMALL = ["INPUT.CROP_SIZE", "64", "INPUT.MIN_SIZE_TEST", "64"]
R18 = ["MODEL.RESNETS.DEPTH", "18", "MODEL.RESNETS.RES2_OUT_CHANNELS", "64"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds photos, a torchvision BN ResNet-18, and its conversion."""
    folder = tmp_path_factory.mktemp("convert")
    (folder / "photos").mkdir()
    for index in range(12):
        Image.fromarray(shapeset_example(0, index)[0]).save(folder / f"photos/{index}.png")
    torch.manual_seed(0)
    torch.save(ResNet(BasicBlock, [2, 2, 2, 2], num_classes=5).state_dict(), folder / "bn.pth")
    paths = [str(folder / "bn.pth")]
    paths += ["--calibrate", str(folder / "photos"), "--out", str(folder / "gn.pth")]
    assert main(["convert", *paths, *SMALL, "--min-agreement", "0"]) == 0
    return folder


@pytest.mark.slow
def test_stock_detectron2_loads_the_whole_backbone(folder):
    model = build_model(config(ZOO / "Misc/mask_rcnn_R_50_FPN_3x_gn.yaml", *R18))
    DetectionCheckpointer(model).load(str(folder / "gn.pth"))
    converted = {
        k: v
        for k, v in torch.load(folder / "gn.pth")["model"].items()
        if not k.startswith("linear")
    }
    torch.testing.assert_close(
        dict(model.backbone.bottom_up.state_dict()), converted, rtol=0, atol=0
    )


@pytest.mark.slow
def test_eval_scores_it(cli, folder, tmp_path):
    (folder / "list.txt").write_text(
        "".join(f"photos/{index}.png {index % 3}\n" for index in range(12))
    )
    data = ["--weights", folder / "gn.pth", "--val", folder / "list.txt", "--out", tmp_path]
    cli("eval", "imagenet/resnet_50_gn.yaml", *data, *R18, *SMALL, *COMMON)
    assert results(tmp_path)["classification"]["top5"] == 100


@pytest.mark.slow
def test_a_detector_starts_from_it_with_its_preprocessing(cli, folder, scenes, tmp_path):
    command = ["train", "quick/mask_rcnn_R_50_gn_finetune.yaml"]
    command += ["--train", scenes, "--out", tmp_path, *R18, *COMMON]
    command += ["SOLVER.MAX_ITER", "1", "INPUT.MIN_SIZE_TRAIN", "(64, 64)", "--weights"]
    assert "needs INPUT.FORMAT RGB" in cli(
        *command, folder / "gn.pth", "INPUT.FORMAT", "BGR", status=1
    )
    cli(*command, folder / "gn.pth")
    assert config(tmp_path / "config.yaml").INPUT.FORMAT == "RGB"
    cli(*command, folder / "gn.pth", "--resume", "SOLVER.MAX_ITER", "2")
    frozen = torch.load(tmp_path / "model_final.pth")["model"][
        "backbone.bottom_up.res2.1.conv2.norm.weight"
    ]
    assert torch.equal(frozen, torch.load(folder / "gn.pth")["model"]["res2.1.conv2.norm.weight"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "photos", "out", "options", "message"),
    [
        ("bn.pth", "photos", "bn.pth", [], "already exists"),
        ("bn.pth", "photos", "new.pkl", [], "end in .pth"),
        ("bn.pth", "absent", "new.pth", [], "no file or folder"),
        ("gn.pth", "photos", "new.pth", [], "no BN to convert"),
        ("bn.pth", "photos", "new.pth", ["MODEL.GN.NUM_GROUPS", "48"], "do not divide"),
    ],
)
def test_mistakes_are_refused_before_the_work(source, photos, out, options, message, cli, folder):
    paths = [folder / source, "--calibrate", folder / photos, "--out", folder / out]
    assert message in cli("convert", *paths, *options, status=1)


@pytest.mark.slow
def test_a_detector_that_does_not_say_how_its_input_was_prepared_is_not_guessed_at(
    cli, folder, tmp_path
):
    detector = build_model(config(ZOO / "COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml", *R18))
    torch.save({"model": detector.state_dict()}, tmp_path / "model.pth")
    command = ["convert", tmp_path / "model.pth"]
    command += ["--calibrate", folder / "photos", "--out", tmp_path / "gn.pth"]
    remedy = cli(*command, *SMALL, status=1).partition("they are: ")[2].split()
    cli(*command, *SMALL, *remedy, "--min-agreement", 0)
    settings = torch.load(tmp_path / "gn.pth")["gn_plugins"]["settings"]
    assert (settings["INPUT.FORMAT"], settings["MODEL.PIXEL_STD"]) == ("BGR", [1, 1, 1])
