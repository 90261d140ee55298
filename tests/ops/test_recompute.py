from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gn_plugins.layers import GroupNorm
from gn_plugins.ops import recomputing
from gn_plugins.ops.recompute import current

pytestmark = pytest.mark.usefixtures("on_device")


class Net(nn.Module):
    """Residual layers that remember, without keeping them alive, where each one's output lay."""

    def __init__(self, residual=False):
        super().__init__()
        torch.manual_seed(0)
        self.convs = nn.ModuleList(nn.Conv2d(4, 4, 3, padding=1) for _ in range(5))
        self.norms = nn.ModuleList(GroupNorm(2, 4) for _ in range(4))
        self.residual, self.x = residual, torch.randn(2, 4, 6, 6)

    def forward(self, x):
        self.outputs = []
        for conv, norm in zip(self.convs, self.norms, strict=False):
            x = norm(conv(x), x if self.residual else None, relu=True)
            self.outputs.append(StorageWeakRef(x.untyped_storage()))
        return self.convs[-1](x).square().sum()

    def alive(self):
        return [not output.expired() for output in self.outputs]

    def gradients(self, loss, **options):
        return torch.autograd.grad(loss, list(self.parameters()), **options)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("residual", "kept"), [(False, [False] * 4), (True, [False, True, False, True])]
)
def test_outputs_are_freed_and_gradients_keep_every_bit(layout, residual, kept):
    net = Net(residual)
    x = net.x.contiguous(memory_format=layout)
    loss = net(x)
    assert all(net.alive())
    expected = net.gradients(loss)
    with recomputing():
        loss = net(x)
    assert net.alive() == kept
    assert_close(net.gradients(loss, retain_graph=True), expected, rtol=0, atol=0)
    assert_close(net.gradients(loss), expected, rtol=0, atol=0)
    assert not any(net.alive())


def test_casts_are_freed_and_repeated():
    norm, results = GroupNorm(2, 4), []
    x = torch.randn(2, 4, 3, 3, dtype=torch.bfloat16, requires_grad=True)
    for recompute in (False, True):
        with recomputing() if recompute else nullcontext():
            cast = current.scope.cast if recompute else torch.Tensor.to
            wide = cast(x, torch.float32)
            narrow = cast(norm(wide, relu=True), torch.bfloat16)
            loss = narrow.sin().sum()
        copies = [StorageWeakRef(tensor.untyped_storage()) for tensor in (wide, narrow)]
        del wide, narrow
        assert [copy.expired() for copy in copies] == [recompute] * 2
        results.append(torch.autograd.grad(loss, [x, *norm.parameters()]))
    assert_close(*results, rtol=0, atol=0)


def test_a_dropped_graph_leaves_nothing_behind():
    net = Net(residual=True)
    with recomputing():
        net(net.x)
    assert not any(net.alive())


def test_second_derivatives_and_torchs_checkpoints_still_work():
    net, results = Net(residual=True), []
    for context in (nullcontext, recomputing):
        with context():
            loss = net(net.x) + checkpoint(net, net.x * 2, use_reentrant=False)
        penalty = sum(
            gradient.square().sum() for gradient in net.gradients(loss, create_graph=True)
        )
        results.append(net.gradients(penalty))
    assert_close(*results, rtol=0, atol=0)


def test_an_output_changed_in_place_is_kept_as_changed():
    norm, results = GroupNorm(2, 4), []
    x = torch.randn(
        2,
        4,
        3,
        3,
        generator=torch.Generator(torch.get_default_device()).manual_seed(0),
        requires_grad=True,
    )
    for context in (nullcontext, recomputing):
        with context():
            loss = norm(x).add_(1).sin().sum()
        results.append(torch.autograd.grad(loss, x))
    assert_close(*results, rtol=0, atol=0)


def test_weights_changed_before_the_backward_pass_are_an_error_as_in_torch():
    net = Net()
    with recomputing():
        loss = net(net.x)
    with torch.no_grad():
        net.norms[3].bias.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
