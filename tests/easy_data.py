"""Data that a tiny model learns in seconds."""

import json
import shutil

import numpy as np
from PIL import Image

from gn_plugins.data.image import read_picture
from gn_plugins.data.synthetic.shapes import SHAPE_SETS, SIDE, draw_scene
from gn_plugins.data.video.clips import write_video

SIDES = ("lit_left", "lit_right")


def ramp(generator, label, height, width):
    """Noise that is bright on the label's side."""
    light = np.linspace(200, 0, width)[:: 1 - 2 * label, None]
    return (generator.integers(55, size=(height, width, 3)) + light).astype(np.uint8)


def write_ramps(folder, count, seed, suffix=".png", classes=SIDES):
    generator = np.random.default_rng(seed)
    for label, name in enumerate(classes):
        (folder / name).mkdir(parents=True)
        for index in range(count):
            path = folder / name / f"{index}{suffix}"
            if suffix == ".mp4":
                write_video(path, np.stack([ramp(generator, label % 2, 48, 48) for _ in range(16)]))
            else:
                Image.fromarray(ramp(generator, label % 2, 40, 40)).save(path)
    return folder


def write_coco(path, pictures, classes):
    """``pictures`` are (pixels, [(label, x, y, width, height), ...]). They go beside the file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    images, annotations = [], []
    for number, (pixels, objects) in enumerate(pictures, 1):
        name = f"{path.stem}_{number}.{'png' if pixels.dtype == np.uint8 else 'tif'}"
        Image.fromarray(pixels).save(path.parent / name)
        images.append(
            {"id": number, "file_name": name, "height": len(pixels), "width": pixels.shape[1]}
        )
        for label, x, y, w, h in objects:
            shape = {
                "bbox": [x, y, w, h],
                "segmentation": [[x, y, x + w, y, x + w, y + h, x, y + h]],
            }
            annotations.append(
                {"id": len(annotations) + 1, "image_id": number, "category_id": label + 1} | shape
            )
    categories = [{"id": label, "name": name} for label, name in enumerate(classes, 1)]
    path.write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    return path


def write_tiles(path, count, seed, classes=SIDES):
    """Each image has one red or green tile. For SIDES it is red on its label's side only."""
    generator, pictures = np.random.default_rng(seed), []
    for index in range(count):
        pixels = generator.integers(40, size=(64, 64, 3), dtype=np.uint8)
        (w, h), (x, y), label = (
            generator.integers(22, 34, 2).tolist(),
            generator.integers(30, size=2).tolist(),
            index % 2,
        )
        other = 1 - label if classes == SIDES else label
        pixels[y : y + h, x : x + w // 2, label] = pixels[y : y + h, x + w // 2 : x + w, other] = (
            255
        )
        pictures.append((pixels, [(label, x, y, w, h)]))
    return write_coco(path, pictures, classes)


COLOURS = ("red", "green")


def add_keypoints(path):
    """The middles of each tile's left and right halves, which a flip must swap, and of its top."""
    content = json.loads(path.read_text())
    for category in content["categories"]:
        category["keypoints"] = ["left_half", "right_half", "top"]
    for item in content["annotations"]:
        x, y, w, h = item["bbox"]
        item["keypoints"] = [
            x + w // 4,
            y + h // 2,
            2,
            x + 3 * w // 4,
            y + h // 2,
            2,
            x + w // 2,
            y + 2,
            2,
        ]
        item |= {"num_keypoints": 3, "area": w * h, "iscrowd": 0}
    path.write_text(json.dumps(content))
    return path


def write_segments(folder, count, seed):
    """Tiles on a dark ground, as a folder of masks."""
    write_panoptic(folder, count, seed).unlink()
    shutil.rmtree(folder / "panoptic")
    return folder


def write_panoptic(folder, count, seed):
    """The same, and in COCO's panoptic format too. Returns that file."""
    content = json.loads(
        write_tiles(folder / "images/tiles.json", count, seed, COLOURS).read_text()
    )
    (folder / "images/tiles.json").unlink()
    (folder / "classes.txt").write_text("\n".join(["ground", *COLOURS]))
    entries = []
    for image, item in zip(content["images"], content["annotations"], strict=True):
        (x, y, w, h), name, label = item["bbox"], image["file_name"], item["category_id"]
        tile = np.zeros((64, 64), bool)
        tile[y : y + h, x : x + w] = True
        for part, pixels in {
            "masks": tile * label,
            "panoptic": np.where(tile[..., None], (7, 1, 0), (9, 0, 0)),
        }.items():
            (folder / part).mkdir(exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / part / name)
        segments = [{"id": 7 + 256, "category_id": label}, {"id": 9, "category_id": 0}]
        entries.append({"image_id": image["id"], "file_name": name, "segments_info": segments})
    content["categories"] = [
        {"id": i, "name": name, "isthing": i > 0} for i, name in enumerate(["ground", *COLOURS])
    ]
    (folder / "panoptic.json").write_text(json.dumps(content | {"annotations": entries}))
    return folder / "panoptic.json"


def shapeset_example(seed, index):
    """One image of Shapeset and its class, drawn by the code for scenes and not by the stream's."""
    rng = np.random.default_rng([seed, index])
    label = int(rng.integers(len(SHAPE_SETS)))
    return draw_scene(rng, rng.permutation(SHAPE_SETS[label]).tolist(), (SIDE, SIDE)).image, label


def read_image(*arguments):
    return np.array(read_picture(*arguments))


def write_same_ends(folder):
    """Two photos whose files have the same length, and the same first and last 16 kB."""
    folder.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(0).integers(256, size=(200, 200, 3), dtype=np.uint8)
    paths = [folder / "dark.png", folder / "light.png"]
    for path, level in zip(paths, (0, 255), strict=True):
        pixels[80:120] = level
        Image.fromarray(pixels).save(path, compress_level=0)
        with path.open("ab") as file:  # Keeps the stream's own checksum away from the end.
            file.write(bytes(2**14))
    first, second = (path.read_bytes() for path in paths)
    assert len(first) == len(second) and first[: 2**14] == second[: 2**14]
    return paths


def smooth_picture(seed):
    """Has a thumbnail that is unlike any other seed's."""
    coarse = np.random.default_rng(seed).integers(40, 200, (8, 8, 3), np.uint8)
    return np.array(Image.fromarray(coarse).resize((64, 48)))
