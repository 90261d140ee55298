"""gn-plugins check"""

from argparse import ArgumentParser, Namespace
from collections import Counter
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING

from ..errors import InputError
from .arguments import DATA_HELP, add_root
from .console import print_table

if TYPE_CHECKING:
    from ..data.dataset import Dataset


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=DATA_HELP)
    parser.add_argument(
        "--out", type=Path, help="draw a contact sheet: a .png or .jpg file, or a folder for it"
    )
    add_root(parser)


def run(arguments: Namespace) -> int:
    from ..data.findings import describe
    from ..data.sources import read_dataset
    from ..data.verify import report_skipped, verify_files
    from ..engine.datasets import require_objects
    from ..evaluation.fonts import keyed
    from ..evaluation.pictures import write_contact_sheet

    dataset = read_dataset(arguments.data, arguments.root or "")
    verify_files(dataset)
    report_skipped(dataset)
    _print_summary(dataset)
    if dataset.findings.notes:
        print("Notes:", *describe(dataset.findings.notes), sep="\n")
    if arguments.out is not None and dataset.records:
        if dataset.in_memory:
            raise InputError(f"{arguments.data} has no image files for a contact sheet. Leave out --out.")
        print(f"Wrote {write_contact_sheet(dataset, arguments.out.expanduser())}")
        if key := [name for name in keyed(dataset.classes) if name not in dataset.classes]:
            print(f"No font here can draw these classes, so the picture numbers them: {', '.join(key)}")
    dataset.findings.require_sound()
    if dataset.kind == "coco":
        require_objects(dataset)
    print("The data is ready to use.")
    return 0


def _print_summary(dataset: "Dataset") -> None:
    records, objects = dataset.records, dataset.objects()
    noun = {"video": "videos", "vector": "vectors"}.get(dataset.kind, "images")
    print(f"{len(records)} {noun} of {len(dataset.classes)} classes, and {len(dataset.skipped)} bad files\n")
    if dataset.kind == "coco":
        counts = Counter(item["category_id"] for item in objects)
        masks = Counter(item["category_id"] for item in objects if "segmentation" in item)
        crowds = Counter(item["category_id"] for item in objects if item["iscrowd"])
        images = Counter(
            label for r in records for label in {item["category_id"] for item in r["annotations"]}
        )
        rows = [[name, counts[i], masks[i], crowds[i], images[i]] for i, name in enumerate(dataset.classes)]
        print_table(rows, ["class", "objects", "masks", "crowds", "images"])
    elif counts := Counter(record["label"] for record in records):
        labels = sorted(counts) if dataset.numbered else range(len(dataset.classes))
        print_table([[dataset.classes[label], counts[label]] for label in labels], ["class", noun])

    sizes = {
        key: [record[key] for record in records if key in record] for key in ("width", "height", "frames")
    }
    sizes["values"] = [record["values"].size for record in records if "values" in record]
    sizes["object size"] = [round((item["bbox"][2] * item["bbox"][3]) ** 0.5) for item in objects]
    if rows := [
        [name, min(values), round(median(values)), max(values)] for name, values in sizes.items() if values
    ]:
        print_table(rows, ["", "least", "median", "most"])
