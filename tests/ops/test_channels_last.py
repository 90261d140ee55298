"""The fused route, which a CPU takes for channels_last input."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from gn_plugins.layers import GroupNorm
from gn_plugins.ops.group_norm import group_norm_op

from ..group_norms import formula, random_norm


def last(*shape, dtype=torch.float64, mean=0.0):
    x = (torch.randn(shape) + mean).to(dtype)
    return x.movedim(1, -1).contiguous().movedim(-1, 1).requires_grad_()


def both(norm, x, residual, relu):
    """Our output and gradients, and the formula's in float64."""
    inputs = [x, norm.weight, norm.bias] + ([] if residual is None else [residual])
    exact_inputs = [tensor.detach().double().requires_grad_() for tensor in inputs]
    exact = formula(exact_inputs[0], norm.num_groups, *exact_inputs[1:3]) + sum(exact_inputs[3:])
    # Not at the ReLU's kink.
    upstream = (torch.randn(x.shape) + 0.3).to(x.dtype) * (exact.abs() > 1e-3)
    exact = exact.relu() if relu else exact
    y = norm(x, residual, relu)
    assert (y.stride(), y.dtype) == (x.stride(), x.dtype)
    return zip(
        [y, *torch.autograd.grad(y, inputs, upstream)],
        [exact, *torch.autograd.grad(exact, exact_inputs, upstream.double())],
        strict=True,
    )


# The last two take several pieces of one sample, and several samples a piece.
@pytest.mark.parametrize(
    "shape", [(2, 12, 4, 5), (2, 12, 3, 4, 5), (2, 12, 300, 310), (1900, 12, 7, 7)]
)
@pytest.mark.parametrize(("groups", "add", "relu"), [(1, 0, 0), (3, 0, 1), (12, 1, 0), (3, 1, 1)])
def test_values_and_gradients_equal_the_formula(shape, groups, add, relu):
    norm = random_norm(groups, 12).double()
    for ours, exact in both(norm, last(*shape), last(*shape) if add else None, bool(relu)):
        assert_close(ours, exact)


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float32, 2e-5), (torch.bfloat16, 2**-7), (torch.float16, 2**-10)],
)
def test_a_large_mean_and_a_flat_background_cost_no_accuracy(dtype, tolerance):
    norm, x = random_norm(4, 8), last(1, 8, 400, 672, dtype=dtype, mean=100)
    x.detach()[..., 300:] = 100.7
    for ours, exact in both(norm, x, None, True):
        assert (ours - exact).abs().max() < tolerance * exact.abs().max()


@pytest.mark.parametrize("add", [False, True])
def test_the_gradient_has_a_gradient(add):
    norm = random_norm(2, 4).double()
    inputs = (last(2, 4, 2, 3), last(2, 4, 2, 3)) if add else (last(2, 4, 2, 3),)
    assert torch.autograd.gradgradcheck(lambda *tensors: norm(*tensors, relu=True), inputs)


def test_unusual_arguments_give_what_torch_gives():
    norm, x = random_norm(2, 4), last(2, 4, 3, 3, dtype=torch.float32)
    expected = formula(x, 2, norm.weight, norm.bias).float()
    for residual in (torch.randn(4, 1, 1), torch.randn(2, 4, 3, 3), last(2, 4, 3, 3)):
        assert_close(norm(x, residual, True), (expected + residual).relu(), rtol=1e-5, atol=1e-5)
    assert_close(GroupNorm(2, 4, affine=False)(x), nn.functional.group_norm(x, 2))
    assert norm(x * torch.nan, relu=True).isnan().all()
    with pytest.raises(RuntimeError, match="number of channels"):
        GroupNorm(2, 8)(x)


def test_the_custom_op_keeps_torchs_rules():
    norm, x = random_norm(2, 4), last(2, 4, 3, 3, dtype=torch.float32)
    torch.library.opcheck(group_norm_op, (x, norm.weight, norm.bias, x.detach() * 2, 2, 1e-5, True))


@pytest.mark.slow
def test_it_compiles_whole_and_once_for_every_size():
    norm, graphs = random_norm(2, 4), []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(norm, backend=backend, fullgraph=True, dynamic=True)
    for side in (5, 6, 9):
        inputs = [last(3, 4, side, side + 2, dtype=torch.float32) for _ in range(2)]
        with torch.compiler.set_stance("fail_on_recompile" if graphs else "default"):
            outputs = [layer(*inputs, True) for layer in (compiled, norm)]
        gradients = [
            torch.autograd.grad(y.square().sum(), [*inputs, *norm.parameters()]) for y in outputs
        ]
        assert_close((outputs[0], gradients[0]), (outputs[1], gradients[1]), rtol=0, atol=0)
    assert "gn_plugins.group_norm" in graphs[-1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_script_trace_export_and_vmap_see_torchs_own_ops():
    norm, x = random_norm(2, 4), last(2, 4, 3, 3, dtype=torch.float32).detach()
    exported = torch.export.export(norm, (x,), strict=False)
    assert "gn_plugins." not in exported.graph_module.code
    for twin in (torch.jit.script(norm), torch.jit.trace(norm, x), exported.module()):
        assert_close(twin(x), norm(x))
    assert_close(torch.func.vmap(norm)(x[None])[0], norm(x))
