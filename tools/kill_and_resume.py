#!/usr/bin/env python
"""Kills a training run at random moments, resumes it, and compares it with an unbroken one.

Everything after the options is a `gn-plugins train` command line, with a SEED and without --out.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch


def start(words: list[str], run: Path) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "gn_plugins", "train", *words, "--out", str(run), "--resume"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def kill_while_training(words: list[str], run: Path, delay: float) -> None:
    """The delay counts from the run's first write, so that no kill is wasted on imports."""
    began, process, config = time.time(), start(words, run), run / "config.yaml"
    while process.poll() is None and not (config.exists() and config.stat().st_mtime > began):
        time.sleep(0.01)
    time.sleep(delay)
    if process.poll() is not None:
        sys.exit(f"The run ended by itself, with status {process.returncode}. Is it long enough?")
    process.kill()
    process.wait()


def outcome(words: list[str], run: Path) -> tuple[dict[str, torch.Tensor], list[tuple[int, float]]]:
    if start(words, run).wait():
        sys.exit(f"The run failed: {(run / 'log.txt').read_text()[-2000:]}")
    lines = map(json.loads, (run / "metrics.json").read_text().splitlines())
    return torch.load(run / "model_final.pth")["model"], [
        (m["iteration"], m["total_loss"]) for m in lines
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument(
        "--within", type=float, default=2.0, help="the longest life of each part, in seconds"
    )
    arguments, words = parser.parse_known_args()
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        killed, mid_write = Path(folder) / "killed", 0
        for _ in range(arguments.kills):
            kill_while_training(words, killed, rng.uniform(0, arguments.within))
            mid_write += any(killed.glob(".*.partial"))
        weights, steps = outcome(words, killed)
        expected_weights, expected_steps = outcome(words, Path(folder) / "unbroken")
    same_weights = all(
        torch.equal(weights[name], tensor) for name, tensor in expected_weights.items()
    )
    print(f"{arguments.kills} kills, {mid_write} of them in the middle of a write.")
    print(
        f"Weights identical: {same_weights}. "
        f"Each step once, with the same loss: {steps == expected_steps}."
    )
    return int(not same_weights or steps != expected_steps)


if __name__ == "__main__":
    sys.exit(main())
