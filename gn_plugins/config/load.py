"""Reads config files and KEY VALUE pairs, and checks their keys and types."""

import ast
import difflib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from ..errors import InputError
from ..extensions import CONFIG_KEYS, IMPORT_HINT
from .keys import Values, flatten, key_defaults
from .lazy import read_lazy, require_no_replaced_key
from .sources import ConfigSource, Origin
from .yaml_file import read_settings

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries the configs inside the package; a clone has them beside it.
SHIPPED_CONFIGS = _PACKAGE / "configs"
if not SHIPPED_CONFIGS.is_dir():
    SHIPPED_CONFIGS = _PACKAGE.parent / "configs"
# Such as train.max_iter=100.
_LAZY_OVERRIDE = re.compile(r"[a-z_][\w.\[\]]*=")


def default_config() -> CfgNode:
    """Returns the defaults of detectron2's keys, of ours, and of those that the user added."""
    cfg = key_defaults()
    for add_keys in CONFIG_KEYS:
        add_keys(cfg)
    cfg.MODEL.DEVICE = "auto"
    return cfg


def read_config(name: str | Path, options: Sequence[str] = ()) -> list[ConfigSource]:
    """Reads a config file.

    Args:
        name: The path of a YAML or Python config, or the name of a shipped one.
        options: The words of the command line, among which a Python config finds its overrides.

    Returns:
        The file's bases, oldest first, and then the file itself.
    """
    path = _find(str(name), Path())
    if path.suffix != ".py":
        return _with_bases(path, children=())
    lazy, values = read_lazy(path, [word for word in options if _LAZY_OVERRIDE.match(word)])
    return [ConfigSource(_origin_of(path), str(path), values, lazy)]


def read_options(options: Sequence[str], config: str | None = None) -> Values:
    """Returns the values of ``KEY VALUE`` and ``KEY=VALUE`` words, as text.

    The overrides of a Python config, if ``config`` names one, are left to ``read_config``.
    """
    is_lazy = config is not None and config.endswith(".py")
    words = [word for word in options if not (is_lazy and _LAZY_OVERRIDE.match(word))]
    defaults = flatten(default_config())
    values = {}
    while words:
        key, equals, value = words.pop(0).partition("=")
        if not equals:
            _require_known(key, defaults, "the command line")
            if not words or words[0] in defaults:
                raise InputError(f"{key} has no value. Settings come in KEY VALUE pairs.")
            value = words.pop(0)
        values[key] = value
    if is_lazy:
        require_no_replaced_key(values)
    return values


def checked_values(source: ConfigSource) -> Values:
    """Returns the values of ``source`` in their keys' types, or raises ``InputError``."""
    defaults = flatten(default_config())
    values = {}
    for key, value in source.values.items():
        if value is None and any(known.startswith(f"{key}.") for known in defaults):
            continue  # A section whose lines are all commented out.
        _require_known(key, defaults, source.name)
        try:
            values[key] = _convert(defaults[key], value)
        except TypeError as error:
            raise InputError(f"{source.name}: {key} must be {error}, not {value!r:.200}.") from None
    return values


def _origin_of(path: Path) -> Origin:
    return Origin.PLUGIN if path.is_relative_to(SHIPPED_CONFIGS) else Origin.USER_FILE


def _find(name: str, folder: Path) -> Path:
    for path in (folder / Path(name).expanduser(), SHIPPED_CONFIGS / name.removeprefix("configs/")):
        if path.is_file():
            return path.resolve()
    shipped = [str(path.relative_to(SHIPPED_CONFIGS)) for path in SHIPPED_CONFIGS.glob("*/*.*")]
    raise InputError(f"There is no config file {folder / name}.{_suggest(name, shipped)}")


def _with_bases(path: Path, children: tuple[Path, ...]) -> list[ConfigSource]:
    if path in children:
        raise InputError(f"{path} inherits from itself through _BASE_.")
    if path.suffix == ".py":
        raise InputError(
            f"{path} is a Python config, which a YAML file cannot inherit from. Give it directly."
        )
    values = read_settings(path)
    bases = values.pop("_BASE_", [])
    if not isinstance(bases, list):
        bases = [bases]
    sources = []
    for base in bases:
        base_path = _find(str(base).replace("\\", "/"), path.parent)
        sources += _with_bases(base_path, (*children, path))
    return [*sources, ConfigSource(_origin_of(path), str(path), values)]


def _require_known(key: str, defaults: Values, source: str) -> None:
    if key not in defaults:
        nearest = _suggest(key.upper(), [*defaults])
        raise InputError(f"{source}: {key} is not a config key.{nearest} {IMPORT_HINT}")


def _suggest(word: str, known: list[str]) -> str:
    nearest = difflib.get_close_matches(word, known, n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def _convert(default: Any, value: Any) -> Any:
    """Returns ``value`` as the type of ``default``. Raises TypeError with what was expected."""
    if isinstance(default, str):
        if isinstance(value, dict | list | tuple | bool):
            raise TypeError("text")
        if value in (None, '""', "''"):
            return ""
        return str(value)
    value = literal(value)
    if isinstance(default, list | tuple):
        if not isinstance(value, list | tuple):
            value = [value]
        if default and _is_number(default[0]):
            value = map(_number, value)
        return type(default)(value)
    if isinstance(default, bool):
        if value not in (True, False):
            raise TypeError("True or False")
        return bool(value)
    if default is None:
        return None if value is None else _number(value)
    if isinstance(default, int):
        if _number(value) % 1:
            raise TypeError("a whole number")
        return int(value)
    return float(_number(value))


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _number(value: object) -> float:
    number = literal(value)
    if not _is_number(number) or number != number:  # Only NaN differs from itself.
        raise TypeError("a number")
    return number


def literal(value: object) -> Any:
    """Returns the Python value that a text spells out. Anything else is returned as it is."""
    if not isinstance(value, str):
        return value
    if value.lower() in ("true", "false"):
        value = value.capitalize()
    try:
        return ast.literal_eval(value)
    except (ValueError, SyntaxError, MemoryError, RecursionError):
        return value
