"""What a trained classifier's checkpoint serves for, and what it is refused for."""

import json

import pytest
import torch

from gn_plugins.engine.checkpoint import read_weights
from gn_plugins.errors import InputError
from gn_plugins.weights.rename import canonical_tensors, is_resnet

from ..classifiers import RESNET, VGG, with_norm, write_tinted_noise
from ..support import COMMON, DETECTOR, VIDEO_MODEL, final_weights, results
from .builders import C4, CLASSIFIER, FPN, I3D, R18, config, load, save, save_ours, trained

WS = ["MODEL.WEIGHT_STANDARDIZATION", "True"]
STANDARDIZED, WN = {WS[0]: True}, {"MODEL.RESNETS.NORM": "WN"}
# I3D's proportions, at a sixteenth of the width.
SLIM_50 = [
    *("MODEL.RESNETS.DEPTH", "50", "MODEL.RESNETS.STEM_OUT_CHANNELS", "4"),
    *("MODEL.RESNETS.WIDTH_PER_GROUP", "4"),
    *("MODEL.RESNETS.RES2_OUT_CHANNELS", "16", "MODEL.GN.NUM_GROUPS", "2"),
]
SLIM_C4 = [
    C4,
    *COMMON,
    *("INPUT.MIN_SIZE_TRAIN", "64", "SOLVER.IMS_PER_BATCH", "1"),
    *("MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", "8"),
    *("MODEL.ROI_MASK_HEAD.CONV_DIM", "8"),
]
MLP = ["glorot/base_mlp.yaml", *COMMON, "MODEL.MLP.WIDTH", "8", "MODEL.MLP.DEPTH", "2"]
VGG_16 = "imagenet/vgg_16_gn.yaml"
TINY_VGG = {
    "MODEL.VGG.WIDTH": 2,
    "MODEL.VGG.FC_DIM": 8,
    "MODEL.VGG.NORM": "LN",
    "INPUT.CROP_SIZE": 32,
}


@pytest.fixture(scope="module")
def tints(tmp_path_factory):
    return write_tinted_noise(tmp_path_factory.mktemp("tints"), 2)


def train(cli, words, data, run, *more):
    return cli("train", *words, "--train", data, "--out", run, "SOLVER.MAX_ITER", "2", *more)


def saved(folder, name, settings):
    cfg = config(name, settings)
    return save_ours(folder / "a.pth", cfg, trained(cfg))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "options"),
    [("FPN", []), ("C4", []), ("I3D", []), ("FPN", WS)],
    ids=["FPN", "C4", "I3D", "FPN-WS"],
)
def test_every_backbone_tensor_arrives(cli, tints, scenes, motions, tmp_path, target, options):
    train(cli, [*RESNET, *SLIM_50, *options], tints, tmp_path / "pre")
    words, data = {
        "FPN": (DETECTOR, scenes),
        "C4": (SLIM_C4, scenes),
        "I3D": (VIDEO_MODEL, motions),
    }[target]
    start = ["MODEL.WEIGHTS", tmp_path / "pre/model_final.pth"]
    start += ["SOLVER.BASE_LR", "0", "SOLVER.MAX_ITER", "1"]
    train(cli, [*words, *SLIM_50, *options], data, tmp_path / "next", *start)

    given, arrived = (canonical_tensors(final_weights(tmp_path / run)) for run in ("pre", "next"))
    given = {name: tensor for name, tensor in given.items() if is_resnet(name)}
    # An inflated kernel's frames add up to the 2D kernel.
    arrived = {
        name: t.sum(dim=2) if t.dim() == 5 else t for name, t in arrived.items() if is_resnet(name)
    }
    assert len(given) == 53 * 3
    assert given["res5.2.conv3.norm.weight"].any()  # Trained: it starts at zero.
    torch.testing.assert_close(arrived, given, rtol=1e-6, atol=0)
    assert read_weights(str(tmp_path / "next")).settings["INPUT.FORMAT"] == "RGB"


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        with_norm("BR"),
        with_norm("WN"),
        with_norm(""),
        [*RESNET, *WS],
        [*VGG, "MODEL.VGG.NORM", "BN"],
        MLP,
    ],
    ids=["BR", "WN", "none", "WS", "VGG", "MLP"],
)
def test_eval_predict_and_fine_tuning_take_the_checkpoint(cli, tints, tmp_path, words):
    run = tmp_path / "run"
    train(cli, words, tints, run, "--val", tints)
    cli("eval", run, "--val", tints, "--out", tmp_path / "eval")
    cli("eval", *words, "--weights", run, "--val", tints, "--out", tmp_path / "config")
    cli("predict", run, tints, "--out", tmp_path / "predict")
    assert results(tmp_path / "eval")["classification"] == results(run)["classification"]
    best = [
        [
            entry["top"][0]["score"]
            for entry in json.loads((tmp_path / name / "predictions.json").read_text())
        ]
        for name in ("run", "eval", "config", "predict")
    ]
    assert best[1:] == [pytest.approx(best[0], abs=1e-6)] * 3

    train(cli, words, tints, tmp_path / "next", "--weights", run, "SOLVER.BASE_LR", "0")
    learnt = [
        {k: v for k, v in final_weights(r).items() if k.endswith(("weight", "bias"))}
        for r in (run, tmp_path / "next")
    ]
    torch.testing.assert_close(*learnt, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (VGG_16, TINY_VGG | {"INPUT.MIN_SIZE_TEST": 36}),
        (MLP[0], {"MODEL.MLP.WIDTH": 8, "MODEL.MLP.DEPTH": 2, "MODEL.MLP.ACTIVATION": "softsign"}),
    ],
)
def test_evaluation_adopts_the_architecture_and_fine_tuning_asks_for_it(tmp_path, name, settings):
    source, norm = (
        saved(tmp_path, name, settings),
        {k: v for k, v in settings.items() if "NORM" in k},
    )
    cfg = config(name, norm)
    with pytest.raises(InputError, match=r"was trained with MODEL\.(VGG.WIDTH 2|MLP.*softsign)"):
        load(source, cfg)
    load(source, cfg, evaluating=True)
    assert cfg == config(name, settings)


