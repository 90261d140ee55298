"""Step time, inference time and peak memory of stock BN*, stock GN and ours, in turn in one run.

python benchmarks/benchmark.py --out cpu.json
"""

import argparse
import ctypes
import json
import re
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
from common.hardware import hardware
from common.models import CONFIGS, FROZEN, STOCK, VARIANTS, Samples, build, inputs, mixed_inputs
from detectron2.utils.events import EventStorage
from tabulate import tabulate

# The paper's images or clips for each GPU.
_GPU_BATCH = {"FPN": 2, "C4": 1, "I3D": 4}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def step(model: Any, samples: Samples, autocast: torch.autocast) -> None:
    torch.manual_seed(0)
    with EventStorage(), autocast:
        losses = model(samples)
    sum(losses.values()).backward()
    model.zero_grad()


@torch.no_grad()
def inference(model: Any, samples: Samples, autocast: torch.autocast) -> None:
    with autocast:
        model(samples[:1])


@torch.no_grad()
def backbone(model: Any, samples: Samples, autocast: torch.autocast) -> None:
    with autocast:
        if hasattr(model, "preprocess_image"):
            model.backbone(model.preprocess_image(samples[:1]).tensor)
        else:
            model(samples[:1])


def measure(device: str, work: Callable[..., None], *arguments: Any) -> tuple[float, float]:
    """Seconds, and MB by which memory grew at its peak."""
    if device == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before, began = torch.cuda.memory_allocated(), time.perf_counter()
        work(*arguments)
        torch.cuda.synchronize()
        return time.perf_counter() - began, (torch.cuda.max_memory_allocated() - before) / 2**20
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, began = _status("VmRSS"), time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began, (_status("VmHWM") - before) / 2**10


def _status(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def return_blocks_from(size: int) -> None:
    """Makes glibc return freed blocks of this size to the system, like MALLOC_MMAP_THRESHOLD_."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, size)
    libc.mallopt(_M_TRIM_THRESHOLD, 2 * size)


def run(options: argparse.Namespace) -> list[dict[str, Any]]:
    rows: dict[tuple[str, float, str], dict[str, Any]] = defaultdict(dict)
    on_gpu = options.device == "cuda"
    autocast = torch.autocast(options.device, torch.bfloat16, enabled=options.bf16)
    for work in (step, inference, backbone):
        if work.__name__ not in options.measure:
            continue
        # A true peak needs every tensor given back.
        # Inference gets the limit that glibc settles on by itself.
        return_blocks_from(2**16 if work is step and not on_gpu else 2**25)
        for name, share in ((name, share) for name in options.models for share in options.sizes):
            together = options.together and name != "I3D"
            samples = (
                mixed_inputs(share)
                if together
                else inputs(name, share, _GPU_BATCH[name] if on_gpu else 1)
            )
            variants = [v for v in options.variants if work is step or v not in ("all", "none")]
            models = {
                v: build(name, v, share, options.device, together).train(work is step)
                for v in variants
            }
            figures = defaultdict(list)
            for _ in range(options.repeats or (21 if on_gpu else 3)):
                for variant, model in models.items():
                    figures[variant].append(measure(options.device, work, model, samples, autocast))
            for variant, runs in figures.items():
                seconds, peak = map(median, zip(*runs, strict=True))
                row = rows[name, share, VARIANTS[variant]]
                row.update({work.__name__: seconds} | ({"peak": peak} if work is step else {}))
                print(
                    f"{name} x{share} {variant} {work.__name__}: {seconds:.4g} s, {peak:.0f} MB",
                    flush=True,
                )
    return [
        {"model": name, "size": share, "variant": v, **row}
        for (name, share, v), row in rows.items()
    ]


def table(rows: list[dict[str, Any]]) -> str:
    """Times as ratios to stock GN's, and memory to both stock models'."""
    by_key = {(row["model"], row["size"], row["variant"]): row for row in rows}
    lines = []
    for row in rows:
        line = {"Model": row["model"], "Size": row["size"], "Variant": row["variant"]}
        for key in (key for key in ("peak", "step", "inference", "backbone") if key in row):
            unit, bases = ("MB", (STOCK, FROZEN)) if key == "peak" else ("s", (STOCK,))
            others = [by_key.get((row["model"], row["size"], base)) for base in bases]
            ratios = ", ".join(f"{row[key] / other[key]:.2f}" for other in others if other)
            line[f"{key.capitalize()}, {unit}"] = (
                f"{row[key]:{'.0f' if key == 'peak' else '.3g'}} ({ratios})"
            )
        lines.append(line)
    return tabulate(lines, "keys", "github")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--bf16", action="store_true", help="every variant under autocast")
    parser.add_argument(
        "--together", action="store_true", help="detectors take two sizes in one batch"
    )
    parser.add_argument("--models", nargs="+", choices=CONFIGS, default=list(CONFIGS))
    parser.add_argument(
        "--variants", nargs="+", choices=VARIANTS, default=["frozen", "stock", "cheap", "all"]
    )
    parser.add_argument(
        "--sizes", nargs="+", type=float, default=[0.25, 1.0], help="shares of pixels and RoIs"
    )
    kinds = ["step", "inference", "backbone"]
    parser.add_argument("--measure", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--repeats", type=int, help="default: 21 on a GPU, 3 on a CPU")
    parser.add_argument("--out", type=Path, help="a JSON file for the figures")
    options = parser.parse_args()

    rows = run(options)
    precision = "bf16" if options.bf16 else "fp32"
    title = f"{hardware(options.device)}, {precision}, torch {torch.__version__}"
    print(
        f"\n{title}. Medians; in brackets, ratios to stock GN, and for memory also to BN*."
        f"\n\n{table(rows)}"
    )
    if options.out:
        options.out.write_text(json.dumps({"title": title, "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
