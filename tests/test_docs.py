"""Runs the examples of the README and of the job pages, on small data and for a few steps."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

from .easy_data import COLOURS, write_ramps, write_tiles
from .support import DETECTOR, ROOT, finish, start

# Pages that share a folder and a process, and some of the files that they must write.
SESSIONS = {
    "README.md python.md pretrain.md gpus.md": [
        *("output/coco/model_final.pth", "output/kinetics/results.json", "output/model_final.pth"),
        *("output/onnx/model.onnx", "output/report.html", "output/first/results.json"),
        *("output/detector/model_final.pth", "output/layer_norm/results.json"),
        "output/two/results.json",
    ],
    "train.md improve.md deploy.md monitors.md detectron2.md": [
        *("output/week2/coco_labels", "output/better/results.json", "output/weeks.html"),
        *("sheet.png", "output/bright/results.json"),
        *("output/video/drive_pred.mp4", "output/new/yolo_labels"),
        *("output/compare.html", "exported_d2/gn_model.py", "output/lazy_pictures/photo_pred.png"),
    ],
    "convert.md papers.md": [
        *("output/tuned/results.json", "output/converted/model_final.pth", "gn_model.safetensors"),
        *("output/batch-size/plot.png", "output/kinetics/results.json"),
        "output/tanh_n/monitor.json",
    ],
    "video.md": ["output/clip/drive_pred.png", "output/k400/results.json"],
    "extending.md": [
        *("output/plain/results.json", "output/timm_pictures/photo_pred.png"),
        *("output/pets/model_final.pth", "output/rough/model_best.pth"),
    ],
}
OPTIONAL_PACKAGES = {
    "README.md": ["onnx", "onnxruntime"],
    "deploy.md": ["onnx", "onnxruntime", "supervision"],
    "extending.md": ["timm"],
    "video.md": ["lightning"],
}
# What would take long or need a download.
REPLACED = {
    " --minutes 15": "",
    " --epochs 50": "",
    "--seeds 2": "--seeds 1 --jobs 1",
    "MAX_ITER 2000": "MAX_ITER 20",
    "MAX_ITER 600": "MAX_ITER 150 MODEL.MLP.WIDTH 16",
    "hf://timm/resnet50.tv_in1k": "output/bn_run",
    # test_own_trainer.py loads such weights.
    '"hf://timm/resnet50_gn.a1h_in1k"': '""',
    'weights = ""': "weights = None",
    "max_steps=1000": "max_steps=1",
    "RandomCrop(224)(v2.Resize(256)": "RandomCrop(64)(v2.Resize(64)",
    '"drive.mp4")': '"drive.mp4", clips=1, short_side=64)',
    "trainer = gn_plugins.Trainer(cfg)": "trainer = gn_plugins.Trainer(one_step(cfg))",
}
_SMALL = {
    "INPUT.MIN_SIZE_TRAIN": "64,64",
    "INPUT.MIN_SIZE_TEST": 64,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 20,
}
_ONE_STEP = {
    "SOLVER.MAX_ITER": 1,
    "SOLVER.IMS_PER_BATCH": 1,
    "MODEL.BACKBONE.FREEZE_AT": 0,
    "--weights": "",
}
_FEW_ROIS = {"MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 4, "TEST.DETECTIONS_PER_IMAGE": 2}
# Added to each command that begins with the pattern, unless it has the key already.
ADDED = {
    "train --train": _SMALL | {"SOLVER.MAX_ITER": 30, "--weights": ""},
    "train (quick/mask|output/)": _SMALL | {"SOLVER.MAX_ITER": 4},
    "train quick/resnet": {"SOLVER.MAX_ITER": 2, "SOLVER.IMS_PER_BATCH": 4},
    "train (coco/|my_config)": _SMALL | _ONE_STEP | _FEW_ROIS | {"--train": "train.json"},
    "train kinetics/": _ONE_STEP
    | {
        "INPUT.MIN_SIZE_TRAIN": "32,32",
        "INPUT.MIN_SIZE_TEST": 32,
        "INPUT.CROP_SIZE": 32,
        "TEST.NUM_CLIPS": 1,
    },
    "train imagenet/": _ONE_STEP | {"INPUT.MIN_SIZE_TEST": 32, "INPUT.CROP_SIZE": 32},
    "train (?!small.py)": {"SEED": 0, "DATALOADER.NUM_WORKERS": 0},
    "study": {"SOLVER.MAX_ITER": 1, "SOLVER.IMS_PER_BATCH": 32},
}


def write_inputs():
    """The files that the examples name, in the current folder."""
    write_tiles(Path("train.json"), 12, 0, COLOURS)
    write_tiles(Path("val.json"), 2, 1, COLOURS)
    write_tiles(Path("my_export/annotations.json"), 12, 2, COLOURS)
    write_tiles(Path("test_export/annotations.json"), 2, 3, COLOURS)
    write_tiles(Path("more_export/annotations.json"), 10, 4, COLOURS)
    Path("photos").mkdir()
    for path in Path().glob("train_*.png"):
        shutil.copy(path, "photos")
    Image.open("val_1.png").save("photo.jpg")
    Image.open("val_1.png").resize((900, 600)).save("field.jpg")

    for seed, folder in enumerate(["pets/train", "pets/val", "cifar10/train", "cifar10/test"]):
        write_ramps(Path(folder), 2, seed, classes=COLOURS)
    shutil.copytree("pets", "imagenet")
    Path("named_pets").mkdir()
    for number, name in enumerate(["cat", "dog"], 1):
        shutil.copy(f"train_{number}.png", f"named_pets/{name}.1.png")

    write_ramps(Path("videos"), 2, 0, ".mp4", COLOURS)
    shutil.copy(f"videos/{COLOURS[0]}/0.mp4", "drive.mp4")
    for index, split in enumerate(["train", "val"]):
        rows = [f"{name},{index},0,10" for name in COLOURS]
        Path(f"{split}.csv").write_text("\n".join(["label,youtube_id,time_start,time_end", *rows]))


def write_bn_model():
    from gn_plugins.cli import main

    parts = ("RESNETS", "FPN", "ROI_BOX_HEAD", "ROI_MASK_HEAD")
    norms = [
        *(f"MODEL.{part}.NORM=BN" for part in parts),
        "MODEL.GN.NUM_GROUPS=32",
        "SOLVER.MAX_ITER=40",
    ]
    assert (
        main(["train", *DETECTOR, "--train", "train.json", "--out", "output/bn_run", *norms]) == 0
    )
    torch.save({"model": torch.load("output/bn_run/model_final.pth")["model"]}, "bn_model.pth")
    shutil.copy("output/bn_run/config.yaml", "bn_config.yaml")


def shortened(words):
    command = " ".join(words)
    for pattern, settings in ADDED.items():
        for key, value in settings.items():
            if re.match(pattern, command) and key not in words:
                words = [*words, key, str(value)]
    return words


def one_step(cfg):
    """Returns a detector's config for one small step on train.json, without a download."""
    cfg.merge_from_list(["DATASETS.TRAIN", ("train.json",), "DATASETS.TEST", ()])
    cfg.merge_from_list(["MODEL.WEIGHTS", "", "MODEL.BACKBONE.FREEZE_AT", 0])
    cfg.merge_from_list(["SOLVER.MAX_ITER", 1, "SOLVER.WARMUP_ITERS", 0, "SOLVER.STEPS", ()])
    cfg.merge_from_list(["SOLVER.IMS_PER_BATCH", 1, "INPUT.MIN_SIZE_TRAIN", (64,)])
    cfg.merge_from_list(["MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", 4, "MODEL.DEVICE", "cpu"])
    cfg.DATALOADER.NUM_WORKERS = 0
    return cfg


