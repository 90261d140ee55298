"""Our config keys, and the reading and checking of config files."""

from .keys import Values, add_gn_config, as_lists, changed, differing, flatten, get_value, set_value
from .load import SHIPPED_CONFIGS, default_config, read_config
from .sources import ConfigSource, Origin, Proposal, Rule

__all__ = [
    "SHIPPED_CONFIGS",
    "ConfigSource",
    "Origin",
    "Proposal",
    "Rule",
    "Values",
    "add_gn_config",
    "as_lists",
    "changed",
    "default_config",
    "differing",
    "flatten",
    "get_value",
    "read_config",
    "set_value",
]
