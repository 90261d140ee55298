"""The config of a user's own script: it finds the shipped files, and gets our builders."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import yaml
from detectron2.config import CfgNode

from ..errors import InputError
from ..modeling.builders import META_ARCH, our_builders
from .keys import Values, as_lists, flatten, get_value, key_defaults, set_value
from .load import SHIPPED_CONFIGS, read_config
from .sources import DEFAULTS, ConfigSource, Origin

_SCRIPT = ConfigSource(Origin.COMMAND_LINE, "the script", {})
_IGNORE_PADDING = "MODEL.GN.IGNORE_PADDING"


def implied_values(cfg: CfgNode) -> tuple[Values, Values]:
    """Returns the values that follow unless the user has set them, and our builders' names."""
    builders = our_builders(cfg)
    # detectron2's model counts a batch's padding, so ours then does too.
    return {_IGNORE_PADDING: False} if META_ARCH in builders else {}, builders


def sources_of(cfg: CfgNode) -> dict[str, ConfigSource]:
    """Returns who has set each value. What a script sets counts as the command line does."""
    known = {key: (DEFAULTS, value) for key, value in flatten(key_defaults()).items()}
    known |= vars(cfg).get("origins", {})
    sources = {}
    for key, value in flatten(cfg).items():
        source, own = known.get(key, (_SCRIPT, None))
        sources[key] = source if as_lists(own) == as_lists(value) else _SCRIPT
    return sources


def apply(cfg: CfgNode, values: Values, source: ConfigSource = DEFAULTS) -> None:
    """Sets values in a script's config, and notes where they are from."""
    for key, value in values.items():
        set_value(cfg, key, value)
        vars(cfg).setdefault("origins", {})[key] = (replace(source, values={}), value)


class GNCfgNode(CfgNode):
    """A config that finds the shipped files, and that names our builders in place of detectron2's.

    It remembers which file has set each value, as the command does.
    """

    def merge_from_file(self, cfg_filename: str, allow_unsafe: bool = True) -> None:
        name = _or_shipped(os.fspath(cfg_filename), "")
        with self.with_our_builders():
            super().merge_from_file(name, allow_unsafe)
            files = []
            with suppress(InputError):  # detectron2 reads more, such as a URL or Python code.
                files = read_config(name)
            merged = flatten(self)
            for file in files:
                values = {key: merged[key] for key in file.values if key in merged}
                if "MODEL.CATEGORY_IDS" in values:  # A run has written it, maybe long ago.
                    values |= self.__dict__["upgrade"](file.values)
                apply(self, values, file)

    def merge_from_list(self, cfg_list: list) -> None:
        with self.with_our_builders():
            super().merge_from_list(cfg_list)
            apply(self, {key: get_value(self, key) for key in cfg_list[::2]}, _SCRIPT)

    def freeze(self) -> None:
        with self.with_our_builders():  # For what has been assigned since the last merge.
            super().freeze()

    def is_shipped(self, key: str) -> bool:
        """Whether the key's value is a default or a shipped one, and so not the user's choice."""
        return sources_of(self)[key].origin is Origin.PLUGIN

    @contextmanager
    def with_our_builders(self) -> Iterator[None]:
        """Takes the implied values back for the block, and works them out again after it."""
        for key, (before, origin, implied) in self.__dict__.pop("implied", {}).items():
            if get_value(self, key) == implied:
                apply(self, {key: before}, origin)
        try:
            yield
        finally:
            sources = sources_of(self)
            suggested, values = implied_values(self)
            if sources[_IGNORE_PADDING].origin is Origin.PLUGIN:
                values |= suggested
            self.__dict__["implied"] = {
                key: (get_value(self, key), sources[key], value) for key, value in values.items()
            }
            apply(self, values)

    @classmethod
    def _open_cfg(cls, filename: str) -> IO[str]:
        """Returns the file's text, with full paths for the shipped configs in its ``_BASE_``."""
        with super()._open_cfg(filename) as file:
            tree = yaml.compose(file, yaml.SafeLoader)
        if not isinstance(tree, yaml.MappingNode) or "://" in str(filename):
            return super()._open_cfg(filename)
        for key, value in tree.value:
            if key.value == "_BASE_":
                bases = value.value if isinstance(value, yaml.SequenceNode) else [value]
                for base in bases:
                    base.value = _or_shipped(base.value, Path(filename).parent)
        return io.StringIO(yaml.serialize(tree))

    @classmethod
    def _decode_cfg_value(cls, value: Any) -> Any:
        # yacs merges only sections of one class, and the sections are plain CfgNodes.
        return CfgNode._decode_cfg_value(value)


def _or_shipped(name: str, folder: str | Path) -> str:
    """Returns the path of the shipped config ``name``, unless ``folder`` has such a file."""
    shipped = SHIPPED_CONFIGS / name.removeprefix("configs/")
    if shipped.is_file() and not Path(folder, name).is_file():
        return str(shipped)
    return name
