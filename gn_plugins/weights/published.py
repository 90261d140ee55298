"""The published models that are known by name. published.yaml is their table."""

import hashlib
import re
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from ..errors import DamagedFile
from .contents import Weights
from .provenance import RECORDED_KEYS

# What a config says about running its model. The rest is about the training that made it.
_MODEL_KEYS = r"MODEL\.(?!WEIGHTS$)|INPUT\.|TEST\.NUM_"

# What a browser and wget add to the name of a second download.
_COPY_NUMBER = r" ?\(\d+\)|\.\d+$"


@dataclass(frozen=True)
class Published:
    """A row of published.yaml, which explains the fields."""

    name: str
    address: str = ""
    licence: str = ""
    hash: str = ""
    config: str = ""
    values: dict[str, Any] = field(default_factory=dict)
    classes: str = ""

    def check(self, path: Path) -> None:
        """Raises ``DamagedFile`` unless the file has the checksum that its published name has."""
        if not self.hash:
            return
        stated = re.split("[-_]", Path(self.address).stem)[-1]
        digest = hashlib.new(self.hash, path.read_bytes(), usedforsecurity=False).hexdigest()
        if not digest.startswith(stated):
            raise DamagedFile(
                f"{path.resolve()} is not the published {self.name}: its {self.hash} is {digest}, "
                f"and should start with {stated}. Delete it and fetch it again. If it is a model "
                "of your own, rename it."
            )

    def describe(self, weights: Weights) -> None:
        """Adds to ``weights`` what the publisher states outside the file."""
        zoo_config = files("detectron2") / f"model_zoo/configs/{self.name}.yaml"
        values = self.values | {"MODEL.LICENCE": self.licence}
        set_config(weights, self.config or str(zoo_config), values)
        weights.licence = self.licence
        classes = _class_lists()[self.classes]
        weights.class_names = list(classes.values())
        weights.category_ids = list(classes)


def _class_lists() -> dict[str, dict[int, str]]:
    """Returns each list's names by their category ids, in the order of a model's outputs."""
    from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES
    from torchvision.models.video import R3D_18_Weights

    coco = {category["id"]: category["name"] for category in COCO_CATEGORIES}
    return {
        "": {},
        "coco_person": {1: "person"},
        "coco": {number: name for number, name in coco.items() if number <= 90},
        "coco_panoptic": coco,
        # Leaving out the ten ids that COCO does not use would change the softmax.
        "coco_by_id": {number: coco.get(number, f"unused {number}") for number in range(1, 91)},
        "kinetics": dict(enumerate(R3D_18_Weights.DEFAULT.meta["categories"])),
    }


_TABLE = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
PUBLISHED = {name: Published(name, **row) for name, row in _TABLE.items()}


def find_by_name(name: str) -> Published | None:
    """Returns the model of this name. That of a zoo's config may end in .yaml or .py."""
    return PUBLISHED.get(re.sub(r"\.(yaml|py)$", "", name))


def find_by_file(path: Path) -> Published | None:
    """Returns the model whose file is published under the name of ``path`` or of its target."""
    names = [re.sub(_COPY_NUMBER, "", own.name) for own in (path, path.resolve())]
    for published in PUBLISHED.values():
        if published.address and Path(published.address).name in names:
            return published
    return None


def licence_of(source: str) -> str:
    """Returns the licence of the weights with this name, address or path, or "" if unknown."""
    published = find_by_name(source) or find_by_file(Path(source))
    return published.licence if published else ""


def set_config(weights: Weights, name: str, values: dict[str, Any]) -> None:
    """Makes ``weights`` a whole model.

    Args:
        weights: Its ``config`` and ``settings`` are set.
        name: The config file that builds the model.
        values: What differs from that file.
    """
    from ..config import default_config, flatten, read_config
    from ..config.load import checked_values

    config: dict[str, Any] = {}
    for source in read_config(name):
        config |= checked_values(source)
    config = {key: value for key, value in config.items() if re.match(_MODEL_KEYS, key)} | values
    complete = flatten(default_config()) | config
    weights.config = config
    weights.settings |= {key: complete[key] for key in RECORDED_KEYS}
    weights.standardized = False
