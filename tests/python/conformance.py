"""Runs one script on torch.optim and on gradkv.torch.Optimizer, and compares what it returns.

A script takes a `Rank`. With torch.optim the ranks are threads that do what DDP does: they average
their gradients before a step, and take rank 0's buffers after it.
"""

import copy
import threading

import safetensors.torch
import torch
from cli_support import cli
from conftest import PATIENCE_S, in_threads
from torch.testing import assert_close

import gradkv.torch

PEERS = {
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "adagrad": torch.optim.Adagrad,
    "rmsprop": torch.optim.RMSprop,
}
WIDTH = 4

_seeding = threading.Lock()


def build(family, seed=0):
    with _seeding:
        torch.manual_seed(seed)
        return family()


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class Rank:
    def __init__(self, number):
        self.number = number
        self.batches = 0

    def loss(self, model):
        self.batches += 1
        inputs = noise(6, WIDTH, seed=100 * self.batches + self.number)
        dtype = next(p.dtype for p in model.parameters() if p.requires_grad)
        return (model(inputs.to(dtype)) - inputs.flip(1)).square().mean()

    def train(self, model, optimizer, steps=2):
        for _ in range(steps):
            optimizer.zero_grad()
            self.loss(model).backward()
            optimizer.step()
        return copy.deepcopy(model.state_dict())


class GradkvRank(Rank):
    def __init__(self, kv):
        super().__init__(kv.rank)
        self.kv = kv

    def optimizer(self, model, params=None, kind="adam", **options):
        return gradkv.torch.Optimizer(self.kv, model, params, optimizer=kind, **options)


class TorchRank(Rank):
    def __init__(self, number, barrier, board):
        super().__init__(number)
        self._barrier, self._board = barrier, board

    def _gather(self, tensors):
        self._board[self.number] = [t if t is None else t.detach().clone() for t in tensors]
        self._barrier.wait()
        ranks = list(self._board)
        self._barrier.wait()
        return zip(*ranks, strict=True)

    def optimizer(self, model, params=None, kind="adam", prefix="", max_grad_norm=None, **options):
        rank = self

        class Parallel(PEERS[kind]):
            def step(self, closure=None):
                loss = closure and closure()
                held = [p for group in self.param_groups for p in group["params"]]
                for p, grads in zip(held, rank._gather(p.grad for p in held), strict=True):
                    if given := [g for g in grads if g is not None]:
                        p.grad = sum(given[1:], given[0]) / len(given)
                if max_grad_norm:
                    self.grad_norm = float(torch.nn.utils.clip_grad_norm_(held, max_grad_norm))
                plain_step(self)
                for own, ranks in zip(model.buffers(), rank._gather(model.buffers()), strict=True):
                    own.data = ranks[0].clone()
                return loss

        def plain_step(optimizer):
            """Without the hooks, which the subclass has run."""
            step = PEERS[kind].step
            (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)

        trained = [p for p in model.parameters() if p.requires_grad]
        return Parallel(trained if params is None else params, **options)


def on_torch(script, size=2):
    barrier, board = threading.Barrier(size, timeout=PATIENCE_S), [None] * size
    return in_threads(size, lambda number: script(TorchRank(number, barrier, board)))


def on_gradkv(job, script, size=2, **options):
    return job.run(size, lambda kv: script(GradkvRank(kv)), **options)


def conform(job, script, size=2):
    """Returns rank 0's result."""
    expected, results = on_torch(script, size), on_gradkv(job, script, size)
    assert_close(results, expected, rtol=1e-4, atol=1e-6, check_stride=False)
    return results[0]


def exported(job, folder, *glob):
    cli("export", folder / "model.safetensors", *glob, job=job)
    return safetensors.torch.load_file(folder / "model.safetensors")
