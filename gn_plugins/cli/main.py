"""Chooses the command, and turns a user's mistake into one message."""

import gc
import sys
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec

from .. import __version__
from ..errors import InputError
from ..messages import set_up_console
from . import arguments, commands
from .demo import run_demo

# Each command's summary, the function that adds its arguments, and the one that runs it.
_COMMANDS = {
    "train": ("train a model", arguments.add_train, commands.run_train),
    "eval": (
        "evaluate a trained model, or a COCO results file",
        arguments.add_eval,
        commands.run_eval,
    ),
    "predict": (
        "run a trained model on images or videos, and draw the results",
        arguments.add_predict,
        commands.run_predict,
    ),
    "export": (
        "export a trained model for ONNX Runtime, torch, detectron2 or Hugging Face",
        arguments.add_export,
        commands.run_export,
    ),
    "check": ("describe a dataset and list its problems", arguments.add_check, commands.run_check),
    "convert": (
        "turn a BN model into a GN one, with unlabelled images or videos",
        arguments.add_convert,
        commands.run_convert,
    ),
    "study": (
        "compare norms, batch sizes or initialisations over several seeds",
        arguments.add_study,
        commands.run_study,
    ),
    "report": (
        "write one HTML page about one or more runs",
        arguments.add_report,
        commands.run_report,
    ),
    "demo": (
        "train and score a small detector and a video model on generated shapes",
        arguments.add_demo,
        run_demo,
    ),
}
_CONDA_PACKAGES = {
    "torch": "pytorch",
    "detectron2": "detectron2",
    "pytorchvideo": "pytorchvideo",
    "av": "av",
    "cv2": "py-opencv",
    "torchvision": "torchvision",
}
_PIP_PACKAGES = {
    "hotcoco": "hotcoco",
    "pillow_heif": "pillow-heif",
    "pillow_avif": "pillow-avif-plugin",
}
_OLDEST_TORCH = "2.6"


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the gn-plugins command.

    Args:
        argv: the words after the program's name. By default, those of this process.

    Returns:
        The exit status.
    """
    owns_process = argv is None
    if argv is None:
        argv = sys.argv[1:]
    listing = "\n".join(f"  {name:9}{summary}" for name, (summary, _, _) in _COMMANDS.items())
    parser = ArgumentParser(
        prog="gn-plugins",
        description=f"Group Normalization for detectron2 and pytorchvideo.\n\ncommands:\n{listing}",
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"gn-plugins {__version__}")
    parser.add_argument(
        "command", choices=_COMMANDS, metavar="COMMAND", help="add --help for its options"
    )
    name = parser.parse_args(argv[:1] or ["--help"]).command

    # Not a subparser, which could not take KEY VALUE pairs between its flags.
    summary, add_arguments, run = _COMMANDS[name]
    parser = ArgumentParser(f"gn-plugins {name}", description=f"{summary[0].upper()}{summary[1:]}.")
    parser.register("action", None, arguments.StoreOnce)
    add_arguments(parser)
    arguments.add_imports(parser)
    args = parser.parse_intermixed_args(argv[1:])
    return _run_guarded(run, args, owns_process)


def _run_guarded(run: Callable[[Namespace], None], args: Namespace, owns_process: bool) -> int:
    """Runs a command, and reports mistakes and interruptions without a traceback.

    Returns:
        The exit status: 1 after a mistake, and 128 plus the signal's number after an interruption.
    """
    status = 1
    try:
        _require_packages()
        set_up_console()
        if owns_process:
            _import_libraries()
        from ..extensions import import_parts

        import_parts(args.imports)
        run(args)
        return 0
    except (InputError, OSError) as error:
        message = f"error: {error}"
        if isinstance(error, OSError) and error.filename:
            message = f"error: {error.filename}: {error.strerror}"
    except KeyboardInterrupt as stop:
        number, message = stop.args or (2, "Interrupted.")
        status = 128 + number
    print(message, file=sys.stderr)
    return status


def _import_libraries() -> None:
    """Hides their objects from the garbage collector, which would spend a second on them."""
    gc.disable()
    import_module("gn_plugins.api")
    gc.freeze()
    gc.enable()


def _require_packages() -> None:
    missing = [package for module, package in _CONDA_PACKAGES.items() if not find_spec(module)]
    if missing:
        raise InputError(
            f"gn-plugins needs {', '.join(missing)}. Install with:\n"
            f"  conda install -c conda-forge {' '.join(missing)}\n"
            "detectron2 is not on PyPI, and packages with similar names there are not its "
            "authors'. gn_plugins.layers works with torch alone."
        )
    missing = [package for module, package in _PIP_PACKAGES.items() if not find_spec(module)]
    if missing:
        raise InputError(
            f"gn-plugins needs {', '.join(missing)}. Install with: pip install {' '.join(missing)}"
        )
    from torch import __version__ as version

    if version < _OLDEST_TORCH:  # torch's own type, which compares as a version.
        raise InputError(
            f"gn-plugins needs torch {_OLDEST_TORCH} or later, not {version}. Upgrade torch."
        )
