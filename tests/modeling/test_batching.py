"""MODEL.GN.BATCHING: one batch, and each image still gets what stock detectron2 gives it alone."""

import pytest
import torch
from detectron2.modeling import build_model
from detectron2.utils.events import EventStorage
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from gn_plugins.errors import InputError
from gn_plugins.modeling import batching
from gn_plugins.modeling.batched import matching
from gn_plugins.modeling.roi_guards import allow_missing_masks
from gn_plugins.workflows.models import build_on_cpu
from gn_plugins.workflows.resolve import Settings

from ..support import DETECTOR, SLIM, config
from .detectors import (
    C4,
    CASCADE,
    FPN,
    R18,
    detect,
    in_float64,
    mean_of_each_alone,
    require_close,
    scene,
    scenes,
    seeded_model,
    step,
    stock_twin,
)

VARIANTS = {
    "FPN": [FPN],
    "C4": [C4],
    "C4, stride in the 1x1, aligned": [
        C4,
        "MODEL.RESNETS.STRIDE_IN_1X1=True",
        "MODEL.ROI_BOX_HEAD.POOLER_TYPE=ROIAlignV2",
    ],
    "R18, detectron2's recipe": ["coco/d2_mask_rcnn_R_50_FPN_gn_3x.yaml", *R18],
    "FPN without a norm": [
        *(FPN, *R18),
        *("MODEL.FPN.NORM=", "MODEL.FPN.FUSE_TYPE=avg", "MODEL.MASK_ON=False"),
    ],
    "GIoU": [
        FPN,
        *R18,
        "MODEL.RPN.BBOX_REG_LOSS_TYPE=giou",
        "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE=giou",
    ],
    "unknown RoI heads": [FPN, *R18, *CASCADE],
    "two RPN convs": [FPN, *R18, "MODEL.RPN.CONV_DIMS=[-1,-1]"],
    "unknown backbone": [
        FPN,
        *R18,
        "MODEL.BACKBONE.NAME=build_resnet_fpn_backbone",
        "MODEL.GN.REGROUP=False",
    ],
}


def built(device, name, *options):
    """Ours and stock, in float64, where no rounding changes which proposals come first."""
    cfg, model = seeded_model(device, name, *options)
    return in_float64(model), in_float64(stock_twin(cfg, model))


@pytest.fixture(scope="module", params=VARIANTS)
def stock_results(request, device):
    """A variant's name, and stock's training step and detections on each image alone."""
    variant = request.param
    _, stock = built(device, *VARIANTS[variant])
    samples = scenes(polygons="C4" not in variant)
    mean_step = mean_of_each_alone(stock, samples)
    return variant, mean_step, [detect(stock, [sample])[0] for sample in samples]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["together", "apart"])
def test_losses_gradients_and_detections_are_stocks_on_each_image_alone(
    stock_results, mode, device
):
    variant, mean_step, detections = stock_results
    _, model = seeded_model(device, *VARIANTS[variant], "MODEL.GN.BATCHING", mode)
    model = in_float64(model)
    samples = scenes(polygons="C4" not in variant)
    assert model._heads_take_batches == (variant not in ("unknown RoI heads", "two RPN convs"))
    require_close(step(model, samples), mean_step)
    assert_close(detect(model, samples), detections, rtol=1e-5, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", [FPN, C4])
def test_together_runs_each_part_once(name, device):
    model, _ = built(device, name, "MODEL.GN.BATCHING=together")
    heads, calls = model.roi_heads, []
    for part in (
        model.backbone,
        model.proposal_generator.rpn_head,
        heads.box_predictor,
        heads.mask_head.deconv,
    ):
        part.register_forward_hook(lambda part, *_: calls.append(part))
    for run in (step, detect):
        calls.clear()
        run(model, scenes())
        assert len(calls) == len(set(calls)) == 4


def test_auto_is_together_only_on_a_gpu(device):
    assert build_model(config(*DETECTOR, "MODEL.DEVICE", device)).is_together == (device == "cuda")


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [[FPN], [C4], [FPN, *R18, *CASCADE], [FPN, *R18, "MODEL.FPN.NORM=BN"]]
)
def test_counting_the_padding_together_equals_stock_on_the_batch(options, device):
    model, stock = built(
        device, *options, "MODEL.GN.BATCHING=together", "MODEL.GN.IGNORE_PADDING=False"
    )
    require_close(step(model, scenes()), step(stock, scenes()))


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-4), (torch.bfloat16, 0.1)])
def test_features_in_lower_precision_are_each_images_own(dtype, tolerance, device):
    """On a GPU this takes the kernels, which float64 does not."""
    model, stock = built(device, FPN, *R18)
    images = model.float().preprocess_image(scenes())
    extents = torch.tensor([[64, 96], [160, 96], [64, 64]], device=device)
    with torch.no_grad(), torch.autocast(device, dtype, enabled=dtype is not None):
        levels = model.backbone(images.tensor, extents=extents)
    for index, sample in enumerate(scenes()):
        for name, expected in stock.backbone(stock.preprocess_image([sample]).tensor).items():
            ours = levels[name][index, :, : expected.shape[2], : expected.shape[3]]
            assert (ours - expected[0]).norm() < tolerance * expected.norm()


