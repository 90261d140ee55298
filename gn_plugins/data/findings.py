"""What is wrong with a dataset, grouped by cause."""

from collections import defaultdict

from ..errors import InputError, capped

_MOST_QUOTED = 80


class Findings:
    """Collects a dataset's problems by cause. Errors stop a run, and notes say what was fixed or skipped."""

    def __init__(self, source: object) -> None:
        self.source = source
        self.errors: dict[str, list[str]] = defaultdict(list)
        self.notes: dict[str, list[str]] = defaultdict(list)
        self.doubts: dict[str, list[str]] = defaultdict(list)

    def error(self, cause: str, where: str) -> None:
        self.errors[cause].append(where)

    def error_at(self, cause: str, line: int, text: str) -> None:
        """In a text file, or with line 0 in a folder."""
        shown = repr(text if len(text) <= _MOST_QUOTED else f"{text[:_MOST_QUOTED]}...")
        self.error(cause, f"line {line} ({shown})" if line else shown)

    def note(self, cause: str, where: str) -> None:
        self.notes[cause].append(where)

    def doubt(self, cause: str, where: str) -> None:
        self.doubts[cause].append(where)

    def settle_doubts(self, tolerated: float) -> None:
        """A few doubtful records are a large dataset's own noise; more are a mistake in its format."""
        rare = sum(map(len, self.doubts.values())) <= tolerated
        for cause, places in self.doubts.items():
            if rare:
                self.notes[f"kept, because there are so few: {cause}"] += places
            else:
                self.errors[cause] += places
        self.doubts.clear()

    def require_sound(self) -> None:
        if self.errors:
            raise InputError("\n".join([f"{self.source} cannot be used:", *describe(self.errors)]))


def describe(causes: dict[str, list[str]]) -> list[str]:
    indent = "\n    "
    return [
        f"  {cause} ({len(places)}){indent}{capped(places, 10, indent)}"
        for cause, places in causes.items()
    ]
