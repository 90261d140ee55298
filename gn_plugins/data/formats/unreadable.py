"""Formats that we cannot read. Each is refused by its name, so that it is not taken for another."""

from ...errors import InputError
from ..dataset import Dataset
from ..inventory import FileKind, kind_of, register_file_kind
from ..media import MEDIA_SUFFIX_PATTERN, starts_like
from .source import Source, register_format

_CONVERT = "Export it as COCO, YOLO or Pascal VOC."
_UNKNOWN = "annotations of an unknown form"
_BOXES = "a table of boxes"
_NUMBER = r"-?[\d.]+"
_GAP = r'[,;|\t "]+'
# The columns come in any order. A classifier's list may give a region too, as Roi.X1 and so on.
_BOX_HEADER = (
    r"^(?=.*(?:file|image|img|path))(?=.*\b(?:x_?min\b|(?<![./-])x_?1?(?![\w./-])))"
    r".*\b(?:y_?max|y_?2|h|height)\b"
)
# Without a header, as for keras-retinanet: an image, perhaps its class, and four numbers that are
# no one-hot row. Lines of one cell may come first, such as a title or an image without objects.
_BOX_ROW = (
    rf"\A(?:[^,;|\t\n]*[,;|\t]*\n)*.*(?:{MEDIA_SUFFIX_PATTERN})(?!(?:{_GAP}[01])+$)"
    rf"(?:[,;\t][^,;\t\n]+)?(?:{_GAP}{_NUMBER}){{4}}"
)


def _unsupported(name: str, suffix: str, evidence: str, remedy: str = _CONVERT) -> None:
    """``evidence`` is a regular expression for the start of such a file."""
    register_file_kind(FileKind(name, (suffix,), starts_like(evidence), remedy))


# The last is asked first.
_unsupported(
    _UNKNOWN,
    ".json",
    r'(?s)\A(?!.*"score").*"(?:(?:bbox|points|polygon|vertices)"\s*:\s*\[|x_?min")',
)
_unsupported(_UNKNOWN, ".xml", r"<(?:bndbox|bbox|box|polygon|xmin)[\s>]")
_unsupported(_UNKNOWN, ".txt", rf"(?m)\A\s*[^\s.]+(?:[ ,\t]+{_NUMBER}){{4}}")
_unsupported("CVAT's XML", ".xml", r"<annotations>")
_unsupported("LabelMe's XML", ".xml", r"(?s)<annotation[\s>].*<pt>")
_unsupported("CreateML", ".json", r'(?s)\A\s*\[.*"coordinates"')
_unsupported("Label Studio's own JSON", ".json", r'(?s)\A\s*\[.*"(from_name|annotation_id)"')
_unsupported("Datumaro", ".json", r'"dm_format_version"|(?s:\A\s*\{.*"items".*"annotations")')
_unsupported("Supervisely", ".json", r'"geometry_config"|"geometryType"')
_unsupported(_BOXES, ".csv", f"(?im){_BOX_HEADER}|{_BOX_ROW}")
_unsupported(_BOXES, ".tsv", f"(?im){_BOX_HEADER}|{_BOX_ROW}")
_unsupported(_BOXES, ".txt", f"(?im){_BOX_ROW}")  # A README may describe such a header.
_unsupported(
    "VIA's CSV", ".csv", r"\A.*region_shape_attributes", "Export it from VIA as JSON or COCO."
)
_unsupported("KITTI", ".txt", rf"\A\s*\S+ [\d.]+ \d( {_NUMBER}){{12}}")
_unsupported(
    "DOTA's rotated boxes (labelTxt)", ".txt", rf"(?m)^(?:{_NUMBER} ){{8}}[^\W\d]\S* \d\s*$"
)

# Beside a dataset, these are usually the same data in another form.
_ARCHIVES = {
    ".tfrecord": f"TFRecord. {_CONVERT}",
    ".parquet": "Parquet. Save its images in a folder for each class, or as COCO.",
    ".zip": "a zip archive. Unpack it, and give the folder.",
}


def _refusal(source: Source) -> str | None:
    if not source.path.is_file():
        return None
    kind = kind_of(source.path)
    if kind is not None and kind.per_image:
        return f"one file of {kind.name}. Give the folder of all the files."
    if kind is None or kind.name == _UNKNOWN or not kind.remedy:
        return _ARCHIVES.get(source.path.suffix.lower())
    return f"{kind.name}. {kind.remedy}"


@register_format(_refusal)
def refuse(source: Source) -> Dataset:
    raise InputError(f"{source.name} is in an unsupported format: {_refusal(source)}")
