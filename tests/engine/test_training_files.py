"""No score takes a file that was trained on for unseen."""

import json
import shutil

import pytest
import torch

from gn_plugins.data import digests
from gn_plugins.data.sources import read_dataset

from ..classifiers import RESNET, write_tinted_noise
from ..easy_data import smooth_picture, write_coco, write_same_ends, write_segments, write_tiles
from ..support import COMMON, DETECTOR, final_weights, results, scores

SHORT = [*RESNET, "SOLVER.MAX_ITER=3", "TEST.MEDIAN_EPOCHS=0"]


@pytest.fixture
def data(tmp_path):
    return write_tinted_noise(tmp_path / "train", 4), write_tinted_noise(
        tmp_path / "val", 2, seed=1
    )


def test_copies_of_validation_files_are_left_out_of_training(cli, data, tmp_path):
    train, val = data
    cli("train", *SHORT, "--train", train, "--val", val, "--out", tmp_path / "clean")
    shutil.copy(val / "red/0.png", train / "red/another name.png")
    (train / "blue/link.png").symlink_to(val / "blue/1.png")
    printed = cli("train", *SHORT, "--train", train, "--val", val, "--out", tmp_path / "run")
    assert "Leaving out 2 training files" in printed and "training score" not in printed
    torch.testing.assert_close(
        final_weights(tmp_path / "run"), final_weights(tmp_path / "clean"), rtol=0, atol=0
    )
    assert "seen_in_training" not in results(tmp_path / "run")


def test_the_training_set_as_validation_gives_a_training_score(cli, scenes, tmp_path):
    command = ["train", *DETECTOR, "SOLVER.MAX_ITER=1"]
    command += ["--train", scenes, "--val", scenes, "--out", tmp_path]
    assert "This is a training score" in cli(*command)
    assert results(tmp_path)["seen_in_training"] == 7


def test_a_later_eval_counts_what_the_weights_and_their_forebears_have_seen(cli, data, tmp_path):
    train, val = data
    cli("train", *SHORT, "--train", train, "--out", tmp_path / "first")
    other = write_tinted_noise(tmp_path / "other", 1, seed=2)
    cli(
        *("train", *SHORT),
        *("--train", other, "--weights", tmp_path / "first", "--out", tmp_path / "tuned"),
    )
    shutil.copy(train / "red/0.png", val / "red/old.png")
    shutil.copy(other / "red/0.png", val / "red/new.png")
    shutil.rmtree(train)
    for name, seen in (("first", 1), ("tuned", 2)):
        weights = shutil.copy(tmp_path / name / "model_final.pth", tmp_path / f"{name}.pth")
        printed = cli(
            "eval", *RESNET, "--weights", weights, "--val", val, "--out", tmp_path / f"of_{name}"
        )
        assert f"training score: {seen} of these files" in printed
        assert results(tmp_path / f"of_{name}")["seen_in_training"] == seen


def test_the_held_out_part_stays_when_the_folder_changes(cli, data, tmp_path):
    run = tmp_path / "run"
    cli("train", *SHORT, "--train", data[0], "--out", run, "DATASETS.HOLD_OUT=0.5")
    shutil.copy(data[1] / "blue/0.png", data[0] / "blue/00.png")
    cli("eval", run, "--out", tmp_path / "again")
    before, after = (
        (folder / "predictions.json").read_text() for folder in (run, tmp_path / "again")
    )
    assert before == after and scores(run)["classification"]["scored"] == 6
    assert "seen_in_training" not in results(tmp_path / "again")
    gone = next(iter(torch.load(run / "model_final.pth")["files"]["held_out"].values()))
    (data[0] / gone).unlink()
    assert gone in cli("eval", run, "--out", tmp_path / "fewer", status=1)
    cli("eval", run, "--out", tmp_path / "fewer", "--skip-bad")
    assert scores(tmp_path / "fewer")["classification"]["failed"] == [gone]


