"""From an hf:// name to a file in the Hugging Face cache."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import huggingface_hub as hub

from ..errors import InputError

TIMEOUT_SECONDS = 15
WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")
OFFLINE_REMEDY = "Check the connection, or download it on another machine and give its path instead."
_NAME = r"(?P<repository>[^/@]+/[^/@]+)(@(?P<revision>refs/pr/\d+|[^/]+))?(/(?P<file>.+))?"


@dataclass(frozen=True)
class _Snapshot:
    repository: str
    revision: str | None

    def cached(self, file: str) -> object:
        """A path, None if the cache does not know, or another value for a file that it knows to be absent."""
        return hub.try_to_load_from_cache(self.repository, file, revision=self.revision)

    def get(self, file: str) -> Path | None:
        if (cached := self.cached(file)) is not None:
            return Path(cached) if isinstance(cached, str) else None
        # hf_hub_download retries for long, and lets the environment override its timeout.
        with suppress(hub.errors.EntryNotFoundError):
            url = hub.hf_hub_url(self.repository, "config.json", revision=self.revision)
            hub.get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS)
        try:
            return Path(hub.hf_hub_download(self.repository, file, revision=self.revision))
        except hub.errors.LocalEntryNotFoundError:
            raise
        except hub.errors.EntryNotFoundError:
            return None


def from_hub(name: str) -> Path:
    """Fetch the weights, and beside them the config.json that describes a timm model."""
    parts = re.fullmatch(_NAME, name.strip("/"))
    if parts is None:
        raise InputError(f"hf://{name} is not a hub name. Write hf://org/name[@revision][/FILE].")
    repository, candidates = parts["repository"], [parts["file"]] if parts["file"] else WEIGHTS_FILES
    snapshot, path = _Snapshot(repository, parts["revision"] and unquote(parts["revision"])), None
    try:
        path = next(
            (Path(found) for found in map(snapshot.cached, candidates) if isinstance(found, str)), None
        )
        snapshot.get(str(Path(candidates[0]).with_name("config.json")))
        path = path or next(filter(None, map(snapshot.get, candidates)), None)
    except hub.errors.RevisionNotFoundError:
        raise InputError(f"hf://{repository} has no revision {snapshot.revision}.") from None
    except (hub.errors.RepositoryNotFoundError, hub.errors.HFValidationError):
        raise InputError(
            f"The hub has no model {repository} that you may read. Check the name, or run `hf auth login`."
        ) from None
    except Exception as error:  # The hub's client passes on the errors of whichever HTTP library it uses.
        # timm caches its own models without their config, which it carries itself.
        if path is None or not repository.startswith("timm/"):
            reason = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
            raise InputError(f"Cannot download hf://{name}: {reason}. {OFFLINE_REMEDY}") from None
    if path is None:
        raise InputError(
            f"hf://{repository} has no {' or '.join(candidates)}. Name its weights as hf://{repository}/FILE."
        )
    return path
