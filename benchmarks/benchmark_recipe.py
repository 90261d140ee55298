#!/usr/bin/env python
"""Trains with no config on several datasets, and prints their test scores and speeds.

The table has every run that --out holds, so another release is measured once and then stays beside
the later runs. docs/results/accuracy.md gives the commands and the results.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import yaml
from common.hardware import hardware
from common.recipe_sets import CLASSIFICATION, DETECTION, FOOTAGE, training_and_test_data
from tabulate import tabulate

REPOSITORY = Path(__file__).resolve().parents[1]
Row = dict[str, object]


def plugin(checkout: Path, run: Path, *words: object) -> None:
    """Runs a command of the plugin in ``checkout``. Its cache is empty, as for a new user."""
    environment = os.environ | {"GN_PLUGINS_CACHE": f"{run}_cache"}
    command = [sys.executable, "-m", "gn_plugins", *map(str, words)]
    subprocess.run(command, cwd=checkout, env=environment, check=True)


def speeds(run: Path, seconds: float) -> Row:
    """Reads how a run spent its ``seconds``."""
    steps = [json.loads(line)["time"] for line in (run / "metrics.json").read_text().splitlines()]
    batch = yaml.safe_load((run / "config.yaml").read_text())["SOLVER"]["IMS_PER_BATCH"]
    return {
        "Steps": len(steps),
        "Seconds": round(seconds),
        "Outside steps": round(seconds - sum(steps)),
        "Images/s": batch * len(steps) / sum(steps),
    }


def scores(results: dict) -> Row:
    if "classification" in results:
        return {"Top-1": results["classification"]["top1"]}
    return {"Box AP": results["bbox"]["AP"], "Mask AP": results.get("segm", {}).get("AP")}


def measure(args: argparse.Namespace, name: str, seed: int) -> None:
    """Trains and scores one model, unless its row has been written."""
    length = f"{args.steps} steps" if args.steps else f"{args.minutes:g} min"
    run = args.out / f"{name} {args.label} {length} {seed}".replace(" ", "_")
    saved = run / "row.json"
    if saved.exists():
        return
    training, test = training_and_test_data(name, args.data, args.out / "data")
    words = ["--minutes", args.minutes]
    if args.steps:
        words = ["SOLVER.MAX_ITER", args.steps]
    words += args.settings
    began = time.monotonic()
    plugin(args.checkout, run, "train", "--train", training, "--out", run, *words, "SEED", seed)
    timing = speeds(run, time.monotonic() - began)

    plugin(args.checkout, run, "eval", run, "--val", test, "--out", run / "test")
    results = json.loads((run / "test/results.json").read_text())
    row = {"Data": name, "Plugin": args.label, "Length": length, "Seed": seed}
    row |= scores(results) | timing
    saved.write_text(json.dumps(row))


def print_table(out: Path) -> None:
    rows = [json.loads(path.read_text()) for path in sorted(out.glob("*/row.json"))]
    print(hardware("cpu"))
    print(tabulate(rows, "keys", floatfmt=".1f", disable_numparse=[1]))


def main() -> None:
    def absolute(path: str) -> Path:
        return Path(path).resolve()

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=absolute, required=True, help="the folder of docs/results/setup.md"
    )
    parser.add_argument("--out", type=absolute, required=True, help="a folder for the runs")
    parser.add_argument(
        "--sets",
        nargs="*",
        choices=[*DETECTION, *FOOTAGE, *CLASSIFICATION],
        default=["car_parts", "bccd", "raccoon"],
    )
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--minutes", type=float, default=5)
    length.add_argument("--steps", type=int, help="a length that does not depend on the machine")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument(
        "--checkout", type=absolute, default=REPOSITORY, help="that of another release"
    )
    parser.add_argument("--label", default="today", help="names these runs in the table")
    parser.add_argument("--settings", nargs="+", default=[], metavar="KEY VALUE")
    args = parser.parse_args()

    for name in args.sets:
        for seed in args.seeds:
            measure(args, name, seed)
    print_table(args.out)


if __name__ == "__main__":
    main()