@pytest.mark.parametrize("hold_out", [0, 0.25])
def test_a_run_goes_on_without_a_lost_file_and_takes_it_back(hold_out, cli, data, tmp_path):
    command = ["train", *SHORT, f"DATASETS.HOLD_OUT={hold_out}"]
    command += ["--train", data[0], "--out", tmp_path / "run"]
    cli(*command)
    files = torch.load(tmp_path / "run/model_final.pth")["files"]
    lost = next(
        path
        for path in sorted(data[0].glob("*/*"))
        if f"{path.parent.name}/{path.name}" not in files["held_out"].values()
    )
    lost.rename(tmp_path / "aside")
    assert "or add --skip-bad" in cli(*command, "--resume", "SOLVER.MAX_ITER=4", status=1)
    count = len(files["trained"])
    assert f"Training on {count - 1} files" in cli(
        *command, "--resume", "SOLVER.MAX_ITER=4", "--skip-bad"
    )
    (tmp_path / "aside").rename(lost)
    assert f"Training on {count} files" in cli(*command, "--resume", "SOLVER.MAX_ITER=5")
    assert not hold_out or "seen_in_training" not in results(tmp_path / "run")


def test_a_table_that_is_validated_on_too_is_known_by_its_rows(cli, tmp_path):
    (tmp_path / "a.csv").write_text("".join(f"{row},{row % 3}.5,c{row % 2}\n" for row in range(20)))
    model = ["glorot/tanh.yaml", "MODEL.DEVICE=cpu", "MODEL.MLP.WIDTH=4", "SOLVER.MAX_ITER=1"]
    data = [
        "--train",
        tmp_path / "a.csv",
        "--val",
        shutil.copy(tmp_path / "a.csv", tmp_path / "b.csv"),
    ]
    cli("train", *model, *data, "--out", tmp_path / "run")
    assert results(tmp_path / "run")["seen_in_training"] == 20


def test_files_with_the_same_ends_are_not_taken_for_copies(cli, data, tmp_path):
    first, second = write_same_ends(tmp_path / "pair")
    shutil.copy(first, data[0] / "red")
    shutil.copy(second, data[1] / "red")
    printed = cli("train", *SHORT, "--train", data[0], "--val", data[1], "--out", tmp_path / "run")
    assert "Training on 13 files" in printed and "seen_in_training" not in results(tmp_path / "run")


def test_a_file_is_hashed_again_only_when_it_has_changed(data, monkeypatch):
    before = digests.content_digests(read_dataset(str(data[0])))
    read, file_digest = [], digests.file_digest
    monkeypatch.setattr(digests, "file_digest", lambda path: read.append(path) or file_digest(path))
    changed = shutil.copy2(data[0] / "blue/1.png", data[0] / "blue/0.png")
    after = digests.content_digests(read_dataset(str(data[0])))
    assert read == [str(changed)] and after == [before[1], *before[1:]] != before


@pytest.mark.parametrize("change", ["replaced", "swapped"])
def test_a_resume_refuses_other_pixels_under_the_same_name(change, cli, data, tmp_path):
    command = ["train", *SHORT, "--train", data[0], "--out", tmp_path / "run"]
    cli(*command)
    red, other = data[0] / "red/0.png", data[change == "replaced"] / "blue/0.png"
    before = red.read_bytes()
    shutil.copy(other, red)
    other.write_bytes(before)
    command += ["--resume", "SOLVER.MAX_ITER=4"]
    assert "replaced" in (message := cli(*command, status=1)) and "red/0.png" in message
    count = 11 if change == "replaced" else 10
    assert f"Training on {count} files" in cli(*command, "--skip-bad")


def test_a_resume_refuses_a_replaced_label_image(cli, tmp_path):
    masks = write_segments(tmp_path / "data", 4, 0) / "masks"
    command = ["train", "quick/semantic_fpn_gn.yaml", *COMMON, "--train", masks.parent]
    command += ["--out", tmp_path / "run", "SOLVER.IMS_PER_BATCH=2"]
    cli(*command, "SOLVER.MAX_ITER=1")
    shutil.copy(masks / "tiles_1.png", masks / "tiles_3.png")
    assert "tiles_3.png" in cli(*command, "--resume", "SOLVER.MAX_ITER=2", status=1)


