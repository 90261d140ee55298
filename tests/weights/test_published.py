"""Published models, against their publishers' own code.

Each file is written by that code with random weights, and takes the real one's place in the table.
"""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from detectron2.data import MetadataCatalog
from detectron2.modeling import build_model
from detectron2.utils.file_io import Detectron2Handler
from PIL import Image
from pytorchvideo.models import hub as video_models
from torchvision.models import detection

import gn_plugins
from gn_plugins.config import default_config, flatten
from gn_plugins.engine.checkpoint import read_weights
from gn_plugins.errors import InputError
from gn_plugins.files import write_json
from gn_plugins.weights.contents import Weights
from gn_plugins.weights.published import PUBLISHED
from gn_plugins.workflows.predictor import TrainedModel
from gn_plugins.workflows.request import Request

from ..support import best_of_each_box
from .builders import CLASSIFIER, R18, config, save_ours, zoo_config
from .zoo import GN, LSJ, PANOPTIC, SLIM, SMALL, as_if_trained, as_words, write_zoo_file, zoo_model

KEYPOINTS = "COCO-Keypoints/keypoint_rcnn_R_50_FPN_3x"
# A multiple of 64 on both sides, which is not resized.
IMAGE = np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8).repeat(16, 0).repeat(16, 1)


@pytest.fixture
def gn_file(publish, tmp_path):
    return publish(GN, write_zoo_file(zoo_model(GN), tmp_path / "new"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        GN,
        "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_3x",
        LSJ,
        KEYPOINTS,
        PANOPTIC,
    ],
)
def test_a_zoo_file_gives_detectron2s_outputs(name, publish, tmp_path):
    theirs = zoo_model(name)
    if name == KEYPOINTS:
        theirs.roi_heads.box_predictor.cls_score.weight.data /= 20
    path = publish(name, write_zoo_file(theirs, tmp_path / "new"))
    with torch.no_grad():
        expected = theirs([{"image": torch.from_numpy(IMAGE).flip(2).permute(2, 0, 1)}])[0]
    in_fp32 = SLIM | {"TEST.MIXED_PRECISION": False}
    found = gn_plugins.load(path, "cpu", opts=as_words(in_fp32))(IMAGE)

    if name == PANOPTIC:
        ids, segments = expected["panoptic_seg"]
        assert {segment["isthing"] for segment in segments} == {True, False}
        assert torch.equal(found[0], ids)
        labels = [each["category_id"] + 79 * (not each["isthing"]) for each in segments]
        assert [segment["category_id"] for segment in found[1]] == labels
        return
    expected = expected["instances"]
    expected = expected[best_of_each_box(expected.pred_boxes.tensor)]
    assert len(expected) > 2
    assert torch.equal(found.pred_classes, expected.pred_classes)
    torch.testing.assert_close(found.scores, expected.scores, atol=1e-4, rtol=0)
    boxes = expected.pred_boxes.tensor
    torch.testing.assert_close(found.pred_boxes.tensor, boxes, atol=1e-2, rtol=0)
    if name == KEYPOINTS:
        torch.testing.assert_close(found.pred_keypoints, expected.pred_keypoints, atol=1e-2, rtol=0)
    else:
        assert (found.pred_masks != expected.pred_masks).sum() < 1e-4 * expected.pred_masks.sum()


def described(name):
    weights = Weights(name, {}, "")
    PUBLISHED[name].describe(weights)
    return weights


def test_the_table_has_the_publishers_addresses():
    for builder in ("maskrcnn_resnet50_fpn", "maskrcnn_resnet50_fpn_v2"):
        url = torchvision.models.get_model_weights(builder).DEFAULT.url
        assert PUBLISHED[builder].address == url
    urls = video_models.resnet.checkpoint_paths
    assert PUBLISHED["I3D_8x8_R50"].address == urls["i3d_r50"]
    assert PUBLISHED["SLOW_8x8_R50"].address == urls["slow_r50"]
    zoo = (Path(zoo_config("")).parent / "model_zoo.py").read_text()
    for name, row in PUBLISHED.items():
        if row.hash == "md5":
            file = row.address.removeprefix(f"detectron2://{name}/")
            assert f'"{name}": "{file}"' in zoo