def test_objects_without_masks_and_matching_in_pieces(monkeypatch, device):
    monkeypatch.setattr(matching, "_PAIRS", 1)
    model, stock = built(device, FPN, *R18, "MODEL.GN.BATCHING=together")
    allow_missing_masks(stock.roi_heads.mask_head)
    samples = scenes()
    samples[0]["instances"].gt_has_mask = torch.tensor([True, False, True, False])
    require_close(step(model, samples), mean_of_each_alone(stock, samples))


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], CASCADE])
def test_seeds_come_from_the_samples_and_leave_torchs_generator_alone(options, device):
    losses = {}
    for mode in ("together", "apart"):
        model, _ = built(device, FPN, *R18, *options, "MODEL.GN.BATCHING", mode)
        before = torch.get_rng_state()
        with EventStorage():
            seeded = model(scenes())
        assert torch.equal(torch.get_rng_state(), before)
        unseeded = [
            {key: value for key, value in sample.items() if key != "seed"} for sample in scenes()
        ]
        losses[mode] = [seeded, step(model, unseeded, 1)[0], step(model, unseeded, 2)[0]]
    require_close(losses["together"], losses["apart"])
    assert len({own["loss_rpn_cls"].item() for own in losses["together"]}) == 3


@pytest.mark.slow
def test_a_hook_on_the_heads_is_not_passed_over():
    model, stock = built("cpu", FPN, *R18, "MODEL.GN.BATCHING=together")
    seen = []
    model.proposal_generator.register_forward_hook(
        lambda _, __, output: seen.extend(proposals.image_size for proposals in output[0])
    )
    require_close(step(model, scenes()), mean_of_each_alone(stock, scenes()))
    assert seen == [(64, 96), (131, 70), (45, 50)]


@pytest.mark.slow
def test_detectron2s_diagnostics_are_logged_on_every_twentieth_step():
    logged = []
    for model in built(
        "cpu", FPN, *R18, "MODEL.GN.BATCHING=together", "MODEL.GN.IGNORE_PADDING=False"
    ):
        torch.manual_seed(0)
        with EventStorage(19) as storage:
            model(scenes())
        logged.append({name: value for name, (value, _) in storage.latest().items()})
    assert len(logged[1]) == 10
    assert logged[0] == pytest.approx(logged[1])


def test_proposals_that_are_not_finite_spoil_the_loss():
    model, _ = built("cpu", FPN, *R18, "MODEL.GN.BATCHING=together")
    model.proposal_generator.rpn_head.anchor_deltas.bias.detach()[0] = torch.nan
    # With no object, no anchor's box is trained.
    assert step(model, scenes()[2:])[0]["loss_rpn_loc"].isnan()


class HostWork(TorchDispatchMode):
    ops = waits = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops += not op.is_view
        self.waits += op.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero", "nms")
        return op(*args, **kwargs or {})


@pytest.mark.slow
def test_together_takes_fewer_ops_than_stock_and_half_its_waits():
    counts = []
    for model in built("cpu", FPN, "MODEL.GN.BATCHING=together"):
        with EventStorage(), HostWork() as work:
            sum(model(scenes()[:2]).values()).backward()
        counts.append(work)
    assert counts[0].ops < counts[1].ops
    assert 0 < counts[0].waits < counts[1].waits / 2


@pytest.mark.slow
def test_the_backbone_compiles_whole_and_once_for_each_fixed_size(monkeypatch, device):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(batching._run, backend=backend, fullgraph=True, dynamic=False)
    monkeypatch.setattr("gn_plugins.modeling.meta_arch.rcnn.compiled_backbone", lambda: compiled)
    sizes = ["INPUT.MIN_SIZE_TRAIN=[96]", "INPUT.MAX_SIZE_TRAIN=160"]
    model, stock = built(device, FPN, *R18, *sizes, "MODEL.GN.COMPILE=True")
    # The last is larger than any fixed size, so it is not compiled.
    for first, second in [((64, 96), (40, 130)), ((90, 100), (33, 33)), ((64, 64), (170, 64))]:
        samples = [scene(*first, 2, 0), scene(*second, 3, 1)]
        require_close(step(model, samples), mean_of_each_alone(stock, samples))
    assert len(graphs) == 1 and "gn_plugins.group_norm" in graphs[0].code
    torch.compiler.reset()


@pytest.mark.parametrize(
    "options",
    [
        [FPN, "MODEL.GN.BATCHING=apart"],
        [FPN, "MODEL.FPN.NORM=BN"],
        ["coco/mask_rcnn_R_50_FPN_frozenbn_2x.yaml"],
        ["quick/resnet_gn.yaml"],
    ],
)
def test_compiling_is_refused_where_it_would_not_happen(options):
    with pytest.raises(InputError, match=r"MODEL\.GN\.COMPILE"):
        build_on_cpu(Settings(config(*options, *SLIM, "MODEL.GN.COMPILE=True")))
