"""Tells from the name of a folder or a file which split it holds."""

import re
from functools import lru_cache

from ..inventory import FileKind, register_file_kind
from ..media import head_of

# Our name for each word by which exports name a split.
SPLITS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
# Pascal VOC's list of the train and the val split together.
TRAINVAL = "trainval"
# Words that say what kind of file a folder holds, and not which of them.
CONTENT_WORDS = frozenset(
    {"image", "images", "img", "imgs", "jpegimages", "photos", "pictures", "masks"}
    | {"label", "labels", "annotation", "annotations", "annots", "ann", "anns"}
    | {"xml", "xmls", "json", "jsons", "txt"}
)
_CONTENT_WORD = re.compile(rf"(?<![^\W\d_])(?:{'|'.join(CONTENT_WORDS)})(?![^\W\d_])")
_FILLER_WORDS = CONTENT_WORDS | {"obj", "data", "set", "list", "split", "autosplit"}


def split_named(name: str) -> str:
    """Returns the split that a name such as Valid, train2017 or obj_test_data stands for.

    That is "" for a name with any other word in it, such as test_tubes.
    """
    words = [word for word in re.findall(r"[^\W\d_]+", name.lower()) if word not in _FILLER_WORDS]
    if words == [TRAINVAL]:
        return TRAINVAL
    return SPLITS.get(" ".join(words), "")


@lru_cache(1024)
def without_content_words(folder: str) -> str:
    """Returns what val_images and labels-val have in common. The name must be in lower case."""
    return _CONTENT_WORD.sub("", folder).strip(" _-.")


def split_of_folders(name: str) -> str:
    """Returns the split of the innermost folder of a relative path that has one, or else ""."""
    splits = map(split_named, reversed(name.split("/")[:-1]))
    return next(filter(None, splits), "")


SPLIT_LIST = register_file_kind(
    FileKind(
        "a list of a split",
        (".txt",),
        lambda path: split_named(path.stem) and head_of(path).strip(),
    )
)
