"""From a config file and KEY VALUE pairs to a CfgNode."""

import ast
import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode, get_cfg

from ..errors import InputError
from .keys import add_gn_config, flatten, set_value
from .schedule import follow_command_line
from .yaml_file import read_settings

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries the configs inside the package; a clone has them beside it.
SHIPPED_CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
COMMAND_LINE = "the command line"


def load_config(name: str | Path, options: Sequence[str] = ()) -> tuple[CfgNode, dict[str, str]]:
    """The config, and for each key that the user set, where: "the command line" or a file's path.

    Values from the shipped configs are defaults, not the user's own.
    """
    cfg = get_cfg()
    add_gn_config(cfg)
    cfg.MODEL.DEVICE = "auto"
    defaults = flatten(cfg)
    explicit = {}
    for path, settings in _inheritance(_find(str(name), Path()), ()):
        for key, value in settings.items():
            if value is None and key not in defaults and any(k.startswith(f"{key}.") for k in defaults):
                continue  # A section whose lines are all commented out.
            set_value(cfg, key, _checked(key, value, defaults, str(path)))
            if not path.is_relative_to(SHIPPED_CONFIGS):
                explicit[key] = str(path)

    given = {key: _checked(key, value, defaults, COMMAND_LINE) for key, value in _pairs(options, defaults)}
    follow_command_line(cfg, given)
    for key, value in given.items():
        set_value(cfg, key, value)
    return cfg, explicit | dict.fromkeys(given, COMMAND_LINE)


def _find(name: str, folder: Path) -> Path:
    for path in (folder / Path(name).expanduser(), SHIPPED_CONFIGS / name.removeprefix("configs/")):
        if path.is_file():
            return path.resolve()
    shipped = [str(path.relative_to(SHIPPED_CONFIGS)) for path in SHIPPED_CONFIGS.rglob("*.yaml")]
    raise InputError(f"There is no config file {folder / name}.{_suggest(name, shipped)}")


def _inheritance(path: Path, heirs: tuple[Path, ...]) -> list[tuple[Path, dict[str, Any]]]:
    """The file's bases, oldest first, and then the file."""
    if path in heirs:
        raise InputError(f"{path} inherits from itself through _BASE_.")
    if path.suffix == ".py":
        raise InputError(f"{path} is a Python config; gn-plugins reads detectron2's YAML configs.")
    settings = read_settings(path)
    bases = settings.pop("_BASE_", [])
    chain = []
    for base in bases if isinstance(bases, list) else [bases]:
        chain += _inheritance(_find(str(base).replace("\\", "/"), path.parent), (*heirs, path))
    return [*chain, (path, settings)]


def _pairs(options: Sequence[str], defaults: dict[str, Any]) -> list[tuple[str, str]]:
    pairs = []
    words = list(options)
    while words:
        key, equals, value = words.pop(0).partition("=")
        if not equals:
            _require_known(key, defaults, COMMAND_LINE)
            if not words or words[0] in defaults:
                raise InputError(f"{key} has no value. Settings come in KEY VALUE pairs.")
            value = words.pop(0)
        pairs.append((key, value))
    return pairs


def _require_known(key: str, defaults: dict[str, Any], source: str) -> None:
    if key not in defaults:
        same_name = [known for known in defaults if known.endswith(f".{key.upper()}")]
        nearest = _suggest(key.upper(), same_name, cutoff=0) or _suggest(key.upper(), [*defaults])
        raise InputError(f"{source}: {key} is not a config key.{nearest}")


def _suggest(word: str, known: list[str], cutoff: float = 0.6) -> str:
    nearest = difflib.get_close_matches(word, known, n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def _checked(key: str, value: Any, defaults: dict[str, Any], source: str) -> Any:
    _require_known(key, defaults, source)
    try:
        return _like(defaults[key], value)
    except TypeError as error:
        raise InputError(f"{source}: {key} must be {error}, not {value!r}.") from None


def _like(default: Any, value: Any) -> Any:
    """``value`` as the type of ``default``. Raises TypeError with what was expected."""
    if isinstance(default, str):
        if isinstance(value, dict | list | tuple | bool):
            raise TypeError("text")
        return "" if value is None or value in ('""', "''") else str(value)
    if isinstance(value, str):
        value = _literal(value)
    if isinstance(default, list | tuple):
        items = value if isinstance(value, list | tuple) else [value]
        if default and isinstance(default[0], int | float) and not isinstance(default[0], bool):
            items = [_number(item) for item in items]
        return type(default)(items)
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


def _number(value: Any) -> int | float:
    value = _literal(value) if isinstance(value, str) else value
    if isinstance(value, bool) or not isinstance(value, int | float) or value != value:
        raise TypeError("a number")
    return value


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text.capitalize() if text.lower() in ("true", "false") else text)
    except (ValueError, SyntaxError):
        return text