@pytest.mark.slow
def test_each_zoo_row_has_a_config_for_as_many_classes_as_it_names():
    defaults = flatten(default_config())
    for name, row in PUBLISHED.items():
        if row.hash != "md5" or "LSJ" in name:
            continue
        weights = described(name)
        count = (defaults | weights.config)["MODEL.ROI_HEADS.NUM_CLASSES"]
        assert len(weights.class_names) == count + 53 * ("Panoptic" in name)
        assert not [key for key in weights.config if key.startswith(("SOLVER", "DATASETS"))]


def test_the_classes_are_the_publishers():
    coco = MetadataCatalog.get("coco_2017_val")
    assert described(GN).class_names == coco.thing_classes
    assert described(GN).category_ids == list(coco.thing_dataset_id_to_contiguous_id)
    keypoints = MetadataCatalog.get("keypoints_coco_2017_val").keypoint_names
    assert described(KEYPOINTS).config["MODEL.KEYPOINT_NAMES"] == list(keypoints)
    names = [re.sub("unused.*", "N/A", n) for n in described("maskrcnn_resnet50_fpn").class_names]
    assert names == detection.MaskRCNN_ResNet50_FPN_Weights.DEFAULT.meta["categories"][1:]
    actions = described("I3D_8x8_R50").class_names
    assert len(actions) == 400 and actions == sorted(actions)


@pytest.mark.slow
def test_every_name_of_a_model_predicts(gn_file, server, cli, monkeypatch):
    server.files[gn_file.name] = gn_file.read_bytes()
    monkeypatch.setattr(Detectron2Handler, "S3_DETECTRON2_PREFIX", f"{server.url}/")
    Image.fromarray(IMAGE).save("photo.png")
    printed = cli("predict", f"{GN}.yaml", "photo.png", *as_words(SLIM), "--out", "found")
    assert printed.count("CC BY-SA 3.0") == 1
    address = PUBLISHED[GN].address
    for name in (GN, f"{GN}.py", address, address.replace("detectron2:/", server.url)):
        trained = TrainedModel.open(Request(name, ["MODEL.DEVICE", "cpu"]))
        assert trained.class_names[0] == "person"
        assert trained.settings["OUTPUT_DIR"] == "output"
    assert server.downloads == 1


def test_a_users_config_of_a_zoos_name_stays_a_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("Misc").mkdir()
    Path(f"{GN}.yaml").write_text("MODEL: {WEIGHTS: mine.pth}")
    with pytest.raises(InputError, match=r"no weights file mine\.pth"):
        TrainedModel.open(Request(f"{GN}.yaml"))


def changed(path):
    """The file with one other byte, which does not keep it from being read."""
    return path.read_bytes().replace(b"Model Zoo", b"model Zoo")


@pytest.mark.slow
@pytest.mark.parametrize("how", ["name", "address", "quoted"])
def test_a_changed_download_is_refused_and_not_kept(how, gn_file, server, monkeypatch):
    monkeypatch.setattr(Detectron2Handler, "S3_DETECTRON2_PREFIX", f"{server.url}/")
    file = gn_file.name.replace("_", "%5F") if how == "quoted" else gn_file.name
    source = GN if how == "name" else f"{server.url}/mirror/{file}"
    server.files[file] = changed(gn_file)
    with pytest.raises(InputError, match="repeat the command"):
        read_weights(source)
    server.files[file] = gn_file.read_bytes()
    assert read_weights(source).class_names[0] == "person"


def test_a_link_or_a_second_download_does_not_escape_the_checksum(gn_file):
    gn_file.write_bytes(changed(gn_file))
    Path("latest.pkl").symlink_to(gn_file)
    copies = [f"{gn_file.stem} (1).pkl", f"{gn_file.name}.1"]
    for name in copies:
        Path(name).hardlink_to(gn_file)
    for name in ("latest.pkl", *copies):
        with pytest.raises(InputError, match="is not the published"):
            read_weights(name)


def test_a_record_of_ours_does_not_escape_the_checksum(gn_file):
    cfg = config(CLASSIFIER, R18)
    with pytest.raises(InputError, match="is not the published"):
        read_weights(save_ours(gn_file, cfg, build_model(cfg)))


