"""From a name for weights to a local file."""

import hashlib
import logging
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import unquote, urlparse
from urllib.request import urlopen

import huggingface_hub as hub
from huggingface_hub import errors
from iopath.common.file_io import get_cache_dir
from tqdm import tqdm

from ..errors import InputError
from ..files import cache_folder, staging
from .published import find_by_name

logger = logging.getLogger(__name__)

_DETECTRON2_HOST = "dl.fbaipublicfiles.com"
_TIMEOUT_SECONDS = 15
_WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")
_OFFLINE_REMEDY = (
    "Check the connection, or download it on another machine and give its path instead."
)
_HUB_NAME = r"([^/@]+/[^/@]+)(?:@(refs/pr/\d+|[^/]+))?(?:/(.+))?"


def fetch(source: str) -> Path:
    """Finds the file behind a name for weights, and downloads it if it is not cached.

    Args:
        source: A path, a run folder, a URL, a catalog://, detectron2:// or hf:// name, or the name
            of a published model.

    Returns:
        The path of an existing file.

    Raises:
        InputError: If there is no such file, or it cannot be downloaded.
    """
    published = find_by_name(source)
    if published and published.address and not Path(published.name).exists():
        source = published.address
    scheme, separator, name = source.partition("://")
    if not separator:
        return _local(Path(source).expanduser())
    if scheme == "hf":
        return from_hub(name)
    if scheme == "catalog":
        return _download(_catalog_url(name))
    if scheme == "detectron2":
        from detectron2.utils.file_io import Detectron2Handler

        return _download(Detectron2Handler.S3_DETECTRON2_PREFIX + name)
    if scheme in ("https", "http"):
        return _download(source)
    raise InputError(
        f"Cannot fetch {source}. Give a path, or a name that starts with hf://, catalog://, "
        "detectron2:// or https://."
    )


def downloads_folder() -> Path:
    """Returns the folder of the files that ``fetch`` downloaded itself."""
    return cache_folder() / "weights"


def _local(path: Path) -> Path:
    if path.is_dir():
        for name in ("model_final.pth", *_WEIGHTS_FILES):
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
    from detectron2.checkpoint.catalog import ModelCatalog

    try:
        return ModelCatalog.get(name)
    except (KeyError, RuntimeError):
        known = ", ".join(ModelCatalog.C2_IMAGENET_MODELS)
        raise InputError(
            f"detectron2's catalog has no {name}. "
            f"Under catalog://ImageNetPretrained/ it has {known}."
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
        raise InputError(f"Cannot download {url}: {reason}. {_OFFLINE_REMEDY}") from None
    return path


def _cache_path(url: str) -> Path:
    parts = urlparse(url)
    # detectron2's cache leaves the host out of its paths, so only its own host's files are safe.
    if parts.netloc == _DETECTRON2_HOST:
        shared = Path(get_cache_dir(), parts.path.lstrip("/"))
        if shared.is_file():
            return shared
    folder = hashlib.sha256(url.encode()).hexdigest()[:16]
    return downloads_folder() / folder / (Path(unquote(parts.path)).name or "weights")


def _save(url: str, path: Path) -> None:
    with urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
        size = response.length
        with staging(path) as partial:
            with (
                partial.open("wb") as file,
                tqdm.wrapattr(file, "write", size, desc=path.name) as counted,
            ):
                shutil.copyfileobj(response, counted)
            if size is not None and partial.stat().st_size != size:
                raise ConnectionError("the transfer broke off")


def from_hub(name: str) -> Path:
    """Fetches ``org/name[@revision][/FILE]``, and the config.json that describes a timm model.

    The hub says which upload is current. If it cannot be reached, the cached one is used.
    """
    match = re.fullmatch(_HUB_NAME, name.strip("/"))
    if match is None:
        raise InputError(f"hf://{name} is not a hub name. Write hf://org/name[@revision][/FILE].")
    repository, revision, file = match.groups()
    revision = revision and unquote(revision)
    candidates = [file] if file else _WEIGHTS_FILES
    config = str(Path(candidates[0]).with_name("config.json"))
    try:
        # hf_hub_download retries for long, and lets the environment override its timeout.
        with suppress(errors.EntryNotFoundError):
            url = hub.hf_hub_url(repository, config, revision=revision)
            hub.get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS)
        _download_first(repository, revision, [config])
        path = _download_first(repository, revision, candidates)
    except errors.RevisionNotFoundError:
        raise InputError(f"hf://{repository} has no revision {revision}.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"The hub has no model {repository} that you may read. "
            "Check the name, or run `hf auth login`."
        ) from None
    except Exception as error:  # The hub's client passes on the errors of its HTTP library.
        reason = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        path = _find_cached(repository, revision, candidates, config)
        if path is None:
            raise InputError(f"Cannot download hf://{name}: {reason}. {_OFFLINE_REMEDY}") from None
        logger.info(f"Using the cached copy of hf://{name}, as the download failed: {reason}.")
    if path is None:
        raise InputError(
            f"hf://{repository} has no {' or '.join(candidates)}. "
            f"Name its weights as hf://{repository}/FILE."
        )
    return Path(path)


def _download_first(repository: str, revision: str | None, files: Sequence[str]) -> str | None:
    """Returns the first of ``files`` that the hub has, or None. An unchanged file is reused."""
    for file in files:
        try:
            return hub.hf_hub_download(repository, file, revision=revision)
        except errors.LocalEntryNotFoundError:
            raise
        except errors.EntryNotFoundError:
            continue
    return None


def _find_cached(
    repository: str, revision: str | None, files: Sequence[str], config: str
) -> str | None:
    """Returns the first of ``files`` in the cache, or None if it or its config is missing."""
    # The cache gives a path, None if it does not know, or a marker for a file that the hub lacks.
    found = hub.try_to_load_from_cache(repository, config, revision=revision)
    # timm caches its own models without their config, which it carries itself.
    if found is None and not repository.startswith("timm/"):
        return None
    for file in files:
        found = hub.try_to_load_from_cache(repository, file, revision=revision)
        if isinstance(found, str):
            return found
    return None
