"""The BN networks of the conversion benchmark, each with calibration inputs and a held-out test."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import timm
import torch
from PIL import Image
from pycocotools.coco import COCO
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.transforms import v2

from gn_plugins.data import read_clips

SIZE = 160


@dataclass
class Network:
    model: nn.Module
    calibration: Tensor
    # The test inputs at a multiple of the calibration's size.
    inputs: Callable[[int], Tensor]
    # From all the test outputs to a score in percent.
    score: Callable[[Tensor], float]


def _top1(labels: Tensor) -> Callable[[Tensor], float]:
    return lambda logits: 100 * (logits.argmax(1) == labels).float().mean().item()


def photos(paths: list[Path], size: int) -> Tensor:
    steps = [
        v2.Resize(round(size / 0.875)),
        v2.CenterCrop(size),
        v2.PILToTensor(),
        v2.ToDtype(torch.float32, scale=True),
    ]
    prepare = v2.Compose([*steps, v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])])
    return torch.stack([prepare(Image.open(path).convert("RGB")) for path in paths])


def calibration_photos(data: Path, size: int = SIZE) -> Tensor:
    return photos(sorted((data / "photos/calibrate").iterdir()), size)


def timm_network(name: str, data: Path, size: int = SIZE) -> Network:
    rows = [line.split() for line in (data / "photos/test.txt").read_text().splitlines()]
    paths, labels = (
        [data / "photos" / path for path, _ in rows],
        torch.tensor([int(label) for _, label in rows]),
    )
    model = timm.create_model(name, pretrained=True).eval()
    return Network(
        model,
        calibration_photos(data, size),
        lambda times: photos(paths, times * size),
        _top1(labels),
    )


def _block(
    conv: type[nn.Module], norm: type[nn.Module], before: int, width: int, stride: int = 1
) -> nn.Sequential:
    return nn.Sequential(conv(before, width, 3, stride, 1, bias=False), norm(width), nn.ReLU())


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()

        def double(before: int, width: int) -> nn.Module:
            return nn.Sequential(
                *(_block(nn.Conv2d, nn.BatchNorm2d, own, width) for own in (before, width))
            )

        self.down = nn.ModuleList([double(3, 16), double(16, 32), double(32, 64)])
        self.up = nn.ModuleList([double(96, 32), double(48, 16)])
        self.head = nn.Conv2d(16, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for level, block in enumerate(self.down):
            skips.append(x := block(F.max_pool2d(x, 2) if level else x))
        for block, skip in zip(self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([F.interpolate(x, scale_factor=2.0), skip], dim=1))
        return self.head(x)


def _trained(
    model: nn.Module, inputs: Tensor, targets: Tensor, loss: Callable[..., Tensor], steps: int
) -> nn.Module:
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, steps)
    for rows in torch.randint(len(inputs), (steps, 8)):
        optimizer.zero_grad()
        loss(model(inputs[rows]), targets[rows]).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def _fruit(data: Path, split: str) -> Tensor:
    """Each photo at 256x192, with the mask of all its objects as a fourth channel."""
    coco, stacks = COCO(data / f"fruits_nuts/{split}.json"), []
    for number, image in coco.imgs.items():
        pixels = v2.functional.pil_to_tensor(
            Image.open(data / "fruits_nuts/images" / Path(image["file_name"]).name)
        )
        mask = torch.stack(
            [torch.from_numpy(coco.annToMask(item)) for item in coco.imgToAnns[number]]
        ).amax(0)
        stacks.append(v2.functional.resize(torch.cat([pixels / 64 - 2, mask[None]]), [192, 256]))
    return torch.stack(stacks)


def unet(data: Path) -> Network:
    """Larger inputs show more of the photo, as when a tile-trained network runs on whole images."""
    torch.manual_seed(0)
    train, test = _fruit(data, "train"), _fruit(data, "val")
    crops = torch.stack([v2.RandomCrop(64)(train[index % len(train)]) for index in range(1000)])
    model = _trained(UNet(), crops[:, :3], crops[:, 3:], F.binary_cross_entropy_with_logits, 200)

    def tiles(times: int) -> Tensor:
        return F.unfold(test[..., 32:224], 64 * times, stride=64 * times).mT.reshape(
            -1, 4, 64 * times, 64 * times
        )

    def iou(logits: Tensor) -> float:
        found, true = logits > 0, tiles(logits.shape[-1] // 64)[:, 3:] > 0.5
        return 100 * ((found & true).sum() / (found | true).sum()).item()

    return Network(model, crops[:300, :3], lambda times: tiles(times)[:, :3], iou)


def _clips(folder: Path, frames: int, count: int) -> tuple[Tensor, Tensor]:
    paths, classes = sorted(folder.glob("*/*")), sorted(folder.iterdir())
    clips = torch.cat([read_clips(path, frames, 2, count, short_side=32) for path in paths])
    return clips / 64 - 2, torch.tensor(
        [classes.index(path.parent) for path in paths]
    ).repeat_interleave(count)


def net_3d(data: Path) -> Network:
    """Larger inputs are longer clips."""
    torch.manual_seed(0)
    clips, labels = _clips(data / "weizmann/train", 8, 8)
    blocks = [
        _block(nn.Conv3d, nn.BatchNorm3d, *sizes)
        for sizes in [(3, 16), (16, 32, 2), (32, 32), (32, 64, 2)]
    ]
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(64, 4))
    calibration = clips[random.Random(0).sample(range(len(clips)), 300)]
    return Network(
        _trained(model, clips, labels, F.cross_entropy, 200),
        calibration,
        lambda times: _clips(data / "weizmann/val", 8 * times, 8)[0],
        _top1(_clips(data / "weizmann/val", 8, 8)[1]),
    )
