"""Runs a trained model on new files, and draws what it finds."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog
from PIL import Image, ImageOps

from ..data.dataset import Dataset, Record
from ..data.findings import Findings
from ..data.image import read_image
from ..data.labelled import IMAGE_SUFFIXES, VIDEO_SUFFIXES, media_files
from ..data.shapeset_stream import SHAPESET
from ..data.sources import read_dataset
from ..errors import InputError
from ..evaluation.classification import top_classes
from ..evaluation.pictures import draw_objects, draw_strip, with_caption, worth_drawing
from ..files import require_folder, write_json
from .array_data import fitted_to, require_same_input
from .datasets import check_files
from .distributed import World
from .inference import predict_dataset
from .request import Request
from .tasks import Task, task_of
from .trained import Trained

logger = logging.getLogger(__name__)

_PICTURE_ENDING = "_pred.png"
_LIST_SUFFIXES = (".json", ".csv", ".tsv", ".txt", ".gz")


def predict(request: Request, inputs: Sequence[str], out: Path, threshold: float) -> list[tuple[str, str]]:
    """Writes the predictions and a picture of each file. Returns the files that failed, with reasons."""
    trained = Trained.open(request)
    cfg, task = trained.cfg, task_of(trained.cfg)
    classes = trained.class_names or _unnamed_classes(trained)
    dataset = _gather(inputs, task, request.root or "", out)
    require_same_input(cfg, dataset)
    check_files(dataset, request.skip_bad)
    _label_with(dataset, classes, trained.weights.category_ids)
    dataset.kind = task.kind
    world = World()
    model = trained.build(classes).to(world.device(cfg.MODEL.DEVICE))
    require_folder(out)

    dataset, predictions = predict_dataset(cfg, model, dataset, world)
    write_json(out / task.predictions_file, task.entries(dataset, predictions))
    if dataset.in_memory:  # Rows by the thousand, and no files to draw.
        logger.info(f"Wrote {out / task.predictions_file}.")
        return dataset.skipped
    targets = _picture_paths(dataset.records, out)
    for record, prediction, target in zip(dataset.records, predictions, targets, strict=True):
        picture, summary = _depict(dataset, record, prediction, threshold)
        picture.save(target)
        logger.info(f"{record['name']}: {summary}")
    logger.info(f"Wrote {out / task.predictions_file} and {len(targets)} pictures.")
    return dataset.skipped


def _unnamed_classes(trained: Trained) -> list[str]:
    """Weights from elsewhere have no names, but their config's registered dataset may."""
    numbered = trained.classes_for(None)
    for name in trained.cfg.DATASETS.TRAIN:
        names = MetadataCatalog.get(name).get("thing_classes", []) if name in DatasetCatalog else []
        if len(names) == len(numbered):
            return list(names)
    return numbered


def _gather(inputs: Sequence[str], task: Task, root: str, out: Path) -> Dataset:
    """Files and folders of files, or one dataset, whose image ids then carry over to the results."""
    wanted, suffixes = ("videos", VIDEO_SUFFIXES) if task.kind == "video" else ("images", IMAGE_SUFFIXES)
    if any(
        name == SHAPESET or name in DatasetCatalog or name.lower().endswith(_LIST_SUFFIXES) for name in inputs
    ):
        if len(inputs) > 1:
            raise InputError("Give one dataset, or any number of files and folders, but not both.")
        dataset = fitted_to(task, read_dataset(inputs[0], root))
        dataset.findings.require_sound()
        dataset.findings.notes.clear()  # They are about annotations, which are not used here.
        unfit = dataset.in_memory and dataset.kind != task.kind
        if unfit or (dataset.kind == "video") != (task.kind == "video"):
            raise InputError(f"The model is {task.model_name}, but {inputs[0]} lists no {wanted}.")
        records = dataset.records
    else:
        paths = [path for name in inputs for path in _expand(Path(name).expanduser(), suffixes, wanted, out)]
        records = [{"file_name": str(path.absolute()), "name": str(path)} for path in dict.fromkeys(paths)]
        dataset = Dataset(f"The {wanted}", "files", records, [], Findings(f"The {wanted}"))
    for number, record in enumerate(records, 1):
        record.setdefault("image_id", number)
        record.pop("label", None)
    return dataset


def _expand(path: Path, suffixes: Any, wanted: str, out: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    if not path.is_dir():
        return [path]
    found = [file for file in media_files(path) if file.suffix.lower() in suffixes]
    found = [
        f for f in found if not (f.name.endswith(_PICTURE_ENDING) and f.parent.resolve() == out.resolve())
    ]
    if not found:
        raise InputError(f"There are no {wanted} in {path}.")
    return found


def _label_with(dataset: Dataset, classes: list[str], trained_ids: Sequence[Any]) -> None:
    """Results use the input's own category ids where it is a COCO file, or else the training data's."""
    ids = dict(zip(dataset.classes, dataset.category_ids, strict=False))
    if any(name in ids for name in classes):
        # A class that the input lacks gets an id that none of its own has.
        spare = 1 + max((number for number in ids.values() if isinstance(number, int)), default=0)
        dataset.category_ids = [ids.get(name, spare + label) for label, name in enumerate(classes)]
    else:
        known = trained_ids and None not in trained_ids
        dataset.category_ids = list(trained_ids if known else range(1, len(classes) + 1))
    dataset.classes = classes


def _picture_paths(records: Sequence[Record], out: Path) -> list[Path]:
    """Files of one name in different folders get different pictures."""
    taken: set[str] = set()
    paths = []
    for number, record in enumerate(records, 1):
        stem = Path(record["file_name"]).stem
        while stem.casefold() in taken:
            stem = f"{stem}_{number}"
        taken.add(stem.casefold())
        paths.append(out / f"{stem}{_PICTURE_ENDING}")
    return paths


def _depict(dataset: Dataset, record: Record, prediction: Any, threshold: float) -> tuple[Image.Image, str]:
    path = record["file_name"]
    if dataset.kind == "coco":
        image = read_image(path, (record["height"], record["width"]) if "height" in record else None)
        objects = worth_drawing(prediction, threshold)
        counts = Counter(dataset.classes[item["category_id"]] for item in objects)
        summary = ", ".join(f"{count} {name}" for name, count in counts.most_common())
        return draw_objects(
            image, objects, dataset.classes
        ), summary or f"nothing scores {threshold:g} or more"
    summary = ", ".join(
        f"{top['class']} {top['score']:.0%}" for top in top_classes(prediction, dataset.classes)
    )
    if dataset.kind == "video":
        return with_caption(draw_strip(path), summary), summary
    return with_caption(ImageOps.contain(Image.fromarray(read_image(path)), (640, 640)), summary), summary
