"""From a name for weights to a local file."""

import hashlib
import shutil
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlparse
from urllib.request import urlopen

from detectron2.checkpoint.catalog import ModelCatalog
from detectron2.utils.file_io import Detectron2Handler
from iopath.common.file_io import get_cache_dir
from tqdm import tqdm

from ..errors import InputError
from ..files import cache_folder, staging
from .hub import OFFLINE_REMEDY, TIMEOUT_SECONDS, WEIGHTS_FILES, from_hub


def fetch(source: str) -> Path:
    """The file behind a path, a run folder, a URL, or a catalog://, detectron2:// or hf:// name."""
    scheme, separator, name = source.partition("://")
    if not separator:
        return _local(Path(source).expanduser())
    if scheme == "hf":
        return from_hub(name)
    if scheme == "catalog":
        return _download(_catalog_url(name))
    if scheme == "detectron2":
        return _download(Detectron2Handler.S3_DETECTRON2_PREFIX + name)
    if scheme in ("https", "http"):
        return _download(source)
    raise InputError(
        f"Cannot fetch {source}. Give a path, or a name that starts with hf://, catalog://, "
        "detectron2:// or https://."
    )


def _local(path: Path) -> Path:
    if path.is_dir():
        for name in ("model_final.pth", *WEIGHTS_FILES):
            if (path / name).is_file():
                return path / name
        raise InputError(
            f"{path} holds no model_final.pth. Finish the run, or name one of its checkpoints."
        )
    if not path.is_file():
        raise InputError(
            f"There is no weights file {path}. For a model on the hub, write hf://org/name."
        )
    return path


def _catalog_url(name: str) -> str:
    try:
        return ModelCatalog.get(name)
    except (KeyError, RuntimeError):
        known = ", ".join(ModelCatalog.C2_IMAGENET_MODELS)
        raise InputError(
            f"detectron2's catalog has no {name}. Under catalog://ImageNetPretrained/ it has {known}."
        ) from None


def _download(url: str) -> Path:
    try:
        path = _cache_path(url)
        if not path.is_file():
            _save(url, path)
    except HTTPError as error:
        raise InputError(f"Cannot download {url}: HTTP {error.code}. Check the name.") from None
    except (OSError, HTTPException, ValueError) as error:
        reason = getattr(error, "reason", error)
        raise InputError(f"Cannot download {url}: {reason}. {OFFLINE_REMEDY}") from None
    return path


def _cache_path(url: str) -> Path:
    parts = urlparse(url)
    # detectron2's cache leaves the host out of its paths, so only its own host's files are certain.
    if parts.netloc == urlparse(Detectron2Handler.S3_DETECTRON2_PREFIX).netloc:
        shared = Path(get_cache_dir(), parts.path.lstrip("/"))
        if shared.is_file():
            return shared
    folder = hashlib.sha256(url.encode()).hexdigest()[:16]
    return cache_folder() / "weights" / folder / (Path(parts.path).name or "weights")


def _save(url: str, path: Path) -> None:
    with urlopen(url, timeout=TIMEOUT_SECONDS) as response:
        size = response.length
        with staging(path) as partial:
            with (
                partial.open("wb") as file,
                tqdm.wrapattr(file, "write", size, desc=path.name) as counted,
            ):
                shutil.copyfileobj(response, counted)
            if size is not None and partial.stat().st_size != size:
                raise ConnectionError("the transfer broke off")
