"""Formats that we cannot read. Each is refused by its name, so that it is never taken for another."""

import re

from ...errors import InputError
from ..dataset import Dataset
from .source import Source, head_of, register_format

_CONVERT = "Export it as COCO, YOLO or Pascal VOC."
# A suffix, what the start of such a file shows, the format's name, and the remedy.
_FILES = [
    (".xml", r"<annotations>", "CVAT's XML", _CONVERT),
    (".xml", r"<annotation[ >]", "one file of Pascal VOC", "Give the folder of all the files."),
    (".json", r'\A\s*\{[^\[]*"shapes"', "one file of labelme", "Give the folder of all the files."),
    (".json", r'(?s)\A\s*\[.*"coordinates"', "CreateML", _CONVERT),
    (".json", r'(?s)\A\s*\[.*"(from_name|annotation_id)"', "Label Studio's own JSON", _CONVERT),
    (".json", r'"dm_format_version"|(?s:\A\s*\{.*"items".*"annotations")', "Datumaro", _CONVERT),
    (".json", r'"geometry_config"|"geometryType"', "Supervisely", _CONVERT),
    (".csv", r"(?i)\A(?=.*(file|image|path)).*\bx_?min\b.*\by_?max\b", "a table of boxes", _CONVERT),
    (".csv", r"\A.*region_shape_attributes", "VIA's CSV", "Export it from VIA as JSON or COCO."),
    (".txt", r"\A\s*\S+ [\d.]+ \d -?[\d.]+( -?[\d.]+){11}", "KITTI", _CONVERT),
    (".tfrecord", "", "TFRecord", _CONVERT),
    (".parquet", "", "Parquet", "Save its images in a folder for each class, or as COCO."),
    (".zip", "", "a zip archive", "Unpack it, and give the folder."),
]


def _refusal(source: Source) -> str | None:
    is_file = source.path.is_file()
    # Beside class folders, such a file may be the same data in another form.
    folders = [path.name.lower() for path in source.entries if path.is_dir()]
    if (
        not is_file
        and len({*folders} - {"images", "annotations", "labels", "label_2", "image_2", "ann", "img"}) > 1
    ):
        return None
    for suffix, evidence, name, remedy in _FILES:
        if folders and not evidence:  # An archive beside what was unpacked from it.
            continue
        files = (
            [source.path] * (source.path.suffix.lower() == suffix)
            if is_file
            else source.files(suffix, "annotations", "labels", "label_2", "ann")
        )
        if any(path.is_file() and re.search(evidence, head_of(path, 2**12)) for path in files[:3]):
            return f"{source.name} is in an unsupported format: {name}. {remedy}"
    return None


def _recognises(source: Source) -> bool:
    return _refusal(source) is not None


@register_format(_recognises)
def refuse(source: Source) -> Dataset:
    raise InputError(_refusal(source))
