"""Formats that we cannot read. Each is refused by its name, so that it is never taken for another."""

from ...errors import InputError
from ..dataset import Dataset
from ..inventory import FileKind, kind_of, register_file_kind
from ..media import starts_like
from .source import Source, register_format

_CONVERT = "Export it as COCO, YOLO or Pascal VOC."
_UNKNOWN = "annotations of an unknown form"
_NUMBER = r"-?[\d.]+"
# A suffix, what the start of such a file shows, the format's name, and the remedy. The last is asked first.
_UNSUPPORTED = [
    (
        ".json",
        r'(?s)\A(?!.*"score").*"(?:(?:bbox|points|polygon|vertices)"\s*:\s*\[|x_?min")',
        _UNKNOWN,
        _CONVERT,
    ),
    (".xml", r"<(?:bndbox|bbox|box|polygon|xmin)[\s>]", _UNKNOWN, _CONVERT),
    (".txt", rf"(?m)\A\s*[^\s.]+(?:[ ,\t]+{_NUMBER}){{4}}", _UNKNOWN, _CONVERT),
    (".xml", r"<annotations>", "CVAT's XML", _CONVERT),
    (".xml", r"(?s)<annotation[\s>].*<pt>", "LabelMe's XML", _CONVERT),
    (".json", r'(?s)\A\s*\[.*"coordinates"', "CreateML", _CONVERT),
    (".json", r'(?s)\A\s*\[.*"(from_name|annotation_id)"', "Label Studio's own JSON", _CONVERT),
    (".json", r'"dm_format_version"|(?s:\A\s*\{.*"items".*"annotations")', "Datumaro", _CONVERT),
    (".json", r'"geometry_config"|"geometryType"', "Supervisely", _CONVERT),
    (
        ".csv",
        r"(?i)\A(?=.*(file|image|path)).*\bx_?min\b.*\by_?max\b",
        "a table of boxes",
        _CONVERT,
    ),
    (".csv", r"\A.*region_shape_attributes", "VIA's CSV", "Export it from VIA as JSON or COCO."),
    (".txt", rf"\A\s*\S+ [\d.]+ \d( {_NUMBER}){{12}}", "KITTI", _CONVERT),
    (
        ".txt",
        rf"(?m)^(?:{_NUMBER} ){{8}}[^\W\d]\S* \d\s*$",
        "DOTA's rotated boxes (labelTxt)",
        _CONVERT,
    ),
]
for _suffix, _evidence, _name, _remedy in _UNSUPPORTED:
    register_file_kind(FileKind(_name, (_suffix,), starts_like(_evidence), _remedy))

# Beside a dataset, these are usually the same data in another form.
_ARCHIVES = {
    ".tfrecord": f"TFRecord. {_CONVERT}",
    ".parquet": "Parquet. Save its images in a folder for each class, or as COCO.",
    ".zip": "a zip archive. Unpack it, and give the folder.",
}


def _refusal(source: Source) -> str | None:
    if source.path.is_dir():
        if any(path.is_dir() for path in source.entries):
            return None
        found = (_ARCHIVES.get(path.suffix.lower()) for path in source.entries)
        return next(filter(None, found), None)
    kind = kind_of(source.path)
    if kind is not None and kind.per_image:
        return f"one file of {kind.name}. Give the folder of all the files."
    if kind is None or kind.name == _UNKNOWN or not kind.remedy:
        return _ARCHIVES.get(source.path.suffix.lower())
    return f"{kind.name}. {kind.remedy}"


@register_format(lambda source: _refusal(source) is not None)
def refuse(source: Source) -> Dataset:
    raise InputError(f"{source.name} is in an unsupported format: {_refusal(source)}")