def run_examples(page):
    """Saves each block that begins with a file's name, and runs the other sh and python blocks."""
    from gn_plugins.cli import main

    text = (ROOT / ("" if page == "README.md" else "docs") / page).read_text()
    names = {"one_step": one_step}
    for slow, quick in REPLACED.items():
        text = text.replace(slow, quick)
    for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if file := re.match(r"# (\w+\.(py|yaml))\n", code):
            Path(file[1]).write_text(code)
        elif language == "python":
            exec(code, names)
        elif language == "sh":
            for program, *words in map(shlex.split, code.replace("\\\n", "").splitlines()):
                assert program == "gn-plugins" and main(shortened(words)) == 0, (page, words)


def test_every_job_page_is_run():
    assert {path.name for path in (ROOT / "docs").glob("*.md")} <= set(" ".join(SESSIONS).split())


@pytest.mark.slow
@pytest.mark.parametrize("pages", SESSIONS)
def test_the_examples_run(pages, tmp_path, monkeypatch):
    for page in pages.split():
        for package in OPTIONAL_PACKAGES.get(page, ()):
            pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    finish(start(*pages.split(), launcher=("-m", __name__)))
    assert [name for name in SESSIONS[pages] if not Path(name).exists()] == []


if __name__ == "__main__":
    write_inputs()
    if "convert.md" in sys.argv:
        write_bn_model()
    for name in sys.argv[1:]:
        run_examples(name)
