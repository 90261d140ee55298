"""The exceptions that stand for a mistake in the user's input."""

from collections.abc import Sequence


class InputError(ValueError):
    """A mistake in the input that the user can fix. The command line prints it without a traceback."""


class UnreadableFile(InputError):
    """An image or a video that cannot be decoded whole."""

    def __init__(self, path: object, reason: str) -> None:
        super().__init__(str(path), reason)
        self.path, self.reason = str(path), reason

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"


class DamagedFile(InputError):
    """A weights file whose bytes are cut short or changed."""


class Diverged(InputError):
    """Training gave a loss or weights that are not finite."""

    def __init__(self, finding: str, details: str = ".") -> None:
        super().__init__(finding, details)
        self.finding, self.details = finding, details

    def __str__(self) -> str:
        return self.finding + self.details


class PoorConversion(InputError):
    """A converted model whose agreement with its BN model is below the minimum."""

    def __init__(self, agreement: float, floor: float, remedies: Sequence[str]) -> None:
        super().__init__(agreement, floor, remedies)
        self.agreement, self.floor, self.remedies = agreement, floor, remedies

    def explained(self, option: str, more: str = "") -> str:
        return (
            f"The GN copy's agreement with the BN model is {self.agreement:.2f}, below the minimum of "
            f"{self.floor:g}. "
            f"Try this: {'; '.join(self.remedies)}.{more} To accept the copy as it is, add: {option}0"
        )

    def __str__(self) -> str:
        return self.explained("min_agreement=")


class Stopped(KeyboardInterrupt):
    """The run was asked to stop, and has saved. Carries the signal's number and a message."""


def capped(items: Sequence[object], limit: int = 5, separator: str = ", ") -> str:
    """The first few items for a message, and how many were left out."""
    shown = separator.join(str(item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown}{separator}and {len(items) - limit} more"
