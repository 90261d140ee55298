"""Our config keys, and loading and checking of config files."""

from .keys import add_gn_config, as_lists, flatten, get_value, set_value
from .load import SHIPPED_CONFIGS, load_settings
from .settings import Changes, Settings, changed

__all__ = [
    "SHIPPED_CONFIGS",
    "Changes",
    "Settings",
    "add_gn_config",
    "as_lists",
    "changed",
    "flatten",
    "get_value",
    "load_settings",
    "set_value",
]
