"""What a user's own file registers with us, and importing that file."""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from fvcore.common.registry import Registry

from .errors import InputError

if TYPE_CHECKING:
    from detectron2.config import CfgNode

AddKeys = Callable[["CfgNode"], None]

# Each takes the config and returns the part. INPUT.AUGMENTATIONS and HOOKS list the names to use.
AUGMENTATIONS = Registry("AUGMENTATIONS")
HOOKS = Registry("HOOKS")
# Each adds keys to a config, like the add_*_config of detectron2's projects.
CONFIG_KEYS: list[AddKeys] = []
IMPORT_HINT = "If it is from your own code, add --import FILE.py."


def register_config(add_keys: AddKeys) -> AddKeys:
    """Registers a function that adds your own keys to the config. Use it as a decorator.

    Args:
        add_keys: is called with every config, before a file is read into it.

    Returns:
        ``add_keys`` itself.
    """
    CONFIG_KEYS.append(add_keys)
    return add_keys


def registered(registry: Registry, names: Sequence[str]) -> list[Callable]:
    """Looks up a user's parts.

    Args:
        registry: ``AUGMENTATIONS`` or ``HOOKS``.
        names: those that the config lists. An unknown one raises ``InputError``.

    Returns:
        For each name, the function that builds the part from a config.
    """
    for name in names:
        if name not in registry:
            raise InputError(f"{name} is not registered. {IMPORT_HINT}")
    return [registry.get(name) for name in names]


def import_parts(names: Sequence[str]) -> None:
    """Imports a user's code, so that it can register its parts.

    Args:
        names: modules or .py files. A file's folder joins ``sys.path``, as when Python runs it.
    """
    for name in names:
        path = Path(name).expanduser().resolve()
        if not name.endswith(".py"):
            folder = Path.cwd()
            module = name
        elif path.is_file():
            folder = path.parent
            module = path.stem
        else:
            raise InputError(f"There is no file {name} to import.")
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
        try:
            found = import_module(module)
        except ModuleNotFoundError as error:
            raise InputError(f"{name} cannot be imported: {error}") from None
        if name.endswith(".py") and Path(found.__file__ or "").resolve() != path:
            raise InputError(f"{name} has the name of another module, {found.__file__}. Rename it.")
