"""A small model and its data, for the tests of Optimizer and DiLoCo."""

import torch
from torch import nn

WORKERS = 2


def new_model(seed=0, norm=nn.Identity):
    torch.manual_seed(seed)
    layers = nn.Conv2d(2, 4, 3), norm(4), nn.Tanh(), nn.Flatten(), nn.Linear(36, 3)
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def loss(model, step, ranks):
    def batch(rank):
        generator = torch.Generator().manual_seed(100 * step + rank)
        return torch.randn(3 + rank, 2, 5, 5, generator=generator)

    return (model(torch.cat([batch(rank) for rank in ranks])) - 1).square().mean()
