"""Decodes torch files, safetensors and pickles without running code from them."""

import codecs
import json
import pickle
import re
import tarfile
import warnings
import zipfile
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import Any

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

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


_ARRAY_GLOBALS: dict[str, Any] = {
    "numpy.ndarray": np.ndarray,
    "numpy.dtype": np.dtype,
    "collections.OrderedDict": OrderedDict,
    "_codecs.encode": codecs.encode,
    **{
        f"numpy.{core}.{name}": rebuild
        for core in ("core", "_core")  # numpy 2 renamed the package.
        for name, rebuild in {
            "multiarray._reconstruct": np.empty(0).__reduce__()[0],
            "multiarray.scalar": np.float32().__reduce__()[0],
            "numeric._frombuffer": np.empty(1).__reduce_ex__(5)[0],
        }.items()
    },
}
_IGNORED_GLOBALS = (
    *("argparse.Namespace", "types.SimpleNamespace", "datetime.datetime", "datetime.timedelta"),
    *(
        f"pathlib.{module}{system}Path"
        for module in ("", "_local.")
        for system in ("Posix", "Windows")
    ),
    *("mmengine.logging.history_buffer.HistoryBuffer", "builtins.getattr"),
)


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _ARRAY_GLOBALS:
            raise pickle.UnpicklingError(f"GLOBAL {module}.{name}")  # In torch's words.
        return _ARRAY_GLOBALS[f"{module}.{name}"]


def decode(path: Path) -> Any:
    """The file's contents. Its first bytes tell the format, whatever its name."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter(
                "ignore"
            )  # Old files draw deprecation warnings from numpy and torch.
            return _decode(path, start)
    except InputError:
        raise
    except Exception as error:  # Damaged bytes can make a decoder raise anything.
        if code := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise InputError(
                f"{path} holds a Python object ({code[1]}), and loading that could run code. "
                "Save the tensors alone, as with torch.save(model.state_dict(), FILE)."
            ) from None
        if _is_whole_archive(path):
            raise InputError(
                f"{path} is a valid zip archive, but torch {torch.__version__} cannot read it. "
                "Unpack it, or if torch saved it, use a torch at least as new as that one."
            ) from None
        raise DamagedFile(
            f"{path} is truncated, damaged or not a weights file. Delete it and fetch it again, "
            "or use an earlier checkpoint."
        ) from None


def _is_whole_archive(path: Path) -> bool:
    with suppress(Exception), zipfile.ZipFile(path) as archive:
        return archive.testzip() is None
    return False


def _decode(path: Path, start: bytes) -> Any:
    if start.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load skips the checksums.
                raise zipfile.BadZipFile
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                raise InputError(
                    f"{path} is a TorchScript program. Save the model's state_dict() instead."
                )
        return _load_torch(path)
    if _OLD_TORCH_MAGIC in start:
        return _load_torch(path)
    if (
        start[5:9] == b"\0\0\0{"
    ):  # The end of the header's 64-bit length, and the start of its JSON.
        with safetensors.safe_open(path, "pt") as file:
            ours = (file.metadata() or {}).get(OUR_METADATA)
        tensors = safetensors.torch.load_file(path)
        return tensors if ours is None else json.loads(ours) | {"model": tensors}
    if any(start) and tarfile.is_tarfile(path):
        raise InputError(
            f"{path} is a tar archive, which cannot be loaded safely. Unpack it or, if it is one of "
            "torchvision's first models, use a newer copy such as hf://timm/resnet50.tv_in1k."
        )
    with path.open("rb") as file:
        return _ArrayUnpickler(file, encoding="latin1").load()


def _load_torch(path: Path) -> Any:
    allowed: list[Any] = [(value, name) for name, value in _ARRAY_GLOBALS.items()]
    allowed += [(_Ignored, name) for name in _IGNORED_GLOBALS]
    allowed += [type(np.dtype(code)) for code in "?bBhilqefdU"] + [TorchVersion]
    with torch.serialization.safe_globals(allowed), path.open("rb") as file:
        return torch.load(file, map_location="cpu", weights_only=True)
