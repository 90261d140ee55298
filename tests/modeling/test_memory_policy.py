"""MODEL.GN.RECOMPUTE and MODEL.GN.CHANNELS_LAST change the cost and not the result."""

import pytest
import torch
from detectron2.modeling import build_model
from detectron2.utils.events import EventStorage
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from gn_plugins.config import flatten, set_value
from gn_plugins.layers import GroupNorm
from gn_plugins.modeling import memory_policy
from gn_plugins.modeling.memory_policy import RECOMPUTE_LEVELS as LEVELS
from gn_plugins.workflows.models import build_on_cpu
from gn_plugins.workflows.request import Request, configure

from ..support import SLIM, VIDEO_MODEL, config, detection_sample
from .detectors import C4, FPN, STOCK_NAMES, detect, step, stock_twin

# An eighth of the paper's widths.
THIN = [*SLIM, "MODEL.GN.NUM_GROUPS", "4", "MODEL.RESNETS.STEM_OUT_CHANNELS", "8"]
THIN += ["MODEL.RESNETS.WIDTH_PER_GROUP", "8", "MODEL.RESNETS.RES2_OUT_CHANNELS", "32"]
THIN += ["MODEL.FPN.OUT_CHANNELS", "32", "MODEL.ROI_BOX_HEAD.CONV_DIM", "32"]
THIN += ["MODEL.ROI_MASK_HEAD.CONV_DIM", "32"]
MODELS = {"FPN": [FPN, *THIN], "C4": [C4, *THIN], "I3D": VIDEO_MODEL}


def built(name, *options):
    torch.manual_seed(0)
    model = build_model(config(*MODELS[name], *options))
    for module in model.modules():
        if isinstance(module, GroupNorm):
            nn.init.uniform_(module.weight, 0.5, 1.5)  # A zero gamma would hide its block.
    return model


def samples_for(name):
    if name == "I3D":
        clip = torch.randint(256, (3, 8, 48, 48), generator=torch.Generator().manual_seed(0))
        return [{"image": clip, "label": 1}]
    return [detection_sample(64, 96)]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("bf16", [False, True])
def test_every_level_gives_the_same_gradients(name, bf16, monkeypatch):
    def gradients(level):
        model = built(name, "MODEL.GN.RECOMPUTE", level)
        torch.manual_seed(0)
        with EventStorage(), torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = sum(model(samples_for(name)).values())
        return torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])

    # Bits can be compared only on convs that repeat themselves. oneDNN's bf16 3D convs, which
    # only some CPUs have, have known faults on tiny maps, so these are torch's own on every CPU.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", not (bf16 and name == "I3D"))
    results = {level: gradients(level) for level in LEVELS}
    assert_close(
        gradients("none"), results["none"], rtol=0, atol=0, msg="torch does not repeat itself here"
    )
    assert_close(results["cheap"], results["none"], rtol=0, atol=0)
    if name != "C4":
        assert_close(results["all"], results["none"], rtol=0, atol=0)
    elif not bf16:  # Its RoIs go in pieces, which are summed in another order.
        for ours, expected in zip(results["all"], results["none"], strict=True):
            assert (ours - expected).norm() <= 1e-4 * expected.norm()


@pytest.mark.parametrize("name", MODELS)
def test_every_device_and_level_gives_the_cpus_features_and_gradients(name, device):
    x, results = torch.randn(2, *samples_for(name)[0]["image"].shape), []
    for where, dtype, level in [
        ("cpu", torch.float64, "none"),
        *((device, torch.float32, k) for k in LEVELS),
    ]:
        model = built(name, "MODEL.GN.RECOMPUTE", level).to(where, dtype)
        with model.memory_policy.recomputing():
            features = next(
                iter(model.backbone(model.memory_policy.arrange(x.to(where, dtype))).values())
            )
        (gradient,) = torch.autograd.grad(
            features.sin().sum(), [p for p in model.parameters() if p.requires_grad][:1]
        )
        results.append((features.cpu(), gradient.cpu()))
    for features, gradient in results[1:]:
        assert (features - results[0][0]).norm() < 1e-4 * results[0][0].norm()
        # Rounding moves a few values across a ReLU's kink, and each changes the gradient by its
        # whole share.
        assert (gradient - results[0][1]).norm() < 0.03 * results[0][1].norm()


class Ledger(TorchDispatchMode):
    """Every storage that an op returned, without keeping it alive."""

    def __init__(self):
        super().__init__()
        self.sizes = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        for tensor in result if isinstance(result, tuple) else [result]:
            if isinstance(tensor, torch.Tensor) and tensor.dim() >= 4:
                self.sizes[StorageWeakRef(tensor.untyped_storage())] = (
                    tensor.untyped_storage().nbytes()
                )
        return result


