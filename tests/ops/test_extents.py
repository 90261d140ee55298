"""GN with extents gives each sample of a padded batch what it gets alone."""

import pytest
import torch
from torch.testing import assert_close

from gn_plugins.layers import GroupNorm, recomputing
from gn_plugins.ops.group_norm import group_norm_op

from ..group_norms import formula, random_norm

SIZES = {
    1: ((19,), [[19], [4], [11]]),
    2: ((20, 17), [[20, 6], [3, 17], [9, 9]]),
    3: ((3, 5, 6), [[3, 5, 2], [1, 4, 6], [2, 2, 3]]),
    4: ((2, 3, 2, 3), [[2, 3, 2, 3], [1, 2, 2, 1], [2, 1, 1, 3]]),
}


def padded(rank, dtype, last, device):
    size, extents = SIZES[rank]
    x, residual = (torch.randn(3, 12, *size).to(device, dtype) for _ in range(2))
    if last:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    return x.requires_grad_(), residual.requires_grad_(), torch.tensor(extents)


def each_alone(x, residual, gamma, beta, extents):
    y = torch.zeros_like(x)
    for index, extent in enumerate(extents.tolist()):
        own = (slice(index, index + 1), slice(None), *map(slice, extent))
        y[own] = formula(x[own], 3, gamma, beta) + (0 if residual is None else residual[own])
    return y


@pytest.mark.parametrize(
    ("rank", "last"), [(1, False), (2, False), (2, True), (3, True), (4, False)]
)
@pytest.mark.parametrize(
    ("add", "relu"), [(False, False), (False, True), (True, False), (True, True)]
)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-13), (torch.float32, 2e-5), (torch.bfloat16, 2**-7)]
)
def test_values_and_gradients_equal_each_sample_alone(
    rank, last, add, relu, dtype, tolerance, device
):
    norm = random_norm(3, 12).to(device, torch.promote_types(dtype, torch.float32))
    x, residual, extents = padded(rank, dtype, last, device)
    inputs = [x, norm.weight, norm.bias] + [residual] * add
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    expected = each_alone(exact[0], exact[3] if add else None, *exact[1:3], extents)
    padding = expected == 0
    upstream = torch.randn_like(x) * ((expected.abs() > 1e-3) | padding)  # Not at the ReLU's kink.
    expected = expected.relu() if relu else expected
    x.detach()[padding] = torch.nan

    with recomputing():
        y = norm(x, residual if add else None, relu, extents)
    assert padding.any() and not y[padding].any() and (y.dtype, y.stride()) == (dtype, x.stride())
    for ours, wanted in zip(
        [y, *torch.autograd.grad(y, inputs, upstream)],
        [expected, *torch.autograd.grad(expected, exact, upstream.double())],
        strict=True,
    ):
        assert (ours - wanted).abs().max() < tolerance * wanted.abs().max()


def test_a_large_mean_costs_no_accuracy(device):
    x = 100 + torch.randn(1, 8, 400, 672, generator=torch.Generator().manual_seed(0)).to(device)
    norm = GroupNorm(2, 8).to(device)
    for layout in (torch.contiguous_format, torch.channels_last):
        y = norm(x.contiguous(memory_format=layout), extents=torch.tensor([[390, 500]]))
        assert (
            y[..., :390, :500] - formula(x[..., :390, :500], 2, norm.weight, norm.bias)
        ).abs().max() < 1e-4


@pytest.mark.parametrize("add", [False, True])
def test_the_gradient_has_a_gradient(add):
    norm, extents = random_norm(2, 4).double(), torch.tensor([[2, 2], [1, 3]])
    inputs = [
        torch.randn(2, 4, 2, 3, dtype=torch.float64, requires_grad=True) for _ in range(1 + add)
    ]
    assert torch.autograd.gradgradcheck(
        lambda *tensors: norm(*tensors, relu=True, extents=extents), inputs
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_script_trace_and_export_follow_other_extents():
    norm = random_norm(3, 12)
    x, residual, extents = padded(2, torch.float32, False, "cpu")

    class Padded(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = norm

        def forward(self, x, residual, extents):
            return self.norm(x, residual, True, extents)

    example = (x.detach(), residual.detach(), extents.flip(0))
    exported = torch.export.export(Padded(), example, strict=False)
    assert "gn_plugins." not in exported.graph_module.code
    for twin in (torch.jit.script(Padded()), torch.jit.trace(Padded(), example), exported.module()):
        assert_close(twin(x, residual, extents), norm(x, residual, True, extents))


@pytest.mark.slow
def test_the_custom_op_keeps_torchs_rules():
    norm = random_norm(3, 12)
    x, residual, extents = padded(2, torch.float32, True, "cpu")
    torch.library.opcheck(
        group_norm_op, (x, norm.weight, norm.bias, residual, 3, 1e-5, True, extents)
    )


@pytest.mark.parametrize("extents", [[[4, 4]], [[4], [4]], [4, 4], [[4.0, 4.0], [2.0, 2.0]]])
def test_extents_of_another_shape_or_type_are_refused(extents):
    with pytest.raises(ValueError, match="needs integer extents"):
        GroupNorm(2, 4)(torch.ones(2, 4, 4, 4), extents=torch.tensor(extents))
