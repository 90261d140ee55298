"""Pascal VOC: an XML file for each image. Corners count from 1 and include both ends."""

from pathlib import Path
from xml.etree import ElementTree

from ..dataset import Dataset
from ..media import IMAGE_SUFFIXES, locate
from .objects import Objects, first_file
from .source import SPLITS, Source, head_of, register_format, text_lines

_FOLDERS = ("annotations", "labels", "xml", "xmls")


def _recognises(source: Source) -> bool:
    heads = map(head_of, source.files(".xml", *_FOLDERS)[:3])
    return any("<annotation>" in head or "<annotation " in head for head in heads)


def _lists(source: Source) -> dict[str, Path]:
    """The splits count only where there is a list to train on."""
    lists = {SPLITS[p.stem]: p for p in source.path.glob("ImageSets/Main/*.txt") if p.stem in SPLITS}
    return lists if "train" in lists else {}


@register_format(_recognises, _lists)
def read_voc(source: Source) -> Dataset:
    objects, files = Objects(source), {path.stem: path for path in source.files(".xml", *_FOLDERS)}
    listed = [line for _, line in text_lines(_lists(source)[source.split])] if source.split else list(files)
    tops = [source.root] if source.root else [source.path, source.path.parent]
    folders = [top / name for top in tops for name in ("JPEGImages", "images", "") if (top / name).is_dir()]
    for stem in listed:
        if stem not in files:
            objects.findings.error("ImageSets lists images that have no XML file", stem)
            continue
        with objects.reading(files[stem], "whole Pascal VOC annotations"):
            _add_image(objects, files[stem], folders)
    return objects.dataset()


def _add_image(objects: Objects, path: Path, folders: list[Path]) -> None:
    tree = ElementTree.parse(path)
    # Files are often renamed after labelling, so the XML file's own name outranks the name within it.
    found = (
        Path(own)
        for own, exists in (locate(str(folder), path.stem, IMAGE_SUFFIXES) for folder in folders)
        if exists
    )
    image = next(found, None) or first_file(folders, (tree.findtext("filename") or path.stem).strip())
    if not objects.add_image(
        image, *(float(tree.findtext(f"size/{side}") or 0) for side in ("width", "height"))
    ):
        return
    for item in tree.iterfind("object"):  # An object's parts have boxes too, and are no objects.
        left, top, right, bottom = (
            float(item.findtext(f"bndbox/{side}", "")) for side in ("xmin", "ymin", "xmax", "ymax")
        )
        difficult = item.findtext("difficult", "0").strip().lower() in ("1", "true")
        objects.add(
            item.findtext("name"), (max(left - 1, 0), max(top - 1, 0), right, bottom), crowd=difficult
        )
        if difficult:
            objects.findings.note("difficult objects: not trained on, and ignored in AP", path.name)
