#!/usr/bin/env python
"""Measures what a run gains by starting from an earlier one, in box AP on the test photos."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from tabulate import tabulate

from gn_plugins.data.sources import read_dataset

NEW_CLASS = "Platelets"
RACCOON_STEPS = 100


def train(run: Path, steps: int, seed: int, *arguments: object) -> dict[str, float]:
    """Trains with no config, unless that has been done, and returns the last model's scores."""
    if not (run / "results.json").exists():
        settings = ["SEED", seed, "SOLVER.MAX_ITER", steps, "TEST.KEEP_BEST", False]
        command = ["train", "--out", run, *arguments, *settings, "TEST.EVAL_PERIOD", 0]
        subprocess.run([sys.executable, "-m", "gn_plugins", *map(str, command)], check=True)
    return json.loads((run / "results.json").read_text())["bbox"]


def write_without_new_class(source: str, path: Path, every: int) -> Path:
    """Writes one in ``every`` photos of a dataset as a COCO file that lacks the new class."""
    data = read_dataset(source, "")
    categories = [{"id": i, "name": n} for i, n in enumerate(data.classes) if n != NEW_CLASS]
    images = []
    annotations: list[dict] = []
    for number, record in enumerate(data.records[::every]):
        images.append({"id": number, "file_name": record["file_name"]})
        for item in record["annotations"]:
            if data.classes[item["category_id"]] != NEW_CLASS:
                box = {"bbox": item["bbox"], "category_id": item["category_id"]}
                annotations.append(box | {"id": len(annotations) + 1, "image_id": number})
    contents = {"images": images, "annotations": annotations, "categories": categories}
    path.write_text(json.dumps(contents))
    return path


def add_a_class(data: Path, out: Path, steps: int, first_steps: int, seed: int) -> dict[str, float]:
    """Trains on half of BCCD without platelets, goes on with all of it, and compares."""
    training = f"{data}/bccd#train"
    test = f"{data}/bccd#test"
    half = write_without_new_class(training, out / "half.json", every=2)
    old_test = write_without_new_class(test, out / "old_test.json", every=1)
    everything = ["--train", training, "--val", test]
    going_on = [*everything, "--weights", out / "first"]

    first = train(out / "first", first_steps, seed, "--train", half, "--val", old_test)
    start = train(out / "start", 1, seed, *going_on, "SOLVER.BASE_LR", 1e-12)
    old = [score for name, score in start.items() if name.startswith("AP-") and name in first]
    continued = train(out / "continued", steps // 3, seed, *going_on)
    return {
        "BCCD: first run, on its classes": first["AP"],
        "BCCD: continued run before it learns, on those classes": sum(old) / len(old),
        "BCCD: continued run, on all classes": continued["AP"],
        "BCCD: one run on everything": train(out / "full", steps, seed, *everything)["AP"],
    }


def change_the_subject(data: Path, out: Path, car_parts: Path, seed: int) -> dict[str, float]:
    """Trains on raccoons from a detector of car parts, and from ImageNet."""
    raccoon = ["--train", f"{data}/raccoon#train", "--val", f"{data}/raccoon#test"]
    detector = train(out / "from_detector", RACCOON_STEPS, seed, *raccoon, "--weights", car_parts)
    imagenet = train(out / "from_imagenet", RACCOON_STEPS, seed, *raccoon)
    return {"Raccoon: from Car Parts": detector["AP"], "Raccoon: from ImageNet": imagenet["AP"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, required=True, help="the folder that docs/results/setup.md describes"
    )
    parser.add_argument("--car-parts", type=Path, required=True, help="a run on Car Parts")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the runs")
    parser.add_argument(
        "--steps", type=int, default=1025, help="the length of a run on all of BCCD"
    )
    parser.add_argument(
        "--first-steps", type=int, default=515, help="that of the run on half of it"
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    args = parser.parse_args()

    columns = []
    for seed in args.seeds:
        out = args.out / f"seed_{seed}"
        out.mkdir(parents=True, exist_ok=True)
        scores = add_a_class(args.data.resolve(), out, args.steps, args.first_steps, seed)
        columns.append(scores | change_the_subject(args.data, out, args.car_parts, seed))
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    print(tabulate(rows, ["Box AP", *(f"Seed {seed}" for seed in args.seeds)], floatfmt=".1f"))


if __name__ == "__main__":
    main()
