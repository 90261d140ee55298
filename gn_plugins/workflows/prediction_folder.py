"""The folder that predict writes. A second call with the same weights adds to it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..data.dataset import Dataset
from ..data.records import Json, Record
from ..engine.results_folder import SOURCES, require_no_input_among, result_files
from ..errors import InputError
from ..files import read_json, write_json

_PICTURE_ENDING = "_pred.png"


class PredictionFolder:
    """sources.json names the weights, and for each input file its name, image id and picture."""

    def __init__(
        self, path: Path, predictions_file: str, weights: dict[str, str], dataset: Dataset
    ) -> None:
        """Refuses a folder in which something else would be replaced, and gives each record its id."""
        self.path, self.predictions, self.sources_file = (
            path,
            path / predictions_file,
            path / SOURCES,
        )
        self.sources: dict[str, Any] = {
            "weights": weights,
            "category_ids": dataset.category_ids,
            "files": {},
        }
        self.entries: list[Json] = []
        require_no_input_among([self.predictions, self.sources_file], [dataset.source])
        if self.sources_file.exists():
            self._read_earlier()
        elif taken := result_files(path):
            raise self._refusal(f"{taken[0].name} is not from predict")
        self._enter(dataset)

    def picture_of(self, record: Record) -> Path:
        return self.path / self.sources["files"][record["source"]]["picture"]

    def write(self, entries: Sequence[Json]) -> None:
        write_json(self.sources_file, self.sources, indent=1)
        write_json(self.predictions, [*self.entries, *entries])

    def _read_earlier(self) -> None:
        try:
            earlier = read_json(self.sources_file)
            if earlier["weights"]["digest"] != self.sources["weights"]["digest"]:
                raise self._refusal(
                    f"its predictions are of other weights, {earlier['weights']['path']}"
                )
            if earlier["category_ids"] != self.sources["category_ids"]:
                raise self._refusal("its predictions number the classes in another way")
            for source, own in earlier["files"].items():
                picture = Path(own["picture"]).name
                self.sources["files"][source] = {
                    "name": own["name"],
                    "image_id": own["image_id"],
                    "picture": picture,
                }
            entries = read_json(self.predictions) if self.predictions.exists() else []
            self.entries = [entry for entry in entries if entry["file_name"]]
        except (KeyError, TypeError, AttributeError):
            raise self._refusal("its files are not in the format that predict writes") from None

    def _enter(self, dataset: Dataset) -> None:
        files = self.sources["files"]
        for record in dataset.records:
            record["source"] = (
                f"{dataset.source}: {record['name']}" if dataset.in_memory else record["file_name"]
            )
        repeated = {record["source"] for record in dataset.records} & files.keys()
        before = {source: files.pop(source) for source in repeated}
        names, ids = (
            {own["name"] for own in files.values()},
            {own["image_id"] for own in files.values()},
        )
        stale = {own["name"] for own in before.values()} | {
            name for name, _ in dataset.skipped
        } - names
        self.entries = [entry for entry in self.entries if entry["file_name"] not in stale]
        known = [*files.values(), *before.values()]
        last = max(
            (own["image_id"] for own in known if isinstance(own["image_id"], int)), default=0
        )
        pictures = {own["picture"].casefold() for own in known}
        pictures |= {path.name.casefold() for path in self.path.glob(f"*{_PICTURE_ENDING}")}
        for number, record in enumerate(dataset.records, 1):
            own = before.get(record["source"], {})
            record.setdefault("image_id", own.get("image_id", last + number))
            if record["name"] in names or record["image_id"] in ids:
                raise self._refusal(
                    f"another file there has the name or the image id of {record['name']}"
                )
            stem = Path(record["file_name"]).stem
            while f"{stem}{_PICTURE_ENDING}".casefold() in pictures:
                stem = f"{stem}_{number}"
            picture = "" if dataset.in_memory else own.get("picture", f"{stem}{_PICTURE_ENDING}")
            pictures.add(picture.casefold())
            files[record["source"]] = {
                "name": record["name"],
                "image_id": record["image_id"],
                "picture": picture,
            }
        # An earlier picture may itself be given as an input.
        redrawn = {
            (self.path / own["picture"]).resolve() for own in before.values() if own["picture"]
        }
        given = (
            Path(r["file_name"]).resolve()
            for r in dataset.records
            if r["file_name"].endswith(_PICTURE_ENDING)
        )
        for path in redrawn.intersection(given):
            raise InputError(f"{path} is an input and would be overwritten. Choose another --out.")

    def _refusal(self, cause: str) -> InputError:
        return InputError(
            f"Nothing is written into {self.path}, since {cause}. Choose another --out."
        )