def test_a_changed_file_is_refused_until_it_is_renamed(gn_file):
    gn_file.write_bytes(changed(gn_file))
    with pytest.raises(InputError, match=r"its md5 is \w+, and should start with \w{6}\. Delete"):
        read_weights(str(gn_file))
    assert read_weights(str(gn_file.rename("mine.pkl"))).config is None


@pytest.mark.slow
def test_the_licence_is_in_the_card_of_an_export_and_of_its_export(gn_file, cli):
    Image.fromarray(IMAGE).save("photo.png")
    options = ["--format", "hub", "--check-on", "photo.png"]
    cli("export", gn_file, *options, "--out", "first", *as_words(SLIM))
    cli("export", "first", *options, "--out", "second")
    for folder in ("first", "second"):
        assert "whose licence is CC BY-SA 3.0" in Path(folder, "README.md").read_text()


@pytest.mark.slow
def test_the_licence_is_in_the_card_of_a_run_that_started_from_it(detection_run, cli, tmp_path):
    out = tmp_path / "hub"
    cli("export", detection_run, "--format", "hub", "--out", out, "MODEL.INITIAL_WEIGHTS", GN)
    assert "whose licence is CC BY-SA 3.0" in (out / "README.md").read_text()


def torchvision_model(name, **options):
    """Returns the model that torchvision builds for the published file, and that file's tensors."""
    options |= {"weights_backbone": None, "min_size": 128, "rpn_post_nms_top_n_test": 12}
    model = as_if_trained(getattr(detection, name)(**options))
    if name.endswith("v2"):
        return model, model.state_dict()
    state = {}
    for key, tensor in model.state_dict().items():  # The names of the time of its release.
        key = re.sub(r"(_blocks\.\d)\.0|(head\.conv)\.0\.0", r"\1\2", key)
        key = re.sub(r"(?<=mask_head\.)(\d)\.0", lambda old: f"mask_fcn{int(old[1]) + 1}", key)
        if "num_batches" not in key:
            state[key] = tensor
    return model, state


def require_torchvisions_outputs(found, model):
    with torch.no_grad():
        expected = model([torch.from_numpy(IMAGE).permute(2, 0, 1) / 255])[0]
    kept = best_of_each_box(expected["boxes"])
    expected = {name: values[kept] for name, values in expected.items()}
    assert len(found) > 2
    assert torch.equal(found.pred_classes + 1, expected["labels"])
    torch.testing.assert_close(found.scores, expected["scores"], atol=1e-4, rtol=0)
    torch.testing.assert_close(found.pred_boxes.tensor, expected["boxes"], atol=1e-2, rtol=0)
    return expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["maskrcnn_resnet50_fpn", "maskrcnn_resnet50_fpn_v2"])
def test_a_torchvision_file_gives_torchvisions_outputs(name, publish, tmp_path):
    theirs, state = torchvision_model(name, box_detections_per_img=8)
    if not name.endswith("v2"):
        # As torchvision sets it for this file. With so small a variance, it matters.
        stem = theirs.backbone.body
        stem.conv1.weight.data /= 100
        stem.bn1.running_mean /= 100
        stem.bn1.running_var /= 100**2
        for layer in theirs.modules():
            layer.eps = 1e-30
    torch.save(state, tmp_path / "new")
    path = publish(name, tmp_path / "new")
    ours = gn_plugins.load(path, "cpu", opts=[*as_words(SMALL), "TEST.DETECTIONS_PER_IMAGE", 8])
    heads = (ours.model.roi_heads.mask_head.predictor, theirs.roi_heads.mask_predictor)
    logits = []
    for head in heads:
        head.register_forward_hook(lambda _, __, output: logits.append(output))
    require_torchvisions_outputs(ours(IMAGE), theirs)
    torch.testing.assert_close(logits[0], logits[1][:, 1:], atol=1e-3, rtol=0)
    assert list(range(1, 91)) == ours.cfg.MODEL.CATEGORY_IDS


