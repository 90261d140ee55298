"""Reads one YAML config file without running code from it."""

import re
from pathlib import Path

import yaml

from ..errors import InputError
from ..files import read_yaml
from .keys import Values, flatten

_THREE_SCALES = re.compile(
    re.escape("[[x,x*2**(1.0/3),x*2**(2.0/3)]forxin[") + r"(\d{1,5}(?:,\d{1,5})*)\]\]"
)


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, _ in node.value:
            # YAML would keep the second and drop the first, settings and all.
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"{key.value} is given twice", problem_mark=key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _retinanet_sizes(_: yaml.SafeLoader, node: yaml.Node) -> list[list[float]]:
    """Recognises the Python formula for the anchors of detectron2's RetinaNet, and runs none."""
    match = None
    if isinstance(node, yaml.SequenceNode) and node.value:
        match = _THREE_SCALES.fullmatch(str(node.value[0].value).replace(" ", ""))
    if not match:
        raise yaml.MarkedYAMLError(
            problem="Python code is not run. Write out its value", problem_mark=node.start_mark
        )
    sizes = map(int, match[1].split(","))
    return [[size, size * 2 ** (1 / 3), size * 2 ** (2 / 3)] for size in sizes]


_Loader.add_constructor("tag:yaml.org,2002:python/object/apply:eval", _retinanet_sizes)
_Loader.add_constructor(
    "tag:yaml.org,2002:python/tuple",
    lambda loader, node: tuple(loader.construct_sequence(node, deep=True)),
)


def read_settings(path: Path) -> Values:
    """Returns the file's values by dotted key, ``_BASE_`` included."""
    try:
        tree = read_yaml(path, _Loader)
        if isinstance(tree, dict):
            return flatten(tree)
    except InputError:
        raise
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " (indent with spaces, not tabs)" if "'\\t'" in str(error.problem) else ""
        raise InputError(f"{path}{line}: not a valid config: {error.problem}{hint}") from None
    except yaml.YAMLError as error:
        raise InputError(
            f"{path} is not a YAML config in UTF-8: {str(error).splitlines()[0]}"
        ) from None
    except (ValueError, RecursionError) as error:  # An impossible date, or a long chain of aliases.
        raise InputError(f"{path} is not a valid config: {error}") from None
    raise InputError(f"{path} is not a config: expected YAML sections such as MODEL and SOLVER.")
