"""Runs the examples of the manual, in one process for each page."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from .easy_data import COLOURS, write_tiles
from .support import ROOT, finish, start


def run_examples(page):
    """A Python block that begins with a file's name is saved under it. Every other block is run."""
    from gn_plugins.cli import main

    names = {}
    for language, code in re.findall(r"```(python|sh)\n(.*?)```", Path(page).read_text(), re.DOTALL):
        if file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code)
        elif language == "python":
            exec(code, names)
        else:
            for program, *words in map(shlex.split, code.replace("\\\n", "").splitlines()):
                assert program == "gn-plugins" and main(words) == 0, words


@pytest.mark.parametrize(
    ("page", "said", "written"),
    [
        ("python.md", "box", ["model_final.pth", "lazy_scores/results.json", "lazy_pictures/photo_pred.png"]),
        (
            "extending.md",
            "The last loss was",
            [
                "plain/results.json",
                "timm_pictures/photo_pred.png",
                "pets/model_final.pth",
                "rough/model_best.pth",
            ],
        ),
    ],
)
def test_the_examples_run(page, said, written, tmp_path, monkeypatch):
    pytest.importorskip("timm")
    write_tiles(tmp_path / "train.json", 4, 0, COLOURS)
    write_tiles(tmp_path / "val.json", 2, 1, COLOURS)
    (tmp_path / "pets").mkdir()
    for number, name in enumerate(["photo", "pets/cat.1", "pets/dog.1"], 1):
        shutil.copy(tmp_path / f"train_{number}.png", tmp_path / f"{name}.png")
    monkeypatch.chdir(tmp_path)
    out, _ = finish(start(ROOT / "docs" / page, launcher=("-m", __name__)))
    assert said in out
    assert [name for name in written if not (tmp_path / "output" / name).exists()] == []


if __name__ == "__main__":
    run_examples(sys.argv[1])