def kept_for_backward(model, samples):
    torch.manual_seed(0)
    with EventStorage(), Ledger() as ledger:
        losses = model(samples)
    assert all(loss.grad_fn for loss in losses.values())
    return sum(size for storage, size in ledger.sizes.items() if not storage.expired())


@pytest.mark.parametrize("name", MODELS)
def test_each_level_keeps_less_and_the_default_no_more_than_frozen_bn(name):
    none, cheap, least = (
        kept_for_backward(built(name, "MODEL.GN.RECOMPUTE", level), samples_for(name))
        for level in ("none", "cheap", "all")
    )
    assert least < cheap < none
    if name != "I3D":
        frozen = ["MODEL.RESNETS.NORM", "FrozenBN", "MODEL.GN.NUM_GROUPS", "32"]
        frozen += ["MODEL.PIXEL_STD", "(1e4,1e4,1e4)"]
        frozen += [
            word
            for part in ("FPN", "ROI_BOX_HEAD", "ROI_MASK_HEAD")
            for word in (f"MODEL.{part}.NORM", "")
        ]
        assert cheap <= kept_for_backward(built(name, *frozen), samples_for(name))


def test_bn_beside_gn_counts_each_batch_once():
    buffers = []
    for level in ("none", "all"):
        model = built("FPN", "MODEL.FPN.NORM", "BN", "MODEL.GN.RECOMPUTE", level)
        step(model, samples_for("FPN"))
        buffers.append(model.backbone.state_dict())
    assert_close(*buffers, rtol=0, atol=0)
    assert buffers[1]["fpn_output2.norm.num_batches_tracked"] == 1


def layouts_seen(model):
    seen = set()
    for module in model.modules():
        if isinstance(module, nn.GroupNorm):
            module.register_forward_pre_hook(lambda _, args: seen.add(args[0].stride(1) == 1))
    return seen


@pytest.mark.parametrize("name", [FPN, C4])
def test_detections_in_channels_last_equal_stock(name):
    torch.manual_seed(0)
    cfg = config(name, *SLIM)
    model, samples = build_model(cfg), [detection_sample(416, 448)]
    seen = layouts_seen(model)
    ours, expected = detect(model, samples)[0], detect(stock_twin(cfg, model), samples)[0]
    assert True in seen
    assert_close(ours[:3], expected[:3], rtol=1e-4, atol=1e-4)
    assert (ours[3] != expected[3]).float().mean() < 1e-5


@pytest.mark.parametrize("name", MODELS)
def test_training_in_channels_last_gives_the_same_gradients(name, monkeypatch):
    """As on a GPU with the kernels, or a CPU with bf16 instructions."""
    monkeypatch.setattr(memory_policy, "_last_is_faster", lambda _: True)
    results = []
    for last in (False, True):
        model = built(name, "MODEL.GN.CHANNELS_LAST", str(last))
        seen = layouts_seen(model)
        torch.manual_seed(0)
        with EventStorage():
            sum(model(samples_for(name)).values()).backward()
        assert (True in seen) == last  # On one thread, torch's 1x1x1 conv drops the layout.
        results.append([p.grad for p in model.parameters() if p.requires_grad])
    for expected, ours in zip(*results, strict=True):
        assert ours.is_contiguous() and (ours - expected).norm() <= 1e-3 * expected.norm()


def test_torchs_own_group_norm_never_gets_channels_last():
    stock = ["MODEL.BACKBONE.NAME=build_resnet_fpn_backbone", "MODEL.GN.REGROUP=False"]
    model = build_model(config(FPN, *SLIM, *stock))
    seen = layouts_seen(model.backbone)
    detect(model, [detection_sample(416, 448)])
    assert seen == {False}


@pytest.mark.slow
@pytest.mark.parametrize("name", [FPN, C4])
def test_the_commands_give_a_detectron2_config_our_builders_and_its_own_results(name, tmp_path):
    cfg = config(name, *SLIM, "MODEL.ROI_MASK_HEAD.MSRA_PREDICTOR", "False")
    for key, value in flatten(cfg).items():
        set_value(cfg, key, STOCK_NAMES.get(str(value), value))
    results, weights = [], None
    (tmp_path / "stock.yaml").write_text(
        cfg.dump().replace("    IGNORE_PADDING: true\n", "").replace("  CATEGORY_IDS: []\n", "")
    )
    ours = build_on_cpu(configure(Request(str(tmp_path / "stock.yaml")).sources()))
    for model in (ours, build_model(cfg)):
        weights = weights or model.state_dict()
        model.load_state_dict(weights)
        assert any(isinstance(module, GroupNorm) for module in model.modules()) == (model is ours)
        results.append(step(model, [detection_sample(64, 96), detection_sample(90, 70, 1)]))
    assert_close(*results, rtol=0, atol=0)
