"""From a config file and KEY VALUE pairs to Settings."""

import ast
import difflib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode, get_cfg

from ..errors import InputError
from ..extensions import CONFIG_KEYS, IMPORT_HINT
from .keys import add_gn_config, flatten, set_value
from .lazy import read_lazy, require_no_replaced_key
from .schedule import follow_command_line
from .settings import COMMAND_LINE, Changes, Settings
from .yaml_file import read_settings

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries the configs inside the package; a clone has them beside it.
SHIPPED_CONFIGS = (
    _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
)


def default_config() -> CfgNode:
    """detectron2's keys, ours, and those that the user has registered."""
    cfg = get_cfg()
    for add_keys in (add_gn_config, *CONFIG_KEYS):
        add_keys(cfg)
    cfg.MODEL.DEVICE = "auto"
    return cfg


def load_settings(
    name: str | Path,
    options: Sequence[str] = (),
    saved: dict[str, Any] | None = None,
    chosen: Changes | None = None,
) -> Settings:
    """``saved`` are the values that the checkpoint ``name`` holds, in place of a config file's.

    ``chosen`` goes on top of the file. Like a shipped config, it does not count as set by the user.
    """
    cfg, lazy = default_config(), None
    defaults, explicit = flatten(cfg), {}
    file = _find(str(name), Path())
    if saved is None and file.suffix == ".py":
        overrides = [word for word in options if re.match(r"[a-z_][\w.\[\]]*=", word)]
        options = [word for word in options if word not in overrides]
        require_no_replaced_key([key for key, _ in _pairs(options, defaults)])
        lazy, saved = read_lazy(file, overrides)
    for path, settings in _inheritance(file, ()) if saved is None else [(file, saved)]:
        for key, value in settings.items():
            if (
                value is None
                and key not in defaults
                and any(k.startswith(f"{key}.") for k in defaults)
            ):
                continue  # A section whose lines are all commented out.
            set_value(cfg, key, _checked(key, value, defaults, str(path)))
            if not path.is_relative_to(SHIPPED_CONFIGS):
                explicit[key] = str(path)
    for key, value in (chosen or {}).items():
        set_value(cfg, key, _checked(key, value, defaults, str(name)))

    given = {
        key: _checked(key, value, defaults, COMMAND_LINE)
        for key, value in _pairs(options, defaults)
    }
    follow_command_line(cfg, given)
    for key, value in given.items():
        set_value(cfg, key, value)
    return Settings(cfg, explicit | dict.fromkeys(given, COMMAND_LINE), lazy)


def _find(name: str, folder: Path) -> Path:
    for path in (folder / Path(name).expanduser(), SHIPPED_CONFIGS / name.removeprefix("configs/")):
        if path.is_file():
            return path.resolve()
    shipped = [str(path.relative_to(SHIPPED_CONFIGS)) for path in SHIPPED_CONFIGS.glob("*/*.*")]
    raise InputError(f"There is no config file {folder / name}.{_suggest(name, shipped)}")


def _inheritance(path: Path, heirs: tuple[Path, ...]) -> list[tuple[Path, dict[str, Any]]]:
    """The file's bases, oldest first, and then the file."""
    if path in heirs:
        raise InputError(f"{path} inherits from itself through _BASE_.")
    if path.suffix == ".py":
        raise InputError(
            f"{path} is a Python config, which a YAML file cannot inherit from. Give it directly."
        )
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
        raise InputError(f"{source}: {key} is not a config key.{nearest} {IMPORT_HINT}")


def _suggest(word: str, known: list[str], cutoff: float = 0.6) -> str:
    nearest = difflib.get_close_matches(word, known, n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def _checked(key: str, value: Any, defaults: dict[str, Any], source: str) -> Any:
    _require_known(key, defaults, source)
    try:
        return _like(defaults[key], value)
    except TypeError as error:
        raise InputError(f"{source}: {key} must be {error}, not {value!r:.200}.") from None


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
    except (ValueError, SyntaxError, MemoryError, RecursionError):
        return text
