"""From an hf:// name to a file in the Hugging Face cache."""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import huggingface_hub as hub
from huggingface_hub import errors

from ..errors import InputError

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 15
WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")
OFFLINE_REMEDY = (
    "Check the connection, or download it on another machine and give its path instead."
)
_NAME = r"(?P<repository>[^/@]+/[^/@]+)(@(?P<revision>refs/pr/\d+|[^/]+))?(/(?P<file>.+))?"


def from_hub(name: str) -> Path:
    """Fetches the weights, and beside them the config.json that describes a timm model.

    The hub says which upload is current. If it cannot be reached, the cached one is used.
    """
    parts = re.fullmatch(_NAME, name.strip("/"))
    if parts is None:
        raise InputError(f"hf://{name} is not a hub name. Write hf://org/name[@revision][/FILE].")
    repository = parts["repository"]
    revision = parts["revision"] and unquote(parts["revision"])
    candidates = [parts["file"]] if parts["file"] else WEIGHTS_FILES
    config = str(Path(candidates[0]).with_name("config.json"))
    try:
        # hf_hub_download retries for long, and lets the environment override its timeout.
        with suppress(errors.EntryNotFoundError):
            url = hub.hf_hub_url(repository, config, revision=revision)
            hub.get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS)
        _download(repository, revision, [config])
        path = _download(repository, revision, candidates)
    except errors.RevisionNotFoundError:
        raise InputError(f"hf://{repository} has no revision {revision}.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"The hub has no model {repository} that you may read. Check the name, or run `hf auth login`."
        ) from None
    except (
        Exception
    ) as error:  # The hub's client passes on the errors of whichever HTTP library it uses.
        reason = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        path = _cached(repository, revision, candidates, config)
        if path is None:
            raise InputError(f"Cannot download hf://{name}: {reason}. {OFFLINE_REMEDY}") from None
        logger.info(f"Using the cached copy of hf://{name}, as the download failed: {reason}.")
    if path is None:
        raise InputError(
            f"hf://{repository} has no {' or '.join(candidates)}. Name its weights as hf://{repository}/FILE."
        )
    return path


def _download(repository: str, revision: str | None, files: Sequence[str]) -> Path | None:
    """Returns the first of ``files`` that the hub has, or None. An unchanged file is reused."""
    for file in files:
        try:
            return Path(hub.hf_hub_download(repository, file, revision=revision))
        except errors.LocalEntryNotFoundError:
            raise
        except errors.EntryNotFoundError:
            continue
    return None


def _cached(
    repository: str,
    revision: str | None,
    files: Sequence[str],
    config: str,
) -> Path | None:
    """Returns the first of ``files`` in the cache, or None if it or its config is missing."""
    # The cache gives a path, None if it does not know, or a marker for a file that the hub lacks.
    look_up = partial(hub.try_to_load_from_cache, repository, revision=revision)
    # timm caches its own models without their config, which it carries itself.
    if look_up(config) is None and not repository.startswith("timm/"):
        return None
    return next((Path(found) for found in map(look_up, files) if isinstance(found, str)), None)
