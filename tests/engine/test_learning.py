"""Each task must learn, and is scored on files that it has not seen."""

import numpy as np
import pytest

from ..classifiers import RESNET
from ..easy_data import write_ramps, write_tiles
from ..support import COMMON, DETECTOR, VIDEO_MODEL, config, results


def scores_after(cli, tmp_path, model, sets, steps, *options):
    run = tmp_path / "run"
    cli(
        *("train", *model, "--train", sets[0], "--val", sets[1], "--out", run),
        *("SOLVER.MAX_ITER", steps, *options),
    )
    assert "seen_in_training" not in results(run)
    return results(run)


@pytest.mark.slow
@pytest.mark.parametrize("batching", ["together", "apart"])
def test_a_detector_learns(batching, device, cli, tmp_path):
    sets = [write_tiles(tmp_path / f"{seed}.json", 40, seed, ("red", "green")) for seed in (0, 1)]
    options = ["MODEL.DEVICE", device, "MODEL.GN.BATCHING", batching, "SOLVER.BASE_LR=0.003"]
    wider = ("FPN.OUT_CHANNELS", "RESNETS.STEM_OUT_CHANNELS", "RESNETS.RES2_OUT_CHANNELS")
    options += [f"MODEL.{key}=16" for key in (*wider, "ROI_HEADS.BATCH_SIZE_PER_IMAGE")]
    # With some seeds a net this thin takes several times as long to tell the colours apart.
    options += ["MODEL.ROI_BOX_HEAD.FC_DIM=64", "MODEL.ROI_BOX_HEAD.NUM_CONV=0", "SEED=3"]
    scores = scores_after(
        cli, tmp_path, DETECTOR, sets, 200, *options, "INPUT.MIN_SIZE_TRAIN=64,64"
    )
    assert min(scores[kind]["AP50"] for kind in ("bbox", "segm")) > 80
    assert min(scores[kind]["AP"] for kind in ("bbox", "segm")) > 45


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "suffix"), [(RESNET, ".png"), (VIDEO_MODEL, ".mp4")], ids=["image", "video"]
)
def test_a_classifier_learns(model, suffix, device, cli, tmp_path):
    """The classes are left and right, so a flip that kept its label would hold it at chance."""
    sets = (
        write_ramps(tmp_path / "train", 8, 0, suffix),
        write_ramps(tmp_path / "val", 10, 1, suffix),
    )
    scores = scores_after(cli, tmp_path, model, sets, 80, "MODEL.DEVICE", device)
    assert config(tmp_path / "run/config.yaml").INPUT.RANDOM_FLIP == "horizontal"
    assert scores["classification"]["top1"] >= 95


@pytest.mark.slow
def test_an_mlp_learns(device, cli, tmp_path):
    generator, sets = np.random.default_rng(0), [tmp_path / "train.csv", tmp_path / "val.csv"]
    for path in sets:
        points = generator.normal(size=(200, 2))
        path.write_text(
            "".join(f"{x:.4f},{y:.4f},{'same' if x * y > 0 else 'other'}\n" for x, y in points)
        )
    model = ["glorot/tanh_n.yaml", *COMMON]
    model += ["MODEL.MLP.DEPTH=2", "MODEL.MLP.WIDTH=16", "SOLVER.BASE_LR=0.2"]
    assert (
        scores_after(cli, tmp_path, model, sets, 400, "MODEL.DEVICE", device)["classification"][
            "top1"
        ]
        >= 85
    )
