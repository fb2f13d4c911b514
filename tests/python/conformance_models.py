"""Small members of the families of models that people train. Each maps WIDTH numbers to WIDTH."""

import warnings

import torch
from conformance import WIDTH
from torch import nn
from torch.ao import quantization
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations, prune


def linear(**options):
    return nn.Linear(WIDTH, WIDTH, **options)


def plain():
    return nn.Sequential(linear(), nn.Tanh(), linear())


def batch_norm():
    return nn.Sequential(linear(bias=False), nn.BatchNorm1d(WIDTH), nn.Tanh(), linear())


class Tied(nn.Module):
    """A language model, whose head is its embedding."""

    def __init__(self, **options):
        super().__init__()
        self.embedding = nn.Embedding(WIDTH, 3, **options)
        self.head = nn.Linear(3, WIDTH, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, x):
        return self.head(self.embedding(x.argmax(1)).tanh())


def shared_layers():
    block = batch_norm()
    return nn.Sequential(block, block)


def sparse_gradients():
    model = Tied(sparse=True)
    model.head = nn.Linear(3, WIDTH)
    return model


def frozen():
    model = batch_norm()
    model[0].requires_grad_(False)
    return model


class Lora(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = linear(dtype=torch.bfloat16).requires_grad_(False)
        self.down = nn.Parameter(torch.randn(WIDTH, 2))
        self.up = nn.Parameter(torch.zeros(2, WIDTH))

    def forward(self, x):
        return self.base(x.bfloat16()).float() + x @ self.down @ self.up


def checkpointed():
    """The wrapper is in the parameters' paths, and not in their names in the state_dict."""
    return nn.Sequential(checkpoint_wrapper(plain()), linear())


def parametrized():
    pruned = prune.l1_unstructured(linear(), "weight", 0.5)
    normed = parametrizations.weight_norm(linear()), parametrizations.spectral_norm(linear())
    return nn.Sequential(pruned, nn.Tanh(), *normed)


def compiled():
    return torch.compile(plain(), backend="eager")


def partly_compiled():
    return nn.Sequential(compiled(), linear())


def quantization_aware():
    """Its observers' buffers take their size in the first forward pass."""
    model = plain()
    with warnings.catch_warnings(action="ignore"):
        model.qconfig = quantization.get_default_qat_qconfig("fbgemm", version=0)
        return quantization.prepare_qat(model)


def channels_last():
    layers = nn.Conv2d(2, 3, (2, 1), bias=False), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(3, 4)
    model = nn.Sequential(nn.Unflatten(1, (2, 2, 1)), *layers)
    return model.to(memory_format=torch.channels_last)


class Constants(nn.Linear):
    """Buffers that no key can hold as they are."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.register_buffer("turns", torch.randn(WIDTH, dtype=torch.complex64))
        self.register_buffer("order", torch.randperm(WIDTH).short())
        self.register_buffer("scale", torch.rand(WIDTH).to(torch.float8_e4m3fn))

    def forward(self, x):
        return super().forward((x * self.turns).imag[:, self.order.long()] * self.scale.float())


class Teacher(nn.Module):
    """As in BYOL, a frozen copy follows the trained layer."""

    def __init__(self):
        super().__init__()
        self.student, self.teacher = linear(), linear().requires_grad_(False)

    def forward(self, x):
        for old, new in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            old.data = old.data.lerp(new.data, 0.5)
        return self.student(x) + self.teacher(x)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.unused = nn.GRU(WIDTH, WIDTH), linear()

    def forward(self, x):
        return self.cell(x)[0]


FAMILIES = [
    *(plain, batch_norm, Tied, shared_layers, sparse_gradients, frozen, Lora, checkpointed),
    *(parametrized, compiled, partly_compiled, quantization_aware, channels_last, Constants),
    *(Teacher, Recurrent),
]
