"""BN over sub-batches, Batch Renormalization and frozen BN, for input of any rank."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class SubBatchNorm(nn.BatchNorm2d):
    """BN over input (N, C, *) in which each ``batch`` consecutive samples share statistics.

    That is BN on separate devices with ``batch`` samples each; 0 takes all N, and samples left over
    form a smaller sub-batch. The running statistics are the mean of what those devices would hold.
    detectron2 and fvcore choose weight decay, freezing and precise BN by the base class.
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    momentum: float

    def __init__(
        self, num_features: int, eps: float = 1e-5, momentum: float = 0.1, *, batch: int = 0
    ) -> None:
        super().__init__(num_features, eps, momentum)
        self.batch = batch
        # The running mean and variance as `measuring_population` found them; None outside it.
        self.held_statistics: tuple[Tensor, Tensor] | None = None

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or not input.numel():
            return super().forward(input)
        size = min(self.batch or len(input), len(input))
        left_over = len(input) % size
        if left_over:
            whole = self._normalize(input[:-left_over], size)
            rest = self._normalize(input[-left_over:], left_over)
            output, mean, variance = map(torch.cat, zip(whole, rest, strict=True))
        else:
            output, mean, variance = self._normalize(input, size)
        self._track(input, mean, variance)
        return output

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}, momentum={self.momentum}, batch={self.batch}"

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected input of shape (N, C, *), not {tuple(input.shape)}")

    def _normalize(self, x: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
        """The output, and each sub-batch's mean and unbiased variance as (sub-batches, C)."""
        # Sub-batches side by side as channels, so that one call of torch's kernel serves all.
        stacked = x.unflatten(0, (-1, size)).transpose(0, 1).flatten(1, 2)
        output, mean, variance = self._batch_norm(stacked, *self._gamma_and_beta(stacked))
        output = output.unflatten(1, (-1, self.num_features)).transpose(0, 1).flatten(0, 1)
        return output, mean, variance

    def _batch_norm(
        self, stacked: Tensor, gamma: Tensor | None, beta: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        mean = self.running_mean.new_zeros(stacked.shape[1])
        variance = mean.clone()
        output = F.batch_norm(
            stacked, mean, variance, gamma, beta, training=True, momentum=1.0, eps=self.eps
        )
        return output, mean.view(-1, self.num_features), variance.view(-1, self.num_features)

    def _gamma_and_beta(self, stacked: Tensor) -> tuple[Tensor, Tensor]:
        count = stacked.shape[1] // self.num_features
        return self.weight.repeat(count), self.bias.repeat(count)

    @torch.no_grad()
    def _track(self, x: Tensor, mean: Tensor, variance: Tensor) -> None:
        if self.held_statistics is not None and len(mean) > 1:
            # The whole batch's variance includes the spread between its sub-batches.
            _, mean, variance = self._batch_norm(x, None, None)
        self.running_mean.lerp_(mean.mean(dim=0), self.momentum)
        self.running_var.lerp_(variance.mean(dim=0), self.momentum)
        self.num_batches_tracked += 1


class BatchRenorm(SubBatchNorm):
    """Batch Renormalization (Ioffe, 2017), with BN's keys: ``gamma * (BN(x) * r + d) + beta``.

    r and d move the batch's statistics to the running ones as far as ``r_max`` and ``d_max`` allow,
    and are constants to the gradient. The default limits are the GN paper's.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        *,
        batch: int = 0,
        r_max: float = 1.5,
        d_max: float = 0.5,
    ) -> None:
        super().__init__(num_features, eps, momentum, batch=batch)
        self.r_max = r_max
        self.d_max = d_max

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, r_max={self.r_max}, d_max={self.d_max}"

    def _gamma_and_beta(self, stacked: Tensor) -> tuple[Tensor, Tensor]:
        running_mean, running_var = self.held_statistics or (self.running_mean, self.running_var)
        with torch.no_grad():
            _, mean, unbiased = self._batch_norm(stacked, None, None)
            count = stacked[:, 0].numel()
            deviation = (unbiased * (count - 1) / count + self.eps).sqrt()
            running_deviation = (running_var + self.eps).sqrt()
            r = (deviation / running_deviation).clamp(1 / self.r_max, self.r_max)
            d = ((mean - running_mean) / running_deviation).clamp(-self.d_max, self.d_max)
        return (self.weight * r).flatten(), (self.weight * d + self.bias).flatten()


@contextmanager
def measuring_population(model: nn.Module) -> Iterator[None]:
    """A context for precise BN, which reads each batch's statistics from the running ones.

    Inside, sub-batches are tracked as one batch, and Batch Renorm corrects towards the statistics
    that it was trained with and not towards the previous batch's.

    Args:
        model: Its ``SubBatchNorm`` and ``BatchRenorm`` layers are affected.
    """
    layers = [module for module in model.modules() if isinstance(module, SubBatchNorm)]
    for layer in layers:
        layer.held_statistics = layer.running_mean.clone(), layer.running_var.clone()
    try:
        yield
    finally:
        for layer in layers:
            layer.held_statistics = None


class FrozenBatchNorm(nn.Module):
    """BN with fixed statistics, gamma and beta (the paper's ``BN*``), over input (N, C, *)."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, num_features: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.num_features = num_features
        self.eps = eps
        self.register_buffer("weight", torch.ones(num_features))
        self.register_buffer("bias", torch.zeros(num_features))
        self.register_buffer("running_mean", torch.zeros(num_features))
        self.register_buffer("running_var", torch.ones(num_features))

    def forward(self, x: Tensor) -> Tensor:
        return F.batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
        )

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}"
