"""What is wrong with a dataset, grouped by cause."""

from collections import defaultdict

from ..errors import InputError, capped

_MOST_QUOTED = 80


class Findings:
    """Collects a dataset's problems by cause.

    Args:
        source: Names the dataset in the message of ``require_sound``.

    Attributes:
        errors: The places of each cause that stops a run.
        notes: The places of each cause that was fixed or skipped.
        doubts: The places of each cause that is an error only if it is common.
    """

    def __init__(self, source: object) -> None:
        self.source = source
        self.errors: dict[str, list[str]] = defaultdict(list)
        self.notes: dict[str, list[str]] = defaultdict(list)
        self.doubts: dict[str, list[str]] = defaultdict(list)

    def error(self, cause: str, where: str) -> None:
        """Records a problem that stops a run, at a place such as a file's name."""
        self.errors[cause].append(where)

    def error_at(self, cause: str, line: int, text: str) -> None:
        """Records an error at a line of a text file, or with line 0 in a folder."""
        quoted = repr(text[:_MOST_QUOTED])
        self.error(cause, f"line {line} ({quoted})" if line else quoted)

    def note(self, cause: str, where: str) -> None:
        """Records something that was fixed or skipped."""
        self.notes[cause].append(where)

    def doubt(self, cause: str, where: str) -> None:
        self.doubts[cause].append(where)

    def settle_doubts(self, tolerated: float) -> None:
        """Turns up to ``tolerated`` doubts into notes, as a dataset's noise, or all into errors."""
        rare = sum(map(len, self.doubts.values())) <= tolerated
        for cause, places in self.doubts.items():
            if rare:
                self.notes[f"kept, because there are so few: {cause}"] += places
            else:
                self.errors[cause] += places
        self.doubts.clear()

    def require_sound(self) -> None:
        """Raises ``InputError`` with all the errors, if there are any."""
        if self.errors:
            raise InputError("\n".join([f"{self.source} cannot be used:", *describe(self.errors)]))


def describe(causes: dict[str, list[str]]) -> list[str]:
    """Returns an indented paragraph for each cause, with its count and its first places."""
    indent = "\n    "
    return [
        f"  {cause} ({len(places)}){indent}{capped(places, 10, indent)}"
        for cause, places in causes.items()
    ]
