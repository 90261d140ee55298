"""Trains and scores a Faster R-CNN with BN, frozen BN and GN, on Car Parts at two images a batch.

python benchmarks/compare_detector_norms.py --data $DATA --out output/detector_norms
"""

import argparse
from pathlib import Path
from statistics import fmean

import torch
from tabulate import tabulate

from gn_plugins.engine.distributed import Comm
from gn_plugins.files import read_json
from gn_plugins.studies.workers import side_by_side
from gn_plugins.workflows.request import Request
from gn_plugins.workflows.train import train

# What train chooses for this data on a CPU, but smaller, without masks and with plain AdamW.
# The last model is scored.
_RECIPE = {
    "SOLVER.OPTIMIZER": "AdamW",
    "SOLVER.BACKBONE_LR_FACTOR": 0.15,
    "MODEL.ROI_HEADS.JITTERED_BOXES": 0,
    "MODEL.ROI_HEADS.IOU_SCORES": False,
    "MODEL.MASK_ON": False,
    "MODEL.ROI_MASK_HEAD.NORM": "",
    "MODEL.FPN.IN_FEATURES": ["res3", "res4", "res5"],
    "MODEL.RPN.IN_FEATURES": ["p3", "p4", "p5"],
    "MODEL.ROI_HEADS.IN_FEATURES": ["p3", "p4", "p5"],
    "MODEL.ANCHOR_GENERATOR.SIZES": [[11, 18], [27, 42], [66, 102]],
    "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": [[0.3, 1.0, 2.6]],
    "INPUT.MIN_SIZE_TRAIN": (192,),
    "INPUT.MIN_SIZE_TEST": 192,
    "INPUT.STRETCH": True,
    "DATALOADER.NUM_WORKERS": 0,
    "TEST.KEEP_BEST": False,
    "TEST.EVAL_PERIOD": 0,
    "SOLVER.KEEP_CHECKPOINTS": 1,
}
_SCRATCH = {"MODEL.WEIGHTS": "", "MODEL.BACKBONE.FREEZE_AT": 0, "SOLVER.BACKBONE_LR_FACTOR": 1.0}


def _norms(backbone: str, heads: str) -> dict[str, object]:
    return {
        "MODEL.RESNETS.NORM": backbone,
        "MODEL.FPN.NORM": heads,
        "MODEL.ROI_BOX_HEAD.NORM": heads,
    }


# Frozen BN has no run from scratch: it needs the statistics of a trained network.
_VARIANTS = {
    "fine-tuned BN": _norms("BN", "BN"),
    "fine-tuned frozen BN": _norms("FrozenBN", ""),
    "fine-tuned GN": _norms("WideGN", "GN"),
    "scratch BN": _norms("BN", "BN") | _SCRATCH,
    "scratch GN": _norms("GN", "GN") | _SCRATCH,
}


def _train(request: Request, comm: Comm) -> None:
    train(request, comm)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds car_parts")
    parser.add_argument("--out", type=Path, required=True, help="repeat the command to resume it")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=2)
    options = parser.parse_args()

    requests = {}
    for seed in range(options.seeds):
        for name, norms in _VARIANTS.items():
            settings = _RECIPE | norms | {"SOLVER.MAX_ITER": options.steps, "SEED": seed}
            requests[name, seed] = Request(
                "auto/detection_cpu.yaml",
                [f"{key}={value}" for key, value in settings.items()],
                train=str(options.data / "car_parts/train"),
                val=str(options.data / "car_parts/test"),
                out=str(options.out / f"{name.replace(' ', '_')}_seed{seed}"),
                resume=True,
            )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for request in side_by_side(_train, list(requests.values()), None, device):
        print("Finished", request.out, flush=True)

    rows = []
    for name in _VARIANTS:
        folders = [Path(str(requests[name, seed].out)) for seed in range(options.seeds)]
        scores = [read_json(folder / "results.json")["bbox"]["AP"] for folder in folders]
        rows.append([name, *scores, fmean(scores)])
    headers = ["Box AP", *(f"Seed {seed}" for seed in range(options.seeds)), "Mean"]
    print(tabulate(rows, headers, "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
