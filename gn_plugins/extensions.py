"""What a user's own file registers with us, and importing that file."""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from fvcore.common.registry import Registry

from .errors import InputError

# Each takes the config and returns the part. INPUT.AUGMENTATIONS and HOOKS list the names to use.
AUGMENTATIONS, HOOKS = Registry("AUGMENTATIONS"), Registry("HOOKS")
# Each adds keys to a config, like the add_*_config of detectron2's projects.
CONFIG_KEYS: list[Callable[[Any], None]] = []
IMPORT_HINT = "If it is from your own code, add --import FILE.py."


def register_config(add_keys: Callable[[Any], None]) -> Callable[[Any], None]:
    """Registers ``add_keys(cfg)``, which is called on every config before a file is read into it."""
    CONFIG_KEYS.append(add_keys)
    return add_keys


def registered(registry: Registry, names: Sequence[str]) -> list[Callable[[Any], Any]]:
    for name in names:
        if name not in registry:
            raise InputError(f"{name} is not registered. {IMPORT_HINT}")
    return [registry.get(name) for name in names]


def import_parts(names: Sequence[str]) -> None:
    """Each is a module or a .py file. A file's folder joins the path, as when Python runs it."""
    for name in names:
        path = Path(name).expanduser().resolve()
        if name.endswith(".py") and not path.is_file():
            raise InputError(f"There is no file {name} to import.")
        folder, module = (path.parent, path.stem) if name.endswith(".py") else (Path.cwd(), name)
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
        try:
            found = import_module(module)
        except ModuleNotFoundError as error:
            raise InputError(f"{name} cannot be imported: {error}") from None
        if name.endswith(".py") and Path(found.__file__ or "").resolve() != path:
            raise InputError(f"{name} has the name of another module, {found.__file__}. Rename it.")
