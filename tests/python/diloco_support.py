"""DiLoCo on small models, for its tests."""

import io

import torch
from torch import nn
from torch.testing import assert_close
from torch_models import loss

from gradkv.torch import DiLoCo

STREAMING = {"every": 6, "fragments": 3, "overlap": 1}
INT4 = {"codec": "int4", "pull_codec": "int4"}


def train(model, optimizer, steps, rank=0):
    for step in steps:
        optimizer.zero_grad()
        loss(model, step, [rank]).backward()
        optimizer.step()


def adamw(kv, model, **options):
    return DiLoCo(kv, model, torch.optim.AdamW(model.parameters(), lr=0.01), **options)


def counter(kv, **options):
    """Each step takes its gradient from three zeros, and an outer step is a plain mean."""
    model = nn.ParameterList([torch.zeros(1) for _ in range(3)])
    inner = torch.optim.SGD(model.parameters(), lr=1)
    return model, DiLoCo(kv, model, inner, **{"lr": 1, "momentum": 0, **options})


def descend(model, optimizer, gradient=1.0):
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, gradient)
    optimizer.step()


def values(model):
    return torch.cat(list(model.parameters())).tolist()


def saved(*parts):
    file = io.BytesIO()
    torch.save([part.state_dict() for part in parts], file)
    return file.getvalue()


def load(state, *parts):
    for part, own in zip(parts, torch.load(io.BytesIO(state)), strict=True):
        part.load_state_dict(own)


def assert_same(models):
    for model in models[1:]:
        assert_close(model.state_dict(), models[0].state_dict(), rtol=0, atol=0)
