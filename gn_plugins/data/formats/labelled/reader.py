"""Images or videos with one label each, from class folders, a list file or Kinetics' own CSV."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from PIL import Image

from ....errors import InputError
from ...dataset import Dataset
from ...findings import Findings
from ...inventory import Inventory
from ...media import IMAGE_SUFFIXES, VIDEO_SUFFIXES, is_media_name, suffix_of
from ...records import Record
from ..source import Source, register_format
from .folders import read_class_folders
from .labels import ModelClasses, list_classes
from .list_file import check_duplicates, list_rows
from .rows import Row

Kind = Literal["image", "video"]


@dataclass
class LabelledFiles:
    """`names`, `paths` and `labels` are parallel, and `labels` index `classes`."""

    source: Path
    kind: Kind
    names: list[str]  # as listed
    paths: list[str]  # absolute
    labels: list[int]
    classes: list[str]
    numbered: bool  # the classes are bare indices, with no names known
    missing: list[int]  # positions of the files that do not exist
    ignored: list[str] = field(
        default_factory=list
    )  # files in class folders that are no image or video
    first_lines: dict[int, int] = field(default_factory=dict)  # where a list first uses each label

    def with_classes(self, classes: Sequence[str]) -> "LabelledFiles":
        """The same files, labelled by a model's class list. Refuses a label that has no sure place in it.

        Names match by name. Numbers are indices, unless the model's classes are all named by numerals.
        """
        if list(classes) == self.classes:
            return self
        model, findings, moved = ModelClasses(classes), Findings(self.source), {}
        for label in dict.fromkeys(self.labels):
            name = self.classes[label]
            try:
                moved[label] = (
                    model.index_of_number(label) if self.numbered else model.index_of_name(name)
                )
            except LookupError as cause:
                findings.error_at(str(cause), self.first_lines.get(label, 0), name)
        findings.require_sound()
        return replace(
            self,
            labels=[moved[label] for label in self.labels],
            classes=list(classes),
            numbered=self.numbered
            and list(classes) == [str(index) for index in range(len(classes))],
            first_lines={
                moved[label]: line for label, line in self.first_lines.items() if label in moved
            },
        )


@register_format(lambda _: True)
def read_labelled_dataset(source: Source) -> Dataset:
    source.require_supported()
    return _as_dataset(source, read_labelled(source.path, source.root, source.inventory))


def named_dataset(
    source: Source, rows: list[Row], classes: list[str], kind: Kind | None = None
) -> Dataset:
    """For a format that lists its classes by name."""
    indices, findings = {name: index for index, name in enumerate(classes)}, Findings(source.name)
    for row in rows:
        if row.label not in indices:
            findings.error_at("the label is not among the classes", row.line, row.label)
    findings.require_sound()
    return labelled_dataset(source, rows, classes, indices, False, kind)


def labelled_dataset(
    source: Source,
    rows: list[Row],
    classes: list[str],
    indices: dict[str, int],
    numbered: bool,
    kind: Kind | None,
) -> Dataset:
    """``indices`` has the class of each label as it is written."""
    _check_not_empty(source.path, rows, "lists no files")
    check_duplicates(rows, findings := Findings(source.name))
    findings.require_sound()
    return _as_dataset(source, _files(source.path, rows, classes, indices, numbered, kind))


def _as_dataset(source: Source, files: LabelledFiles) -> Dataset:
    if source.classes is not None:
        files = files.with_classes(source.classes)
    columns = zip(files.paths, files.names, files.labels, strict=True)
    records = [Record(file_name=path, name=name, label=label) for path, name, label in columns]
    dataset = Dataset(
        source.name,
        files.kind,
        records,
        files.classes,
        Findings(source.name),
        numbered=files.numbered,
    )
    for name in files.ignored:
        dataset.findings.note(
            "files that are not images or videos by their extension: left out", name
        )
    dataset.set_aside(dict.fromkeys(files.missing, "no such file"))
    return dataset


def read_labelled(
    source: Path, root: Path | None = None, inventory: Inventory | None = None
) -> LabelledFiles:
    """Read a folder of class folders, or a list whose paths start from `root` or else from its own folder."""
    source = Path(source)
    ignored: list[str] = []
    if source.is_dir():
        rows, classes, ignored = read_class_folders(source, inventory or Inventory(source))
        _check_not_empty(source, rows, "holds no class folders with images or videos")
        indices, numbered = {name: index for index, name in enumerate(classes)}, False
    else:
        rows = list_rows(source, _list_root(source, root))
        _check_not_empty(source, rows, "lists no files")
        classes, indices, numbered = list_classes(rows, Findings(source))
    return replace(_files(source, rows, classes, indices, numbered), ignored=ignored)


def _files(
    source: Path,
    rows: list[Row],
    classes: list[str],
    indices: dict[str, int],
    numbered: bool,
    kind: Kind | None = None,
) -> LabelledFiles:
    return LabelledFiles(
        source=source,
        kind=kind or _kind(source, rows),
        names=[row.name for row in rows],
        paths=[row.path for row in rows],
        labels=[indices[row.label] for row in rows],
        classes=classes,
        numbered=numbered,
        missing=[position for position, row in enumerate(rows) if not row.exists],
        first_lines={indices[row.label]: row.line for row in reversed(rows)},
    )


def _list_root(source: Path, root: Path | None) -> str:
    if not source.exists():
        raise InputError(f"{source}: no such file or folder")
    if is_media_name(source.name):
        raise InputError(f"{source}: one image or video, not a list or a folder of class folders")
    if root is not None and not Path(root).is_dir():
        raise InputError(f"{root}: no such folder")
    return str(Path(source.parent if root is None else root).resolve())


def _check_not_empty(source: Path, rows: list[Row], cause: str) -> None:
    if not rows:
        raise InputError(f"{source}: {cause}")


def _kind(source: Path, rows: list[Row]) -> Kind:
    images = [row for row in rows if suffix_of(row.path) in IMAGE_SUFFIXES]
    videos = [row for row in rows if suffix_of(row.path) in VIDEO_SUFFIXES]
    if images and videos:
        findings = Findings(source)
        cause = (
            f"mixes images ({len(images)}) and videos ({len(videos)}); the less common files are"
        )
        for row in min(images, videos, key=len):
            findings.error_at(cause, row.line, row.name)
        findings.require_sound()
    if images or videos:
        return "image" if images else "video"
    return "image" if _is_image(next((row.path for row in rows if row.exists), "")) else "video"


def _is_image(path: str) -> bool:
    try:
        with Image.open(path) as image:
            return image.format != "MPEG"
    except Image.DecompressionBombError:
        return True
    except OSError:
        return False
