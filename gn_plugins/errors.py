"""The exceptions that stand for a mistake in the user's input."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass


class InputError(ValueError):
    """A mistake that the user can fix. The command line prints it without a traceback."""


class UnreadableFile(InputError):
    """An image or a video that cannot be decoded whole."""

    def __init__(self, path: object, reason: str) -> None:
        super().__init__(str(path), reason)
        self.path = str(path)
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"


class DamagedFile(InputError):
    """A weights file whose bytes are cut short or changed."""


@dataclass(eq=False)
class Diverged(InputError):
    """Training gave a loss or weights that are not finite."""

    finding: str
    details: str = "."

    def __str__(self) -> str:
        return self.finding + self.details


@dataclass(eq=False)
class PoorConversion(InputError):
    """A converted model whose agreement with its BN model is below the minimum."""

    agreement: float
    floor: float
    remedies: Sequence[str]

    def explained(self, option: str) -> str:
        """Returns the message. ``option`` is how the user sets the minimum, up to its value."""
        return (
            f"The GN copy's agreement with the BN model is {self.agreement:.2f}, "
            f"below the minimum of {self.floor:g}. Try this: {'; '.join(self.remedies)}. "
            f"To accept the copy as it is, add: {option}0"
        )

    def __str__(self) -> str:
        return self.explained("min_agreement=")


class Stopped(KeyboardInterrupt):
    """The run was asked to stop, and has saved. Carries the signal's number and a message."""


def require_one_of(key: str, value: object, choices: Collection[object], hint: str = "") -> None:
    """Raises ``InputError`` unless the ``value`` of the setting ``key`` is among ``choices``."""
    if value not in choices:
        raise InputError(f"{key} is {value!r}; use one of {', '.join(map(str, choices))}.{hint}")


def capped(items: Sequence[object], limit: int = 5, separator: str = ", ") -> str:
    """Lists items for a message.

    Args:
        items: what to list.
        limit: how many of them to show.
        separator: what goes between them.

    Returns:
        The first items and the number of the others, such as "a, b, and 3 more".
    """
    shown = separator.join(map(str, items[:limit]))
    if len(items) > limit:
        shown += f"{separator}and {len(items) - limit} more"
    return shown
