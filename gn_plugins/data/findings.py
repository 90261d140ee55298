"""What is wrong with a dataset, grouped by cause."""

from collections import defaultdict

from ..errors import InputError, capped


class Findings:
    """Errors stop a run; notes say what was mended or left out. Each cause lists where it was met."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.errors: dict[str, list[str]] = defaultdict(list)
        self.notes: dict[str, list[str]] = defaultdict(list)

    def error(self, cause: str, where: str) -> None:
        self.errors[cause].append(where)

    def note(self, cause: str, where: str) -> None:
        self.notes[cause].append(where)

    def require_sound(self) -> None:
        if self.errors:
            raise InputError("\n".join([f"{self.source} cannot be used:", *describe(self.errors)]))


def describe(causes: dict[str, list[str]]) -> list[str]:
    indent = "\n    "
    return [
        f"  {cause} ({len(places)}){indent}{capped(places, 10, indent)}" for cause, places in causes.items()
    ]