def test_a_photo_in_two_classes_is_named_and_left_out(cli, data, tmp_path):
    shutil.copy(data[0] / "red/0.png", data[0] / "blue/twin.png")
    command = ["train", *SHORT, "--train", data[0], "--out", tmp_path / "run"]
    said = cli(*command)
    assert "different labels" in said and "red/0.png" in said and "twin.png" in said
    assert "Training on 11 files" in said
    assert "Training on 11 files" in cli(*command, "--resume", "SOLVER.MAX_ITER=4")
    assert "twin.png" in cli("check", data[0])


@pytest.mark.parametrize(("shift", "status"), [(0.5, 0), (9, 1)])
def test_two_exports_must_agree_on_a_photos_boxes(shift, status, cli, tmp_path):
    first, second = (write_tiles(tmp_path / name / "a.json", 4, 0) for name in ("old", "new"))
    content = json.loads(second.read_text())
    item = content["annotations"][0]
    item["bbox"][1] += shift
    item["segmentation"][0][1::2] = [y + shift for y in item["segmentation"][0][1::2]]
    second.write_text(json.dumps(content))
    command = ["train", *DETECTOR, "SOLVER.MAX_ITER=1", "--train", first, "--train", second]
    said = cli(*command, "--out", tmp_path / "run", status=status)
    assert ("new/a_1.png" if status else "Training on 8 files") in said
    assert not status or "on 6 files" in cli(*command, "--out", tmp_path / "run", "--skip-bad")


def write_scenes_again(path, seeds, brighter=0):
    """Smooth pictures. With ``brighter`` they are near copies, under other names."""
    pictures = [(smooth_picture(seed) + brighter, [(0, 9, 9, 30, 30)]) for seed in seeds]
    return write_coco(path, pictures, ["thing"])


@pytest.mark.slow
@pytest.mark.parametrize("continues", [False, True])
def test_no_held_out_photo_has_a_near_copy_in_another_training_set(continues, cli, tmp_path):
    seeds = {"old": range(30), "new": [*range(29, -1, -1), *range(30, 50)]}
    old = write_scenes_again(tmp_path / "old/old.json", seeds["old"])
    new = write_scenes_again(tmp_path / "new/new.json", seeds["new"], brighter=9)
    command = ["train", *DETECTOR, "SOLVER.MAX_ITER=1", "DATASETS.HOLD_OUT=0.2", "--train", old]
    if continues:
        cli(*command, "--out", tmp_path / "first")
        command += ["--weights", tmp_path / "first"]
    said = cli(*command, "--train", new, "--out", tmp_path / "run")

    def held_out(run):
        return {*torch.load(tmp_path / run / "model_final.pth")["files"]["held_out"].values()}

    held = held_out("run")
    sides = {True: set(), False: set()}
    for name, own in seeds.items():
        for number, seed in enumerate(own, 1):
            sides[f"{name}_{number}.png" in held].add(seed)
    assert sides[True].isdisjoint(sides[False]) and 8 <= len(held) <= 32
    assert f"Holding out {len(held)} of 80 files ({len(held) / 80:.0%})" in said
    assert not continues or held_out("first") < held
    cli("eval", tmp_path / "run", "--out", tmp_path / "again")
    assert results(tmp_path / "again") == results(tmp_path / "run")


def test_a_continued_run_holds_nothing_out_beside_other_validation_data(cli, data, tmp_path):
    cli("train", *SHORT, "--train", data[0], "--out", tmp_path / "first", "DATASETS.HOLD_OUT=0.5")
    command = ["train", tmp_path / "first/config.yaml", "--train", data[0], "--val", data[1]]
    assert "Training on 12 files" in cli(*command, "--out", tmp_path / "second")
    assert "Training on 12 files" in cli(
        *("train", tmp_path / "second/config.yaml", "--resume", "SOLVER.MAX_ITER=4")
    )
