"""Where a config's values come from. ``workflows/resolve.py`` decides between them."""

from dataclasses import dataclass
from enum import Enum, IntEnum, auto

from omegaconf import DictConfig

from .keys import Values


class Origin(IntEnum):
    """Who wrote a value."""

    # Our defaults, a shipped config, or the recipe that was chosen for the data.
    PLUGIN = 0
    # The config that a run or a checkpoint has saved.
    RUN = 1
    USER_FILE = 2
    COMMAND_LINE = 3


@dataclass(frozen=True)
class ConfigSource:
    """A config file, a recipe or the command line. It overrides the sources before it.

    Attributes:
        origin: Who wrote it.
        name: What a message calls it, such as the file's path.
        values: Its values by dotted key, as they were written.
        lazy: The contents of a Python config.
    """

    origin: Origin
    name: str
    values: Values
    lazy: DictConfig | None = None


DEFAULTS = ConfigSource(Origin.PLUGIN, "the defaults", {})


class Rule(Enum):
    """How firmly a value is proposed. docs/reference/config.md has the table."""

    # For keys that the user has not set.
    SUGGESTED = auto()
    # A file's value was meant for other data, so only the command line overrides this one.
    ADAPTED = auto()
    # Likewise, but no other value can work.
    DERIVED = auto()
    # No other value can work, and a file that sets one was meant for other weights.
    REQUIRED = auto()
    # The model does not read the key, so the user must not change it.
    IGNORED = auto()
    # Only the user knows the value, and must set it.
    UNKNOWN = auto()


@dataclass(frozen=True)
class Proposal:
    """Values that the data, the weights, the model or the machine call for.

    Attributes:
        rule: What happens to the values that the config has.
        values: The proposed values by dotted key. For ``Rule.UNKNOWN`` they are examples.
        subject: What calls for them, as a message names it.
        note: Logged with the values that change. For ``Rule.UNKNOWN`` it is the error.
    """

    rule: Rule
    values: Values
    subject: str = ""
    note: str = ""
