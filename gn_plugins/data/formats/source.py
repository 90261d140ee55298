"""What a format's reader is given, and the list of the readers."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import InputError
from ...files import read_json
from ..dataset import Dataset
from ..inventory import FileKind, Inventory
from ..media import visible_entries


@dataclass(eq=False)
class Source:
    """The data that a user has named, as a reader receives it."""

    # An absolute path, or the name of a dataset that has no file.
    name: str
    # Where the images or videos lie, if the user has said so.
    root: Path | None = None
    # A model's own list, which the labels are to be matched to by name.
    classes: Sequence[str] | None = None
    # Of an export that has splits: "train", "val" or "test".
    split: str = ""

    @property
    def path(self) -> Path:
        return Path(self.name)

    @cached_property
    def json(self) -> Any:
        """The contents of a .json file, parsed once for all the formats that look at it. Otherwise None."""
        return (
            read_json(self.path)
            if self.path.suffix.lower() == ".json" and self.path.is_file()
            else None
        )

    @cached_property
    def entries(self) -> list[Path]:
        """What a folder holds, without hidden files. Empty for a file."""
        return (
            [Path(entry.path) for entry in visible_entries(self.name)] if self.path.is_dir() else []
        )

    @cached_property
    def inventory(self) -> Inventory:
        """Every file in and below a folder. Empty for a file."""
        return Inventory(self.path)

    def holds(self, kind: FileKind) -> bool:
        """Whether this is a folder with an annotation file of ``kind`` anywhere below it."""
        return kind in self.inventory.annotations.values()

    def within(self, folder: Path) -> "Source":
        """Returns the source for a subfolder, without walking it again."""
        part = Source(str(folder), self.root, self.classes)
        part.inventory = self.inventory.below(folder)
        return part

    def require_supported(self) -> None:
        """Raises ``InputError`` if the folder has annotations in a format that nothing reads."""
        for path, kind in self.inventory.annotations.items():
            if kind.remedy:
                raise InputError(f"{path} is in an unsupported format: {kind.name}. {kind.remedy}")


Reader = Callable[[Source], Dataset]


class Format(NamedTuple):
    recognises: Callable[[Source], bool]
    read: Reader
    splits: Callable[[Source], Collection[str]]


FORMATS: list[Format] = []


def register_format(
    recognises: Callable[[Source], bool], splits: Callable[[Source], Collection[str]] = lambda _: ()
) -> Callable[[Reader], Reader]:
    """Returns a decorator that registers a reader, which turns a ``Source`` into a ``Dataset``.

    Args:
        recognises: Says whether a source is in this format. The format registered last is asked first.
        splits: Returns which of "train", "val" and "test" a source has. The reader then finds the requested
            one in ``source.split``.
    """

    def register(read: Reader) -> Reader:
        FORMATS.insert(0, Format(recognises, read, splits))
        return read

    return register


def format_of(source: Source) -> Format:
    return next(known for known in FORMATS if known.recognises(source))


def read_source(source: Source) -> Dataset:
    """Without a split named, that is the first that it has of train, val and test."""
    known = format_of(source)
    splits = [split for split in ("train", "val", "test") if split in known.splits(source)]
    if source.split and source.split not in splits:
        raise InputError(
            f"{source.name} has no split {source.split!r}. It has: {', '.join(splits) or 'none'}."
        )
    source.split = source.split or next(iter(splits), "")
    return known.read(source)


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def text_lines(path: Path) -> list[tuple[int, str]]:
    """The number and the text of each line that is not blank."""
    lines = read_text(path).splitlines()
    return [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]
