"""Finds the images of a COCO file in the places where tools export them."""

import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from ....errors import InputError

_SAMPLE = 50


def locate_images(
    json_file: Path, root: Path | None, names: Sequence[str], masks: Path | None = None
) -> list[str]:
    """The absolute path of each ``file_name``, from the one folder in which most of them lie.

    That is never ``masks``, whose files may have the images' names.
    """
    listed = [name.replace("\\", "/") for name in names]
    # Label Studio and labelme converters keep the folders of the machine they ran on.
    spellings = [listed]
    if any("/" in name for name in listed):
        bare = [PurePosixPath(name).name for name in listed]
        if len(set(bare)) == len(set(listed)):
            spellings.append(bare)

    if any("%" in name for name in listed):  # Label Studio writes names as in a URL.
        spellings += [[*map(unquote, spelling)] for spelling in spellings]

    folders = [folder for folder in _folders(json_file, root) if folder != masks]
    best: tuple[int, Path, list[str]] = (0, folders[0], listed)
    for spelling in spellings:
        sample = spelling[:: max(len(spelling) // _SAMPLE, 1)]
        found = {
            folder: [name for name in sample if (folder / name).is_file()] for folder in folders
        }
        folder = max(found, key=lambda candidate: len(found[candidate]))
        if len(found[folder]) > best[0]:
            best = (len(found[folder]), folder, spelling)
            if folder != root:
                _require_no_rival(json_file, folder, found)
    prefix = str(best[1].absolute())
    return [os.path.join(prefix, name) for name in best[2]]  # noqa: PTH118 (pathlib is ten times slower)


def _folders(json_file: Path, root: Path | None) -> list[Path]:
    split = (
        json_file.stem.removeprefix("instances_")
        .removeprefix("person_keypoints_")
        .removeprefix("panoptic_")
    )
    below = [split, f"images/{split}", "images", "data", "JPEGImages"]
    if root is not None:
        return [root, *(root / name for name in below)]
    beside = json_file.absolute().parent
    above = [beside.parent / name for name in (split, f"images/{split}", "images", "")]
    return [beside, *(beside / name for name in below), *above]


def _require_no_rival(json_file: Path, folder: Path, found: dict[Path, list[str]]) -> None:
    for rival, names in found.items():
        if (
            names == found[folder]
            and (rival / names[0]).read_bytes() != (folder / names[0]).read_bytes()
        ):
            raise InputError(
                f"{json_file}: both {folder} and {rival} hold a different {names[0]}. Choose one with --root."
            )
