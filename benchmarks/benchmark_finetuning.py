#!/usr/bin/env python
"""Fine-tunes a ResNet-18 with frozen BN and its conversion to GN, at frozen BN's best rate.

The task is to name the part in a crop of Car Parts.
A fifth of the training photos chooses the rate.
"""

import argparse
import copy
import json
from pathlib import Path
from statistics import fmean

import timm
import torch
from PIL import Image
from timm.layers import freeze_batch_norm_2d
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.transforms import v2

from gn_plugins import convert_to_group_norm

RATES = {"SGD": (1e-4, 2e-4, 5e-4), "AdamW": (2.5e-5, 5e-5, 1e-4, 2e-4)}
SIZE, BATCH, STEPS, SEEDS = 64, 2, 300, (1, 2, 3)
Crops = tuple[Tensor, Tensor]


def crops(folder: Path, photos: slice) -> Crops:
    content = json.loads((folder / "annotations.json").read_text())
    names = {image["id"]: image["path"] for image in content["images"][photos]}
    pixels, labels = [], []
    for item in (item for item in content["annotations"] if item["image_id"] in names):
        x, y, width, height = item["bbox"]
        with Image.open(folder / names[item["image_id"]]) as photo:
            pixels.append(
                v2.functional.pil_to_tensor(
                    photo.convert("RGB").crop((x, y, x + width, y + height)).resize((SIZE, SIZE))
                )
            )
        labels.append(item["category_id"])
    return v2.functional.normalize(
        torch.stack(pixels) / 255, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    ), torch.tensor(labels)


def fine_tune(
    start: nn.Module, train: Crops, test: Crops, name: str, rate: float, seed: int
) -> float:
    torch.manual_seed(seed)
    model = copy.deepcopy(start).requires_grad_()
    model.fc = nn.Linear(512, int(train[1].max()) + 1)
    optimizer = getattr(torch.optim, name)(
        model.parameters(), rate, fused=True, **{"momentum": 0.9} if name == "SGD" else {}
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for rows in torch.randint(len(train[0]), (STEPS, BATCH)):
        optimizer.zero_grad()
        F.cross_entropy(model(train[0][rows]), train[1][rows]).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return (
            100
            * (torch.cat([model(x) for x in test[0].split(32)]).argmax(1) == test[1])
            .float()
            .mean()
            .item()
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, required=True, help="the folder that docs/results/setup.md describes"
    )
    data = parser.parse_args().data
    train, tune = (crops(data / "car_parts/train", part) for part in (slice(80, None), slice(80)))
    test = crops(data / "car_parts/test", slice(None))
    original = timm.create_model("resnet18.tv_in1k", pretrained=True).eval()
    models = {
        "GN": convert_to_group_norm(original, train[0][:: len(train[0]) // 300].split(8)),
        "frozen BN": freeze_batch_norm_2d(original),
    }
    for name, rates in RATES.items():
        tuned = {
            rate: round(fine_tune(models["frozen BN"], train, tune, name, rate, 0), 1)
            for rate in rates
        }
        rate = max(tuned, key=tuned.__getitem__)
        print(f"{name}: frozen BN's top-1 by rate is {tuned}")
        for arm, model in models.items():
            scores = [round(fine_tune(model, train, test, name, rate, seed), 1) for seed in SEEDS]
            print(
                f"{name} at {rate:g}, {arm}: top-1 {scores}, mean {fmean(scores):.1f}", flush=True
            )