@pytest.mark.slow
@pytest.mark.parametrize("evaluating", [False, True])
@pytest.mark.parametrize(
    ("file", "model", "message"),
    [
        ((CLASSIFIER, R18 | STANDARDIZED), (FPN, R18), "Set MODEL.WEIGHT_STANDARDIZATION True"),
        ((CLASSIFIER, R18), (FPN, R18 | STANDARDIZED), "trained without weight standardization"),
        (
            (CLASSIFIER, R18 | STANDARDIZED),
            (I3D, {"MODEL.RESNETS.STEM_OUT_CHANNELS": 2, "MODEL.GN.NUM_GROUPS": 1}),
            "This model lacks it",
        ),
        ((CLASSIFIER, R18 | WN), (CLASSIFIER, R18), "Set MODEL.RESNETS.NORM WN"),
        ((CLASSIFIER, R18), (CLASSIFIER, R18 | WN), "Set MODEL.RESNETS.NORM GN"),
        ((FPN, R18 | {"MODEL.FPN.NORM": "WN"}), (FPN, R18), "fpn_lateral2.norm is WN in .*a.pth"),
        (
            (FPN, R18),
            (FPN, R18 | {"MODEL.ROI_MASK_HEAD.NORM": "WN"}),
            "mask_fcn1.norm is WN in the model",
        ),
        ((VGG_16, TINY_VGG), (CLASSIFIER, R18), "is VGG, but the model's is ResNet"),
        ((CLASSIFIER, R18), (VGG_16, TINY_VGG), "is ResNet, but the model's is VGG"),
        (
            (VGG_16, TINY_VGG | {"MODEL.VGG.NORM": "BR"}),
            (VGG_16, TINY_VGG),
            "Set MODEL.VGG.NORM BR",
        ),
        ((VGG_16, TINY_VGG), (VGG_16, TINY_VGG | {"MODEL.VGG.NORM": "IN"}), "LN in 1 groups"),
        (
            (VGG_16, TINY_VGG),
            (VGG_16, TINY_VGG | {"INPUT.CROP_SIZE": 64}),
            "INPUT.CROP_SIZE to those",
        ),
    ],
)
def test_a_model_that_would_misread_the_tensors_is_refused(
    tmp_path, file, model, message, evaluating
):
    with pytest.raises(InputError, match=message):
        load(
            saved(tmp_path, *file),
            config(*model),
            evaluating=evaluating,
            explicit=["INPUT.CROP_SIZE"],
        )


def test_batch_renorm_loads_as_frozen_bn(tmp_path):
    source = saved(tmp_path, CLASSIFIER, R18 | {"MODEL.RESNETS.NORM": "BR"})
    models = [
        load(source, config(CLASSIFIER, R18 | {"MODEL.RESNETS.NORM": n}))[0]
        for n in ("BR", "FrozenBN")
    ]
    x = torch.randn(1, 3, 32, 32)
    torch.testing.assert_close(models[0].logits(x), models[1].logits(x))


def test_a_record_from_before_these_keys_is_plain(tmp_path):
    checkpoint = torch.load(saved(tmp_path, CLASSIFIER, R18))
    record = checkpoint["gn_plugins"]
    record["version"] = 1
    del record["weight_norms"], record["weight_standardization"]
    del record["settings"]["INPUT.CROP_SIZE"]
    source = save(tmp_path / "old.pth", checkpoint)
    assert load(source, config(CLASSIFIER, R18), evaluating=True)[1] == [f"Loaded {source}."]
    with pytest.raises(InputError, match="without weight standardization"):
        load(source, config(CLASSIFIER, R18 | STANDARDIZED))


@pytest.mark.parametrize("settings", [WN, STANDARDIZED])
def test_a_users_own_trainer_tells_through_its_config(tmp_path, settings):
    cfg = config(CLASSIFIER, R18 | settings)
    source = save(tmp_path / "model_final.pth", {"model": trained(cfg).state_dict()})
    (tmp_path / "config.yaml").write_text(cfg.dump())
    assert load(source, cfg, evaluating=True)[1] == [f"Loaded {source}."]
    with pytest.raises(InputError, match=f"Set {next(iter(settings))}"):
        load(source, config(CLASSIFIER, R18))
