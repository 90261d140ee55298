"""Times each command, load() and each export, on an input and on one ten times as large.

The inputs are made from --data with a fixed seed. To time another release, run this script with
its clone in PYTHONPATH. docs/results/performance.md has the results.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from statistics import median
from typing import Any, cast

import numpy as np
import onnxruntime
import openvino
import torch
from common import models
from common.hardware import hardware
from PIL import Image
from pycocotools import mask as mask_utils
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval, Params

import gn_plugins
from gn_plugins.data.sources import read_dataset
from gn_plugins.data.synthetic.files import write_scenes
from gn_plugins.tasks.detection.scores import coco_scores
from gn_plugins.workflows.evaluate import evaluate_predictions

Rows = Iterator[tuple[str, float]]
SIDE = 480


def seconds_of(work: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def command(*words: object) -> float:
    """Returns the seconds of a whole command, or NaN if this release refuses it."""
    began = time.perf_counter()
    program = [sys.executable, "-P", "-m", "gn_plugins", *map(str, words)]
    process = subprocess.run(program, capture_output=True, text=True, check=False)
    if process.returncode:
        print(process.stderr.splitlines()[-1], file=sys.stderr)
        return np.nan
    return time.perf_counter() - began


def time_commands(run: Path, labelled: Path, files: Path, out: Path) -> Rows:
    yield "check", command("check", labelled)
    yield "eval", command("eval", run, "--val", labelled, "--out", out / "eval")
    yield "predict", command("predict", run, files, "--out", out / "drawn")
    yield "--no-pictures", command("predict", run, files, "--out", out / "plain", "--no-pictures")


def detector(args: argparse.Namespace, scale: int, out: Path) -> Rows:
    """12 or 120 photos of Car Parts."""
    source = args.data / "car_parts/train"
    coco = json.loads((source / "annotations.json").read_text())
    coco["images"] = coco["images"][: 12 * scale]
    ids = {image["id"] for image in coco["images"]}
    coco["annotations"] = [item for item in coco["annotations"] if item["image_id"] in ids]
    for image in coco["images"]:
        copy = out / "data" / image["file_name"]
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes((source / "JPEGImages" / image["file_name"]).read_bytes())
    (out / "data/annotations.json").write_text(json.dumps(coco))
    yield from time_commands(args.detector, out / "data", copy.parent, out)


def classifier(args: argparse.Namespace, scale: int, out: Path) -> Rows:
    """150 or 1,500 MNIST digits, as files."""
    rows = np.loadtxt(args.data / "mnist_5k.csv.gz", np.uint8, delimiter=",")
    for number, row in enumerate(np.random.default_rng(0).permutation(rows)[: 150 * scale]):
        folder = out / "data" / str(row[-1])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(row[:-1].reshape(28, 28)).save(folder / f"{number}.png")
    options = ("SOLVER.MAX_ITER", 20, "SEED", 0)
    command(
        "train", "quick/resnet_gn.yaml", "--train", out / "data", "--out", out / "run", *options
    )
    yield from time_commands(out / "run", out / "data", out / "data", out)


def run_onnx(session: Any, photo: np.ndarray) -> None:
    session.run(None, {"image": photo})


def one_photo(args: argparse.Namespace, scale: int, out: Path) -> Rows:
    """The median over 30 test photos of Car Parts, at their size or with ten times the pixels."""
    photos = []
    for path in sorted((args.data / "car_parts/test").rglob("*.jpg"))[:30]:
        photo = Image.open(path).convert("RGB")
        photos.append(np.array(photo.resize([round(side * scale**0.5) for side in photo.size])))

    def each(model: Callable[[np.ndarray], object]) -> float:
        time.sleep(0.5)  # The threads of the last runtime spin for a while.
        return median(seconds_of(model, photo) for photo in photos)

    model = gn_plugins.load(args.detector, "cpu")
    yield "load()", each(model)
    yield "load(), in a list", seconds_of(model, photos) / len(photos)
    for precision in ("fp32", "int8"):
        options = ["--precision", precision] if precision != "fp32" else []
        file = out / precision / "model.onnx"
        words = ["export", args.detector, "--format", "onnx", "--out", file.parent, *options]
        yield f"export {precision}", command(*words)
        if file.exists():
            yield "  ONNX Runtime", each(partial(run_onnx, onnxruntime.InferenceSession(file)))
            yield "  OpenVINO", each(openvino.compile_model(file, "CPU"))
    yield "export torch", command("export", args.detector, "--format", "torch", "--out", out / "pt")
    with torch.no_grad():
        script = torch.jit.load(out / "pt/model.pt")
        yield "  TorchScript", each(lambda photo: script(torch.from_numpy(photo)))


def resnet50(_: argparse.Namespace, scale: int, __: Path) -> Rows:
    """Mask R-CNN R50-FPN with random weights and fixed proposals, at 400x667 for a scale of 1."""
    share = min(0.25 * scale, 1)
    samples = models.inputs("FPN", share, 1)
    for variant, is_mixed in (("stock", False), ("cheap", False), ("cheap", True)):
        model = models.build("FPN", variant, share, "cpu").eval()
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, is_mixed):
            seconds = median(seconds_of(model, samples) for _ in range(5))
        yield models.VARIANTS[variant] + (" in bf16" if is_mixed else ""), seconds


def busy(_: argparse.Namespace, scale: int, out: Path) -> Rows:
    """A step of the demo's detector in a user's program, alone and beside one busy process."""
    data = write_scenes(out / "scenes.json", 50, seed=0)

    def step(run: Path) -> float:
        options = ["SOLVER.MAX_ITER", 30, "MONITOR.PERIOD", 0]
        call = f"train('quick/demo_detection.yaml', train='{data}', out='{run}', opts={options})"
        program = [sys.executable, "-P", "-c", f"import torch, gn_plugins; gn_plugins.{call}"]
        subprocess.run(program, capture_output=True, check=True)
        lines = (run / "metrics.json").read_text().splitlines()
        return np.mean([json.loads(line)["time"] for line in lines[5:]])

    yield "idle", step(out / "idle")
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
        try:
            yield "busy", step(out / "busy")
        finally:
            rival.kill()


def random_objects(rng: np.random.Generator, boxes: np.ndarray, images: np.ndarray) -> list[dict]:
    polygons = boxes[:, [0, 1, 0, 1, 0, 1]] + boxes[:, [2, 3, 2, 3, 2, 3]] * [0, 0, 1, 0, 1, 1]
    masks = mask_utils.frPyObjects(polygons.tolist(), SIDE, SIDE)
    return [
        {
            "image_id": int(image),
            "category_id": int(rng.integers(1, 81) if rng.random() < 0.5 else 1 + image % 80),
            "bbox": box.tolist(),
            "segmentation": mask | {"counts": mask["counts"].decode()},
        }
        for image, box, mask in zip(images, boxes, masks, strict=True)
    ]


def write_truth(out: Path, count: int, objects: list[dict], classes: list[dict]) -> Path:
    """Writes a COCO file of ``count`` images, whose ids start from 1."""
    images = [
        {"id": image, "file_name": f"{image}.jpg", "height": SIDE, "width": SIDE}
        for image in range(1, count + 1)
    ]
    path = out / "truth.json"
    coco = {"info": {}, "images": images, "annotations": objects, "categories": classes}
    path.write_text(json.dumps(coco))
    return path


def score_with_pycocotools(truth: Path, found: str | list[dict], kinds: list[str]) -> None:
    with redirect_stdout(StringIO()):
        coco = COCO(truth)
        results = coco.loadRes(found)
        for kind in kinds:
            evaluation = COCOeval(coco, results, kind)
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()


def scoring(_: argparse.Namespace, scale: int, out: Path) -> Rows:
    """500 or 5,000 images with 5 objects and 50 detections each, from the files to the scores."""
    rng = np.random.default_rng(0)
    count = 500 * scale
    boxes = rng.uniform(20, 220, (5 * count, 4))
    images = np.arange(5 * count) // 5 + 1
    objects: list[Any] = random_objects(rng, boxes, images)
    for number, item in enumerate(objects, 1):
        item |= {"id": number, "iscrowd": 0, "area": item["bbox"][2] * item["bbox"][3] / 2}
    classes = [{"id": number, "name": f"class {number}"} for number in range(1, 81)]
    truth = write_truth(out, count, objects, classes)
    guesses = boxes.repeat(10, axis=0) + rng.uniform(-15, 15, (50 * count, 4))
    found = [
        own | {"score": rng.random()} for own in random_objects(rng, guesses, images.repeat(10))
    ]
    path = out / "found.json"
    for kinds in (["bbox", "segm"], ["bbox"]):
        path.write_text(json.dumps(found))
        yield f"{' '.join(kinds)}", seconds_of(evaluate_predictions, path, str(truth), "", None)
        yield "  pycocotools", seconds_of(score_with_pycocotools, truth, str(path), kinds)
        for item in found:
            item.pop("segmentation", None)


def keypoints(_: argparse.Namespace, scale: int, out: Path) -> Rows:
    """As ``scoring`` for people with 17 keypoints, but the detections are in memory, as in eval."""
    rng = np.random.default_rng(0)
    count = 500 * scale
    points = np.dstack([rng.uniform(20, 440, (5 * count, 17, 2)), np.full((5 * count, 17), 2)])
    person = {"category_id": 1, "bbox": [20, 20, 420, 420], "area": 420**2, "num_keypoints": 17}
    objects = [
        person | {"id": number + 1, "image_id": number // 5 + 1, "iscrowd": 0, "keypoints": own}
        for number, own in enumerate(points.reshape(-1, 51).tolist())
    ]
    classes = [{"id": 1, "name": "person", "keypoints": list(map(str, range(17)))}]
    truth = write_truth(out, count, objects, classes)
    guesses = points.repeat(10, axis=0) + rng.normal(0, 25, (50 * count, 17, 3)) * [1, 1, 0]
    found = [
        {"image_id": number // 50 + 1, "category_id": 1, "keypoints": own, "score": rng.random()}
        for number, own in enumerate(guesses.reshape(-1, 51).tolist())
    ]
    ours = [item | {"category_id": 0} for item in found]
    by_image = [ours[start : start + 50] for start in range(0, len(ours), 50)]
    sigmas = Params("keypoints").kpt_oks_sigmas

    def score() -> None:
        coco_scores(read_dataset(str(truth)), cast(Any, by_image), ["keypoints"], sigmas)

    yield "keypoints", seconds_of(score)
    yield "  pycocotools", seconds_of(score_with_pycocotools, truth, found, ["keypoints"])


MEASURES = {
    work.__name__: work
    for work in (detector, classifier, one_photo, resnet50, busy, scoring, keypoints)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="see docs/results/setup.md")
    parser.add_argument("--detector", type=Path, required=True, help="a run on Car Parts")
    parser.add_argument("--measure", nargs="+", choices=MEASURES, default=list(MEASURES))
    parser.add_argument("--scales", nargs="+", type=int, default=[1, 10])
    args = parser.parse_args()
    print(hardware("cpu"))
    for name in args.measure:
        for scale in args.scales:
            with tempfile.TemporaryDirectory() as scratch:
                for work, seconds in MEASURES[name](args, scale, Path(scratch)):
                    print(f"{name:11}{scale:3}x  {work:20}{seconds:8.3f} s", flush=True)


if __name__ == "__main__":
    main()
