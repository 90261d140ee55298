import pytest
import torch
from torch import nn
from torch.nn import functional as F

from gn_plugins.errors import InputError
from gn_plugins.layers import FrozenBatchNorm, GroupNorm

from ..group_norms import formula

pytestmark = pytest.mark.usefixtures("on_device")


@pytest.mark.parametrize(
    "shape", [(3, 12), (3, 12, 5), (2, 12, 4, 5), (2, 12, 3, 4, 5), (1, 12, 2, 2, 2, 2)]
)
@pytest.mark.parametrize("groups", [1, 3, 12])
@pytest.mark.parametrize("fused", [False, True])
def test_values_and_gradients_equal_the_formula(shape, groups, fused):
    torch.manual_seed(0)
    layer = GroupNorm(groups, 12).double()
    nn.init.normal_(layer.weight)
    nn.init.normal_(layer.bias)
    x, residual, upstream = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for _ in range(3)
    )
    expected = formula(x, groups, layer.weight, layer.bias)
    ours, expected = (
        (layer(x, residual, True), (expected + residual).relu()) if fused else (layer(x), expected)
    )
    inputs = [x, layer.weight, layer.bias] + [residual] * fused
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, inputs, upstream) for y in (ours, expected))
    )


def test_the_extremes_are_layer_norm_and_instance_norm():
    x = torch.randn(
        2, 8, 5, 6, generator=torch.Generator(torch.get_default_device()).manual_seed(0)
    )
    torch.testing.assert_close(GroupNorm(1, 8)(x), F.layer_norm(x, x.shape[1:]))
    torch.testing.assert_close(
        GroupNorm(num_channels=8, channels_per_group=1)(x), F.instance_norm(x)
    )


def test_channels_last_input_with_a_large_mean_stays_accurate():
    x = 100 + torch.randn(
        1, 64, 200, 336, generator=torch.Generator(torch.get_default_device()).manual_seed(0)
    )
    layer = GroupNorm(32, 64)
    error = layer(x.contiguous(memory_format=torch.channels_last)) - formula(
        x, 32, layer.weight, layer.bias
    )
    assert error.abs().max() < 1e-3


def test_statistics_of_bf16_input_are_in_fp32(device):
    x = (
        20
        + torch.randn(
            2, 8, 40, 40, generator=torch.Generator(torch.get_default_device()).manual_seed(0)
        )
    ).bfloat16()
    layer = GroupNorm(2, 8)
    with torch.autocast(device, torch.bfloat16):
        y = layer(x)
    # One rounding of the output; a mean in bf16 would be off by up to 0.06.
    torch.testing.assert_close(
        y.double(), formula(x, 2, layer.weight, layer.bias), rtol=2**-8, atol=1e-4
    )


def test_an_empty_batch_gives_zero_gradients():
    layer = GroupNorm(4, 8)
    y = layer(torch.zeros(0, 8, 7, 7, requires_grad=True), relu=True)
    y.sum().backward()
    assert y.shape == (0, 8, 7, 7)
    assert torch.equal(layer.weight.grad, torch.zeros(8))


def test_it_is_a_torch_group_norm_with_the_same_keys():
    assert isinstance(GroupNorm(2, 4), nn.GroupNorm)
    assert GroupNorm(2, 4).state_dict().keys() == nn.GroupNorm(2, 4).state_dict().keys()


@pytest.mark.parametrize(
    "arguments",
    [{"num_groups": 5}, {"channels_per_group": 5}, {"num_groups": 2, "channels_per_group": 6}, {}],
)
def test_impossible_groupings_are_refused(arguments):
    with pytest.raises(InputError, match="group"):
        GroupNorm(num_channels=12, **arguments)


def test_frozen_batch_norm_scales_channels_and_not_time():
    torch.manual_seed(0)
    reference = nn.BatchNorm3d(4).eval()
    for tensor in (reference.weight, reference.bias, reference.running_mean, reference.running_var):
        nn.init.uniform_(tensor, 0.5, 2)
    frozen = FrozenBatchNorm(4)
    frozen.load_state_dict(reference.state_dict(), strict=False)
    x = torch.randn(2, 4, 4, 3, 3, requires_grad=True)
    torch.testing.assert_close(frozen.train()(x), reference(x))
