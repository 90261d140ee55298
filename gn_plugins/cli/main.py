"""Chooses the command, and turns a user's mistake into one message."""

import argparse
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec

from .. import __version__
from ..errors import InputError
from ..messages import set_up_console
from .arguments import add_imports

_COMMANDS = {
    "train": "train a model",
    "eval": "evaluate a trained model, or a COCO results file",
    "predict": "run a trained model on images or videos, and draw the results",
    "export": "export a trained model for ONNX Runtime, torch, detectron2 or Hugging Face",
    "check": "describe a dataset and list its problems",
    "convert": "turn a BN model into a GN one, with unlabelled images or videos",
    "study": "compare norms, batch sizes or initialisations over several seeds",
    "report": "write one HTML page about one or more runs",
    "demo": "train and score a small detector and a video model on generated shapes",
}
_CONDA_PACKAGES = {
    "torch": "pytorch",
    "detectron2": "detectron2",
    "pytorchvideo": "pytorchvideo",
    "av": "av",
    "cv2": "py-opencv",
    "torchvision": "torchvision",
}
_PIP_PACKAGES = {"pillow_heif": "pillow-heif", "pillow_avif": "pillow-avif-plugin"}
_OLDEST_TORCH = "2.6"


def main(argv: Sequence[str] | None = None) -> int:
    listing = "\n".join(f"  {name:9}{summary}" for name, summary in _COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="gn-plugins",
        description=f"Group Normalization for detectron2 and pytorchvideo.\n\ncommands:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"gn-plugins {__version__}")
    parser.add_argument(
        "command", choices=_COMMANDS, metavar="COMMAND", help="add --help for its options"
    )
    words = list(sys.argv[1:] if argv is None else argv)
    name = parser.parse_args(words[:1] or ["--help"]).command

    command = import_module(f".{name}", __package__)
    options = argparse.ArgumentParser(
        prog=f"gn-plugins {name}", description=f"{_COMMANDS[name][0].upper()}{_COMMANDS[name][1:]}."
    )
    command.add_arguments(options)
    add_imports(options)
    arguments = options.parse_intermixed_args(words[1:])
    return run_guarded(lambda: command.run(arguments), arguments.imports)


def run_guarded(work: Callable[[], int], imports: Sequence[str] = ()) -> int:
    """The exit status of ``work``, with mistakes and interruptions as messages and not tracebacks."""
    try:
        _require_stack()
        set_up_console()
        from ..extensions import import_parts

        import_parts(imports)
        return work()
    except InputError as error:
        message, status = f"error: {error}", 1
    except OSError as error:
        message, status = (
            f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}",
            1,
        )
    except KeyboardInterrupt as stop:
        number, message = stop.args or (2, "Interrupted.")
        status = 128 + number
    print(message, file=sys.stderr)
    return status


def _require_stack() -> None:
    missing = [package for module, package in _CONDA_PACKAGES.items() if find_spec(module) is None]
    if missing:
        raise InputError(
            f"gn-plugins needs {', '.join(missing)}. Install with:\n"
            f"  conda install -c conda-forge {' '.join(missing)}\n"
            "detectron2 is not on PyPI, and packages with similar names there are not its authors'. "
            "gn_plugins.layers works with torch alone."
        )
    if missing := [
        package for module, package in _PIP_PACKAGES.items() if find_spec(module) is None
    ]:
        raise InputError(
            f"gn-plugins needs {', '.join(missing)}. Install with: pip install {' '.join(missing)}"
        )
    version = import_module("torch").__version__
    if version < _OLDEST_TORCH:  # torch's own type, which compares as a version.
        raise InputError(
            f"gn-plugins needs torch {_OLDEST_TORCH} or later, not {version}. Upgrade torch."
        )
