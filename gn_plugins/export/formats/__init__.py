"""The formats. Each writes a model into a folder, and returns a way to run what it wrote."""

from collections.abc import Callable
from pathlib import Path

from ..subject import Runner, Subject
from .detectron2 import write_detectron2
from .hub import write_hub
from .onnx import write_onnx
from .torchscript import write_torchscript

FORMATS: dict[str, Callable[[Subject, Path], Runner | None]] = {
    "onnx": write_onnx,
    "torch": write_torchscript,
    "detectron2": write_detectron2,
    "hub": write_hub,
}
