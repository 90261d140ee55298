"""Our config keys, and loading and checking of config files."""

from .keys import add_gn_config, as_lists, flatten, get_value, set_value
from .load import SHIPPED_CONFIGS, load_config
from .validate import validate

__all__ = [
    "SHIPPED_CONFIGS",
    "add_gn_config",
    "as_lists",
    "flatten",
    "get_value",
    "load_config",
    "set_value",
    "validate",
]
