"""Reading JSON, and writing files so that a crash never leaves half of one."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, TYPE_CHECKING, Any

from .errors import InputError

if TYPE_CHECKING:
    import yaml

# An object of a JSON file as it was parsed, before any check.
Json = dict[str, Any]

# Far above any real file. Aliases would otherwise let a short one expand without bound.
MAX_YAML_VALUES = 1_000_000
# The demo and the studies write pictures. These files tell their folders from data.
DEMO_MARK = ".gn_plugins_demo"
STUDY_MARK = ".gn_plugins_study"
OUTPUT_MARKS = (DEMO_MARK, STUDY_MARK)
# The names of the folders that hold unfinished files.
_PREFIX = ".gn_plugins."
_SUFFIX = ".partial"


def not_utf8_error(path: Path, line: int) -> InputError:
    """Returns the error for a text file in another encoding, for a reader to raise."""
    return InputError(
        f"{path}: line {line} is not UTF-8 text. "
        "Save it as UTF-8, or from a spreadsheet as CSV UTF-8."
    )


def read_text(path: Path) -> str:
    """Returns a UTF-8 file's text without a byte order mark, or else raises ``InputError``."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise not_utf8_error(path, error.object.count(b"\n", 0, error.start) + 1) from None


def read_json(path: Path) -> Any:
    """Returns a JSON file's contents. Raises ``InputError`` if it cannot be parsed."""
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}, column {error.colno}: not JSON: {error.msg}."
        ) from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be data.") from None


def read_yaml(path: Path, loader: "type[yaml.BaseLoader | yaml.SafeLoader]") -> Any:
    """Parses a YAML file, after checking that its aliases expand to a bounded size.

    Raises ``InputError`` for a file past the limits, and ``yaml.YAMLError`` for an invalid one.
    """

    @cache
    def expanded_size(node: "yaml.Node") -> int:
        if node.id == "scalar":
            return 1 + len(node.value) // 16  # An alias of a long text is long too.
        children = chain(*node.value) if node.id == "mapping" else node.value
        return 1 + sum(map(expanded_size, children))

    parser = loader(path.read_bytes())
    try:
        tree = parser.get_single_node()
        if tree is None:
            return None
        if expanded_size(tree) > MAX_YAML_VALUES:
            raise InputError(f"{path} expands to more than {MAX_YAML_VALUES:,} values.")
        return parser.construct_document(tree)
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be data.") from None


def write_json(path: Path, value: Any, indent: int | None = None) -> None:
    """Writes ``value`` as JSON, whole or not at all. NaN and infinity are a ``ValueError``."""
    with replacing(path) as file:
        file.write(json.dumps(value, indent=indent, allow_nan=False).encode() + b"\n")


@contextmanager
def staging(path: Path) -> Iterator[Path]:
    """Yields where to write a file or a folder, which takes ``path``'s place when the block ends.

    It lies in a hidden folder beside ``path``. Such folders of killed processes are removed first.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    for held in list(path.parent.glob(f"{_PREFIX}*{_SUFFIX}/held")):
        with suppress(OSError):  # Its writer is alive, or the file system cannot tell.
            with held.open("r+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(held.parent)
    scratch = TemporaryDirectory(_SUFFIX, _PREFIX, path.parent, ignore_cleanup_errors=True)
    with scratch as name, Path(name, "lock").open("wb") as lock:
        with suppress(OSError):  # Others see the lock only once it is held.
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            Path(name, "lock").rename(Path(name, "held"))
        partial = Path(name, "new")
        yield partial
        partial.replace(path)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yields a binary file that takes ``path``'s place only once it is whole and on the disk."""
    with staging(path) as partial, partial.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def cache_folder() -> Path:
    """Returns the folder for downloads and other results that are kept between runs."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "gn_plugins"
    return Path(os.environ.get("GN_PLUGINS_CACHE") or default).expanduser()


def require_folder(path: Path) -> None:
    """Makes a command's output folder now, so that no long work ends with nowhere to go."""
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file, but the output needs a folder.")
    path.mkdir(parents=True, exist_ok=True)
    if not os.access(path, os.W_OK):
        raise InputError(f"{path} cannot be written to. Choose another --out.")
