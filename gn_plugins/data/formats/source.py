"""What a format's reader is given, and the list of the readers."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import InputError
from ...files import read_json
from ..dataset import Dataset
from ..media import visible_entries

# Our name for each word by which exports name a split.
SPLITS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


@dataclass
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
        return read_json(self.path) if self.path.suffix.lower() == ".json" and self.path.is_file() else None

    @cached_property
    def entries(self) -> list[Path]:
        """What a folder holds, without hidden files. Empty for a file."""
        return [Path(entry.path) for entry in visible_entries(self.name)] if self.path.is_dir() else []

    def files(self, suffix: str, *folders: str) -> list[Path]:
        """Those with this suffix in the folder itself, or else in its subfolders of these names."""
        below = [Source(str(path)).entries for path in self.entries if path.name.lower() in folders]
        found = (
            [path for path in paths if path.suffix.lower() == suffix] for paths in (self.entries, *below)
        )
        return next(filter(None, found), [])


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


def head_of(path: Path, size: int = 2**16) -> str:
    """The start of a file, as evidence of its format."""
    with path.open("rb") as file:
        return file.read(size).decode("utf-8-sig", "replace")


def text_lines(path: Path) -> list[tuple[int, str]]:
    """The number and the text of each line that is not blank."""
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    return [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]
