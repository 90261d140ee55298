"""Pascal VOC: an XML file for each image. Corners count from 1 and include both ends."""

from pathlib import Path
from xml.etree import ElementTree

from ..dataset import Dataset
from ..inventory import FileKind, register_file_kind
from ..media import starts_like
from .objects import ObjectCollector, stated_image
from .pairs import read_pairs, take_split
from .source import Source, register_format

# LabelMe's XML has the same root, with polygons in place of boxes.
_VOC = register_file_kind(
    FileKind(
        "Pascal VOC",
        (".xml",),
        starts_like(r"(?s)<annotation[\s>](?:.*<bndbox>|(?!.*<pt>))"),
        per_image=True,
    )
)


@register_format(
    lambda source: source.inventory.of_kind(_VOC), lambda source: read_pairs(source, _VOC)
)
def read_voc(source: Source) -> Dataset:
    objects = ObjectCollector(source)
    for pair in take_split(source, read_pairs(source, _VOC)):
        if pair.labels is not None:
            with objects.reading(pair.labels, "whole Pascal VOC annotations"):
                _add_image(objects, pair.labels, pair.image)
        elif pair.listed:
            objects.findings.error("listed images that have no XML file", pair.files[0].name)
        else:
            objects.unlabelled.append(pair.files[0])
    return objects.dataset()


def _add_image(objects: ObjectCollector, path: Path, image: Path | None) -> None:
    tree = ElementTree.parse(path)
    # Files are often renamed after labelling, so the XML file's name outranks the one within it.
    image = image or stated_image(objects.source, path, tree.findtext("filename"))
    width = float(tree.findtext("size/width") or 0)
    height = float(tree.findtext("size/height") or 0)
    if not objects.add_image(image, width, height):
        return
    for item in tree.iterfind("object"):  # An object's parts have boxes too, and are no objects.
        if _is_rotated(item):
            objects.findings.error("rotated boxes are not supported; draw them upright", path.name)
            continue
        sides = ("xmin", "ymin", "xmax", "ymax")
        left, top, right, bottom = (float(item.findtext(f"bndbox/{side}", "")) for side in sides)
        corners = (max(left - 1, 0), max(top - 1, 0), right, bottom)
        difficult = item.findtext("difficult", "0").strip().lower() in ("1", "true")
        objects.add(item.findtext("name"), corners, crowd=difficult)
        if difficult:
            objects.findings.note("difficult objects: not trained on, and ignored in AP", path.name)


def _is_rotated(item: ElementTree.Element) -> bool:
    """As roLabelImg or CVAT writes it. CVAT's box is the one before the rotation."""
    rotation = item.findtext("attributes/attribute[name='rotation']/value") or 0
    return item.find("robndbox") is not None or float(rotation) % 180 != 0
