"""What a format's reader is given, and the list of the readers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ...files import read_json
from ..dataset import Dataset


@dataclass
class Source:
    # An absolute path, or the name of a dataset that has no file.
    name: str
    # Where the images or videos lie, if the user has said so.
    root: Path | None = None
    # A model's own list, which the labels are to be matched to by name.
    classes: Sequence[str] | None = None

    @property
    def path(self) -> Path:
        return Path(self.name)

    @cached_property
    def json(self) -> Any:
        """The contents of a .json file, parsed once for all the formats that look at it. Otherwise None."""
        return read_json(self.path) if self.path.suffix.lower() == ".json" and self.path.is_file() else None


Reader = Callable[[Source], Dataset]
FORMATS: list[tuple[Callable[[Source], bool], Reader]] = []


def register_format(recognises: Callable[[Source], bool]) -> Callable[[Reader], Reader]:
    """The reader gets each source that ``recognises`` accepts, before any reader registered earlier."""

    def register(read: Reader) -> Reader:
        FORMATS.insert(0, (recognises, read))
        return read

    return register
