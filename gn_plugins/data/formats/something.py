"""Something-Something V2's JSON lists. A video's class is its template, without the brackets."""

from ...errors import InputError
from ...files import read_json
from ..dataset import Dataset
from .labelled.labels import labelled_dataset, locate_rows
from .source import Source, register_format


def _recognises(source: Source) -> bool:
    match source.json:
        case [{"id": _, "template": _}, *_]:
            return True
    return False


@register_format(_recognises)
def read_something_something(source: Source) -> Dataset:
    index_file = next(source.path.parent.glob("*labels.json"), None)
    numbers = {}
    listed = []
    try:
        for video in source.json:
            label = video["template"].replace("[", "").replace("]", "")
            listed.append((0, str(video["id"]), label))
        if index_file is not None:
            numbers = {name: int(number) for name, number in read_json(index_file).items()}
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"{source.name} or its labels.json is not in Something-Something's format: "
            f"{error!r:.200}"
        ) from None
    classes = sorted(numbers, key=numbers.__getitem__) or sorted({label for *_, label in listed})
    return labelled_dataset(source, locate_rows(listed, source.path, source.root), classes, "video")
