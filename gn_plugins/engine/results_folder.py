"""Where scores go. They record their data and weights, and replace no input or other result."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path

from ..data.dataset import Dataset
from ..data.digests import content_digests, digest, results_digest
from ..errors import InputError
from ..files import Json, read_json
from ..tasks import TASKS

RESULTS = "results.json"
SOURCES = "sources.json"  # Beside what predict writes.

# What was scored: the "path" and "digest" of the "data", and of the "weights" or "predictions".
Provenance = dict[str, dict[str, str]]


def describe_file(path: Path) -> dict[str, str]:
    """Returns the file's "path" and "digest"."""
    return {"path": str(path.absolute()), "digest": f"{results_digest(path):016x}"}


def describe_data(dataset: Dataset, decoded: bool = True) -> dict[str, str]:
    """Returns the data's "path" and "digest". Without ``decoded``, only the annotations count."""
    contents = []
    if decoded:
        contents = content_digests(dataset)
    text = f"{dataset.fingerprint()}{contents}"
    return {"path": dataset.source, "digest": f"{digest(text.encode()):016x}"}


def provenances_of(datasets: Sequence[Dataset], path: Path) -> list[Provenance]:
    """Says for each dataset that the weights at ``path`` were scored on it."""
    weights = describe_file(path)
    return [{"data": describe_data(dataset), "weights": weights} for dataset in datasets]


def result_files(folder: Path) -> list[Path]:
    """Returns the folder's results.json and its files of predictions, of any task."""
    names = sorted({task.evaluator.predictions_file for task in TASKS})
    # With several validation sets, each one's predictions have its number in front.
    patterns = [RESULTS, *names, *(f"[0-9]*_{name}" for name in names)]
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]


def require_no_input_among(outputs: Iterable[Path], inputs: Iterable[str | Path]) -> None:
    """Raises ``InputError`` if one of ``outputs`` is the same file as one of ``inputs``."""
    for output, path in product(outputs, map(Path, inputs)):
        if output.exists() and path.is_file() and output.samefile(path):
            raise InputError(
                f"{output} is an input and would be overwritten. Choose another --out."
            )


def saved_results(folder: Path) -> list[Json]:
    """Returns the results of each validation set. A results.json of another form has none."""
    with suppress(OSError, InputError, AttributeError, TypeError):
        results = read_json(folder / RESULTS)
        if "data" in results:
            return [dict(results)]
        return [dict(own) for own in results.values() if "data" in own]
    return []


def holds_other_results(folder: Path, provenances: Sequence[Provenance]) -> bool:
    """Whether the folder has results that those of ``provenances`` must not replace."""
    if not (folder / RESULTS).exists():
        of_the_run = (folder / "model_final.pth").exists() and not (folder / SOURCES).exists()
        return "weights" in provenances[0] and bool(result_files(folder)) and not of_the_run
    saved = saved_results(folder)
    return len(saved) != len(provenances) or not all(map(_replaces, provenances, saved))


def _replaces(provenance: Provenance, saved: Json) -> bool:
    with suppress(KeyError, TypeError):
        # The data may have been mended since, so its digest does not count.
        if saved["failed"] and saved["data"]["path"] == provenance["data"]["path"]:
            return _digests(saved)[1:] == _digests(provenance)[1:]
    return _digests(saved) == _digests(provenance)


def require_room(
    folder: Path, provenances: Sequence[Provenance], inputs: Iterable[str | Path]
) -> None:
    """Raises ``InputError`` if new results would replace one of ``inputs``, or other results."""
    outputs = [folder / RESULTS]
    if "weights" in provenances[0]:  # Predictions are written too.
        outputs = result_files(folder)
    require_no_input_among(outputs, inputs)
    if holds_other_results(folder, provenances):
        raise InputError(
            f"{result_files(folder)[0]} is not a result of this data and these weights, "
            "so it is kept. Choose another --out."
        )


def folder_below(home: Path, provenances: Sequence[Provenance], options: Sequence[str]) -> Path:
    """Returns a folder in ``home``/eval, the same one for the same data, weights and options."""
    digests = list(map(_digests, provenances))
    mark = digest(json.dumps([digests, options]).encode())
    names = (Path(provenances[0][part]["path"]).stem[:40] for part in ("data", "weights"))
    return home / "eval" / f"{'-'.join(names)}-{mark % 16**8:08x}"


def move_results_aside(folder: Path) -> None:
    """Moves the folder's results and predictions into a folder in ``folder``/eval."""
    files = result_files(folder)
    if files:
        aside = folder / "eval" / f"earlier-{results_digest(files[0]) % 16**8:08x}"
        aside.mkdir(parents=True, exist_ok=True)
        for path in files:
            path.replace(aside / path.name)


def _digests(results: Json) -> list[str | None]:
    parts = (results.get(part) for part in ("data", "weights", "predictions"))
    return [part.get("digest") if isinstance(part, dict) else None for part in parts]
