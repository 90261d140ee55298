"""Decodes torch files, safetensors and pickles without running code from them."""

import codecs
import json
import pickle
import re
import tarfile
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch.torch_version import TorchVersion

from ..errors import DamagedFile, InputError

# The entry of a safetensors header that holds all else of one of our checkpoints.
OUR_METADATA = "gn_plugins_checkpoint"
# The first pickle of a torch file from before the zip format holds this number.
_OLD_TORCH_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")


class _Ignored:
    """Stands in for the logs and arguments that trainers save beside their tensors."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


# The functions that rebuild numpy's arrays and scalars, by their place in numpy's core package.
_NUMPY_REBUILDERS = {
    "multiarray._reconstruct": np.empty(0).__reduce__()[0],
    "multiarray.scalar": np.float32().__reduce__()[0],
    "numeric._frombuffer": np.empty(1).__reduce_ex__(5)[0],
}
_ARRAY_GLOBALS = {
    "numpy.ndarray": np.ndarray,
    "numpy.dtype": np.dtype,
    "collections.OrderedDict": OrderedDict,
    "_codecs.encode": codecs.encode,
}
for _name, _rebuild in _NUMPY_REBUILDERS.items():  # numpy 2 renamed the package.
    _ARRAY_GLOBALS[f"numpy.core.{_name}"] = _ARRAY_GLOBALS[f"numpy._core.{_name}"] = _rebuild
_IGNORED_GLOBALS = (
    "argparse.Namespace",
    "types.SimpleNamespace",
    "datetime.datetime",
    "datetime.timedelta",
    "pathlib.PosixPath",
    "pathlib.WindowsPath",
    "pathlib._local.PosixPath",
    "pathlib._local.WindowsPath",
    "mmengine.logging.history_buffer.HistoryBuffer",
    "builtins.getattr",
)


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if f"{module}.{name}" not in _ARRAY_GLOBALS:
            raise pickle.UnpicklingError(f"GLOBAL {module}.{name}")  # In torch's words.
        return _ARRAY_GLOBALS[f"{module}.{name}"]


def decode(path: Path) -> object:
    """Reads a weights file. Its first bytes tell the format, whatever its name.

    Args:
        path: A file from ``torch.save``, a safetensors file, or a pickle of numpy arrays.

    Returns:
        What was saved, usually a dict. Its tensors are on the CPU.

    Raises:
        InputError: If the file cannot be read safely. ``DamagedFile`` says that it is broken.
    """
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    is_whole_archive = False
    try:
        if start.startswith(b"PK\x03\x04"):
            _check_archive(path)
            is_whole_archive = True
        with warnings.catch_warnings():
            # Old files draw deprecation warnings from numpy and torch.
            warnings.simplefilter("ignore")
            if is_whole_archive or _OLD_TORCH_MAGIC in start:
                return _load_torch(path)
            return _load_other(path, start)
    except InputError:
        raise
    except Exception as error:  # Damaged bytes can make a decoder raise anything.
        code = re.search(r"GLOBAL ([\w.]+)", str(error))
        if code:
            raise InputError(
                f"{path} holds a Python object ({code[1]}), and loading that could run code. "
                "Save the tensors alone, as with torch.save(model.state_dict(), FILE)."
            ) from None
        if is_whole_archive:
            raise InputError(
                f"{path} is a valid zip archive, but torch {torch.__version__} cannot read it. "
                "Unpack it, or if torch saved it, use a torch at least as new as that one."
            ) from None
        # The hub's cache holds links, and would only link the same bytes again.
        raise DamagedFile(
            f"{path.resolve()} is truncated, damaged or not a weights file. Delete it and fetch "
            "it again, or use an earlier checkpoint."
        ) from None


def _check_archive(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        if archive.testzip():  # torch.load skips the checksums.
            raise zipfile.BadZipFile
        if any(name.endswith("/constants.pkl") for name in archive.namelist()):
            raise InputError(
                f"{path} is a TorchScript program. Save the model's state_dict() instead."
            )


def _load_other(path: Path, start: bytes) -> object:
    # In safetensors, the end of the header's 64-bit length and the start of its JSON.
    if start[5:9] == b"\0\0\0{":
        with safetensors.safe_open(path, "pt") as file:
            ours = (file.metadata() or {}).get(OUR_METADATA)
        tensors = safetensors.torch.load_file(path)
        if ours is None:
            return tensors
        return json.loads(ours) | {"model": tensors}
    if any(start) and tarfile.is_tarfile(path):
        raise InputError(
            f"{path} is a tar archive, which cannot be loaded safely. Unpack it or, if it is one "
            "of torchvision's first models, use a newer copy such as hf://timm/resnet50.tv_in1k."
        )
    with path.open("rb") as file:
        return _ArrayUnpickler(file, encoding="latin1").load()


def _load_torch(path: Path) -> object:
    allowed: list = [(value, name) for name, value in _ARRAY_GLOBALS.items()]
    allowed += [(_Ignored, name) for name in _IGNORED_GLOBALS]
    allowed += [type(np.dtype(code)) for code in "?bBhilqefdU"] + [TorchVersion]
    with torch.serialization.safe_globals(allowed), path.open("rb") as file:
        return torch.load(file, map_location="cpu", weights_only=True)
