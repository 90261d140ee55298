"""What a format's reader is given, and the list of the readers."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import InputError, capped
from ...files import read_json, read_text
from ..dataset import Dataset
from ..findings import Findings
from ..inventory import Inventory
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
    # False if only the files are wanted, as by predict.
    needs_labels: bool = True

    @property
    def path(self) -> Path:
        return Path(self.name)

    @property
    def is_json(self) -> bool:
        return self.path.suffix.lower() == ".json" and self.path.is_file()

    @cached_property
    def json(self) -> Any:
        """The contents of a .json file, parsed once for all formats. None for any other source."""
        if self.is_json:
            return read_json(self.path)
        return None

    @cached_property
    def entries(self) -> list[Path]:
        """What a folder holds, without hidden files. Empty for a file."""
        if not self.path.is_dir():
            return []
        return [Path(entry) for entry in visible_entries(self.name)]

    @cached_property
    def inventory(self) -> Inventory:
        """Every file in and below a folder. Empty for a file."""
        return Inventory(self.path)

    @cached_property
    def findings(self) -> Findings:
        """The problems that its reader has found so far."""
        return Findings(self.name)

    def root_or(self, *folders: Path) -> Sequence[Path]:
        """Returns where to look for images: in the user's root if given, or else in ``folders``."""
        if self.root:
            return [self.root]
        return folders

    def require_one(self, files: Sequence[Path], what: str) -> Path:
        """Returns the only one of ``files``. Raises ``InputError`` if there are more."""
        if len(files) > 1:
            raise InputError(f"{self.name} has several {what}. Give one of them: {capped(files)}.")
        return files[0]

    def require_supported(self) -> None:
        """Raises ``InputError`` if the folder has annotations in a format that nothing reads."""
        for path, kind in self.inventory.annotations.items():
            if kind.remedy:
                raise InputError(f"{path} is in an unsupported format: {kind.name}. {kind.remedy}")


Reader = Callable[[Source], Dataset]


class Format(NamedTuple):
    recognises: Callable[[Source], object]
    read: Reader
    splits: Callable[[Source], Collection[str]]


FORMATS: list[Format] = []


def register_format(
    recognises: Callable[[Source], object],
    splits: Callable[[Source], Collection[str]] = lambda _: (),
) -> Callable[[Reader], Reader]:
    """Returns a decorator that registers a reader, which turns a ``Source`` into a ``Dataset``.

    Args:
        recognises: Returns a true value for a source in this format. The format registered last is
            asked first.
        splits: Returns which of "train", "val" and "test" a source has. The reader then finds the
            requested one in ``source.split``.
    """

    def register(read: Reader) -> Reader:
        FORMATS.insert(0, Format(recognises, read, splits))
        return read

    return register


@lru_cache(1)
def format_of(source: Source) -> Format:
    """Returns the latest registered format that recognises ``source``.

    It is decided once, since a format may add files to the inventory that another would recognise.
    """
    return next(known for known in FORMATS if known.recognises(source))


def splits_of(source: Source) -> list[str]:
    """Returns which of "train", "val" and "test" a source has, in this order."""
    available = format_of(source).splits(source)
    return [split for split in ("train", "val", "test") if split in available]


def read_source(source: Source) -> Dataset:
    """Reads a source with the reader of its format.

    Args:
        source: If it names no split, the first that it has of train, val and test is read.

    Returns:
        The dataset. Problems with single records are in its findings, and are not raised.
    """
    splits = splits_of(source)
    if source.split and source.split not in splits:
        raise InputError(
            f"{source.name} has no split {source.split!r}. It has: {', '.join(splits) or 'none'}."
        )
    if splits and not source.split:
        source.split = splits[0]
    return format_of(source).read(source)


def text_lines(path: Path) -> list[tuple[int, str]]:
    """Returns the number and the text of each line that is not blank."""
    return [(number, line) for number, line in enumerate(stripped_lines(path), 1) if line]


def stripped_lines(path: Path) -> list[str]:
    """Returns the lines of a text file without their padding, up to the last that is not blank."""
    return [line.strip() for line in read_text(path).rstrip().splitlines()]
