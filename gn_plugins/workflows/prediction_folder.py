"""The folder that predict writes. A second call with the same weights adds to it."""

from pathlib import Path

from ..data.dataset import Dataset
from ..data.records import Json, Record
from ..engine.results_folder import SOURCES, require_no_input_among, result_files
from ..errors import InputError
from ..files import read_json, write_json
from ..tasks import TASKS

_PICTURE_ENDING = "_pred.png"


def is_output(file: Path, out: Path) -> bool:
    """Whether ``file`` is in the folder ``out``, under a name that predict writes there."""
    names = {SOURCES, *(task.evaluator.predictions_file for task in TASKS)}
    video_endings = [ending for task in TASKS for ending in task.video.endings]
    has_our_name = file.name in names or file.name.endswith((_PICTURE_ENDING, *video_endings))
    return has_our_name and file.parent.resolve() == out.resolve()


class PredictionFolder:
    """Gives each record its image id and its picture, or refuses to replace something else.

    Args:
        path: The folder.
        predictions_file: The name of the task's file of predictions.
        weights: The "path" and "digest" of the model.
        dataset: The inputs. Each record gets a "source" and an "image_id".
        draws: Whether this call draws pictures.

    Attributes:
        files: For each input of this call and of earlier ones, its "name", "image_id" and
            "picture". sources.json holds them, with the weights.
        labels: For each folder of labels, what it was made from. sources.json holds that too.
        entries: The earlier predictions that are kept.
    """

    def __init__(
        self,
        path: Path,
        predictions_file: str,
        weights: dict[str, str],
        dataset: Dataset,
        draws: bool,
    ) -> None:
        self.path = path
        self.predictions = path / predictions_file
        self.sources_file = path / SOURCES
        self.files: dict[str, Json] = {}
        self.labels: dict[str, Json] = {}
        self.sources = {
            "weights": weights,
            "category_ids": dataset.category_ids,
            "labels": self.labels,
            "files": self.files,
        }
        self.entries: list[Json] = []
        require_no_input_among([self.predictions, self.sources_file], [dataset.source])
        if self.sources_file.exists():
            self._read_earlier(weights["digest"], dataset)
        elif taken := result_files(path):
            raise self._refusal(f"{taken[0].name} is not from predict")
        self._add_files(dataset, draws)

    def picture_of(self, record: Record) -> Path:
        """Returns where to draw the record's predictions."""
        return self.path / self.files[record["source"]]["picture"]

    def claim_labels(self, path: Path, origin: Json) -> None:
        """Records what a folder of labels is made from, and refuses one of another origin.

        ``write`` must come before the labels, so that an interrupted call knows them as its own.
        """
        if path.exists() and self.labels.get(path.name) != origin:
            raise self._refusal(f"{path.name} is of another call, and may have been corrected")
        self.labels[path.name] = origin

    def write(self, entries: list[Json]) -> None:
        """Writes sources.json, and ``entries`` after the earlier predictions."""
        write_json(self.sources_file, self.sources, indent=1)
        write_json(self.predictions, self.entries + entries)

    def _read_earlier(self, digest: str, dataset: Dataset) -> None:
        try:
            earlier = read_json(self.sources_file)
            if earlier["weights"]["digest"] != digest:
                raise self._refusal(
                    f"its predictions are of other weights, {earlier['weights']['path']}"
                )
            if earlier["category_ids"] != dataset.category_ids:
                raise self._refusal("its predictions number the classes in another way")
            self.labels |= earlier.get("labels", {})
            for source, file in earlier["files"].items():
                self._list(source, file, Path(file["picture"]).name)
            if self.predictions.exists():
                self.entries = [own for own in read_json(self.predictions) if own["file_name"]]
        except (KeyError, TypeError, AttributeError):
            raise self._refusal("its files are not in the format that predict writes") from None

    def _add_files(self, dataset: Dataset, draws: bool) -> None:
        ids = [file["image_id"] for file in self.files.values()]
        last_id = max((own for own in ids if isinstance(own, int)), default=0)
        pictures = {file["picture"].casefold() for file in self.files.values()}
        pictures |= {path.name.casefold() for path in self.path.glob(f"*{_PICTURE_ENDING}")}

        # A file that is given again loses its earlier predictions, and keeps its id and picture.
        repeated = {}
        for record in dataset.records:
            source = record["file_name"]
            if dataset.in_memory:
                source = f"{dataset.source}: {record['name']}"
            record["source"] = source
            if source in self.files:
                repeated[source] = self.files.pop(source)
        other_names = {file["name"] for file in self.files.values()}
        other_ids = {file["image_id"] for file in self.files.values()}
        stale = {name for name, _ in dataset.skipped} - other_names
        stale |= {file["name"] for file in repeated.values()}
        self.entries = [entry for entry in self.entries if entry["file_name"] not in stale]

        for number, record in enumerate(dataset.records, 1):
            earlier = repeated.get(record["source"], {})
            record.setdefault("image_id", earlier.get("image_id", last_id + number))
            if record["name"] in other_names or record["image_id"] in other_ids:
                raise self._refusal(
                    f"another file there has the name or the image id of {record['name']}"
                )
            stem = Path(record["file_name"]).stem
            while (stem + _PICTURE_ENDING).casefold() in pictures:
                stem += f"_{number}"
            picture = earlier.get("picture") or (stem + _PICTURE_ENDING if draws else "")
            pictures.add(picture.casefold())
            self._list(record["source"], record, picture)

        # An earlier picture may itself be given as an input.
        given = [record["file_name"] for record in dataset.records]
        redrawn = [self.path / file["picture"] for file in repeated.values()]
        require_no_input_among(redrawn, [name for name in given if name.endswith(_PICTURE_ENDING)])

    def _list(self, source: str, file: Json | Record, picture: str) -> None:
        self.files[source] = {
            "name": file["name"],
            "image_id": file["image_id"],
            "picture": picture,
        }

    def _refusal(self, cause: str) -> InputError:
        return InputError(
            f"Nothing is written into {self.path}, since {cause}. Choose another --out."
        )
