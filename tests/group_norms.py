"""GN's formula, and layers to compare with it."""

import torch
from torch import nn

from gn_plugins.layers import GroupNorm


def formula(x, groups, weight, bias, eps=1e-5):
    grouped = x.double().reshape(len(x), groups, -1)
    centred = grouped - grouped.mean(-1, keepdim=True)
    normalized = (centred / (centred.square().mean(-1, keepdim=True) + eps).sqrt()).reshape(x.shape)
    per_channel = (-1,) + (1,) * (x.dim() - 2)
    return normalized * weight.double().view(per_channel) + bias.double().view(per_channel)


def random_norm(groups, channels):
    torch.manual_seed(0)
    norm = GroupNorm(groups, channels)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    return norm
