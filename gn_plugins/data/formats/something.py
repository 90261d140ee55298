"""Something-Something V2's JSON lists. A video's class is its template, without the brackets."""

from ...errors import InputError
from ...files import read_json
from ..dataset import Dataset
from .labelled.reader import named_dataset
from .labelled.rows import located_rows
from .source import Source, register_format


def _recognises(source: Source) -> bool:
    first = source.json[0] if isinstance(source.json, list) and source.json else None
    return isinstance(first, dict) and {"id", "template"} <= first.keys()


@register_format(_recognises)
def read_something_something(source: Source) -> Dataset:
    index = next(source.path.parent.glob("*labels.json"), None)
    try:
        listed = [
            (0, str(own["id"]), own["template"].replace("[", "").replace("]", ""))
            for own in source.json
        ]
        numbers = (
            {}
            if index is None
            else {name: int(number) for name, number in read_json(index).items()}
        )
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"{source.name} or its labels.json is not in Something-Something's format: {error!r:.200}"
        ) from None
    classes = sorted(numbers, key=numbers.__getitem__) or sorted({label for *_, label in listed})
    return named_dataset(source, located_rows(listed, source.path, source.root), classes, "video")
