"""Where scores go. Each records its data and weights, and never replaces an input or another's result."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..data.dataset import Dataset
from ..data.digests import content_digests, digest, file_digest
from ..errors import InputError
from ..files import read_json
from ..tasks import TASKS

RESULTS = "results.json"
SOURCES = "sources.json"  # Beside what predict writes.

# Under "data" and "weights", or "predictions" in place of weights: a "path" and a "digest".
Origin = dict[str, dict[str, str]]


def describe_file(path: Path) -> dict[str, str]:
    return {"path": str(path.absolute()), "digest": f"{file_digest(path):016x}"}


def describe_data(dataset: Dataset, decoded: bool = True) -> dict[str, str]:
    """Without ``decoded``, only the annotations count."""
    contents = content_digests(dataset.records) if decoded else []
    return {
        "path": dataset.source,
        "digest": f"{digest(f'{dataset.fingerprint()}{contents}'.encode()):016x}",
    }


def result_files(folder: Path) -> list[Path]:
    names = sorted({task.evaluator.predictions_file for task in TASKS})
    # With several validation sets, each one's predictions have its number in front.
    patterns = [
        RESULTS,
        *(f"{number}{name}" for number in ("", "[0-9]*_") for name in names),
    ]
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]


def require_no_input_among(outputs: Iterable[Path], inputs: Iterable[str | Path]) -> None:
    existing = [path for path in map(Path, inputs) if path.is_file()]
    for output in outputs:
        if output.exists() and any(output.samefile(path) for path in existing):
            raise InputError(
                f"{output} is an input and would be overwritten. Choose another --out."
            )


def saved_results(folder: Path) -> list[dict[str, Any]]:
    """Those of each validation set. There are none in a file of another form."""
    with suppress(OSError, InputError, AttributeError, TypeError):
        results = read_json(folder / RESULTS)
        return [
            dict(own)
            for own in ([results] if "data" in results else results.values())
            if "data" in own
        ]
    return []


def holds_other_results(folder: Path, origins: Sequence[Origin]) -> bool:
    if not (folder / RESULTS).exists():
        of_the_run = (folder / "model_final.pth").exists() and not (folder / SOURCES).exists()
        return "weights" in origins[0] and bool(result_files(folder)) and not of_the_run
    saved = saved_results(folder)
    return len(saved) != len(origins) or not all(map(_replaces, origins, saved))


def _replaces(origin: Origin, saved: dict[str, Any]) -> bool:
    """Where files had failed, the same data may have been mended since."""
    with suppress(KeyError, TypeError):
        if (
            saved.get("classification", saved).get("failed")
            and saved["data"]["path"] == origin["data"]["path"]
        ):
            return _digests(saved)[1:] == _digests(origin)[1:]
    return _digests(saved) == _digests(origin)


def require_room(folder: Path, origins: Sequence[Origin], inputs: Iterable[str | Path]) -> None:
    require_no_input_among(
        result_files(folder) if "weights" in origins[0] else [folder / RESULTS], inputs
    )
    if holds_other_results(folder, origins):
        raise InputError(
            f"{result_files(folder)[0]} is not a result of this data and these weights, so it is kept. "
            "Choose another --out."
        )


def folder_below(home: Path, origins: Sequence[Origin], options: Sequence[str]) -> Path:
    """The same one for the same data, weights and settings."""
    mark = digest(json.dumps([[*map(_digests, origins)], list(options)]).encode())
    names = (Path(origins[0][part]["path"]).stem[:40] for part in ("data", "weights"))
    return home / "eval" / f"{'-'.join(names)}-{mark % 16**8:08x}"


def move_results_aside(folder: Path) -> None:
    if files := result_files(folder):
        aside = folder / "eval" / f"earlier-{file_digest(files[0]) % 16**8:08x}"
        aside.mkdir(parents=True, exist_ok=True)
        for path in files:
            path.replace(aside / path.name)


def _digests(results: dict[str, Any]) -> list[Any]:
    parts = (results.get(part) for part in ("data", "weights", "predictions"))
    return [part.get("digest") if isinstance(part, dict) else None for part in parts]