@pytest.mark.slow
def test_a_users_own_torchvision_detector_runs_with_unnamed_classes(tmp_path):
    theirs, _ = torchvision_model("fasterrcnn_resnet50_fpn", num_classes=3)
    torch.save(theirs.state_dict(), tmp_path / "mine.pth")
    ours = gn_plugins.load(tmp_path / "mine.pth", "cpu", opts=as_words(SMALL))
    require_torchvisions_outputs(ours(IMAGE), theirs)
    assert ours.class_names == ["0", "1"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "builder"), [("I3D_8x8_R50", "i3d_r50"), ("SLOW_8x8_R50", "slow_r50")]
)
def test_a_pytorchvideo_file_gives_pytorchvideos_outputs(
    name,
    builder,
    publish,
    server,
    tmp_path,
    monkeypatch,
):
    theirs = as_if_trained(getattr(video_models, builder)(stem_dim_out=8))
    torch.save({"model_state": theirs.state_dict()}, tmp_path / "new")
    path = publish(name, tmp_path / "new")
    server.files[path.name] = path.read_bytes()
    monkeypatch.setitem(
        PUBLISHED, name, replace(PUBLISHED[name], address=f"{server.url}/{path.name}")
    )
    slim = {"STEM_OUT_CHANNELS": 8, "WIDTH_PER_GROUP": 8, "RES2_OUT_CHANNELS": 32}
    options = {f"MODEL.RESNETS.{key}": value for key, value in slim.items()}
    options |= {"INPUT.MIN_SIZE_TEST": 224, "TEST.NUM_CLIPS": 1, "TEST.NUM_CROPS": 1}
    ours = gn_plugins.load(name, "cpu", opts=as_words(options))

    video = np.random.default_rng(0).integers(0, 256, (57, 14, 14, 3), np.uint8)
    video = video.repeat(16, 1).repeat(16, 2)
    clip = (torch.from_numpy(video[::8]).permute(3, 0, 1, 2) / 255 - 0.45) / 0.225
    with torch.no_grad():
        expected = theirs(clip[None])[0].softmax(0)
    assert expected.max() > 3 * expected.median()
    torch.testing.assert_close(ours(video), expected, atol=0, rtol=1e-3)
    assert ours.class_names[5] == "archery"


def transformers_name(name):
    """Returns transformers' name for a tensor of torchvision's ResNet."""
    name = re.sub(
        r"^layer(\d)", lambda old: f"resnet.encoder.stages.{int(old[1]) - 1}.layers", name
    )
    name = re.sub(r"^(conv|bn)1", r"resnet.embedder.embedder.\1", name)
    name = re.sub(r"(conv|bn)(\d)", lambda old: f"layer.{int(old[2]) - 1}.{old[1]}", name)
    name = name.replace("downsample.0", "shortcut.conv").replace("downsample.1", "shortcut.bn")
    name = name.replace(".conv.", ".convolution.").replace(".bn.", ".normalization.")
    return name.replace("fc.", "classifier.1.")


@pytest.mark.slow
def test_a_transformers_resnet_and_detrs_are_read_as_the_same_resnet(tmp_path):
    state = as_if_trained(
        torchvision.models.resnet50(width_per_group=4, num_classes=3)
    ).state_dict()
    torch.save(state, tmp_path / "plain.pth")
    expected = read_weights(str(tmp_path / "plain.pth"))
    config = {"id2label": {"0": "crane", "1": "tench", "2": "crane"}}
    write_json(tmp_path / "config.json", config)
    path = tmp_path / "model.safetensors"

    safetensors.torch.save_file({transformers_name(k): v for k, v in state.items()}, path)
    weights = read_weights(str(tmp_path))
    torch.testing.assert_close(weights.tensors, expected.tensors)
    assert weights.settings == expected.settings
    assert weights.class_names == ["crane", "tench", "crane (2)"]

    write_json(tmp_path / "config.json", config | {"hidden_act": "gelu"})
    with pytest.raises(InputError, match="with its own hidden_act"):
        read_weights(str(tmp_path))
    write_json(tmp_path / "config.json", {})
    with pytest.raises(InputError, match=r"own config\.json"):
        read_weights(str(tmp_path))

    detr = {f"model.backbone.conv_encoder.model.{k}": v for k, v in state.items() if "fc" not in k}
    safetensors.torch.save_file(detr | {"class_labels_classifier.bias": torch.ones(92)}, path)
    backbone = {name: x for name, x in expected.tensors.items() if "linear" not in name}
    torch.testing.assert_close(read_weights(str(tmp_path)).tensors, backbone)
