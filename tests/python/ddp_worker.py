"""Run under torchrun by test_hook.py: trains with Gloo and with the hook, and compares."""

import contextlib
import os
import signal
import sys

import torch
from torch import nn

import gradkv
import gradkv.torch


class Net(nn.Module):
    def __init__(self, unused):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Tanh(), nn.Flatten()
        )
        self.head = nn.Sequential(nn.Linear(288, 100), nn.Tanh(), nn.Linear(100, 10))
        self.unused = nn.Parameter(torch.ones(5)) if unused else None

    def forward(self, images):
        return self.head(self.features(images))


def train(kv, unused=False, steps=20):
    """With loss scaling and one overflow, clipping, a scheduler and no_sync."""
    torch.manual_seed(0)
    net = Net(unused).to(memory_format=torch.channels_last)
    model = nn.parallel.DistributedDataParallel(
        net, find_unused_parameters=unused, bucket_cap_mb=0.002
    )
    if kv:
        model.register_comm_hook(kv, gradkv.torch.ddp_hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 8, 0.5)
    scaler = torch.amp.GradScaler("cpu", init_scale=4)
    torch.manual_seed(1 + RANK)
    for step in range(steps):
        optimizer.zero_grad()
        for context in model.no_sync(), contextlib.nullcontext():
            with context:
                images = torch.randn(4, 3, 8, 8).to(memory_format=torch.channels_last)
                loss = nn.functional.cross_entropy(model(images), torch.randint(10, (4,)))
                scaler.scale(loss * (torch.inf if (step, RANK) == (5, 1) else 1)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
    assert scaler.get_scale() == 2
    return net.state_dict()


def compare():
    expected = {unused: train(None, unused) for unused in (False, True)}
    for servers in None, sys.argv[1]:
        with gradkv.open(servers) as kv:
            for unused in False, True:
                torch.testing.assert_close(train(kv, unused), expected[unused])
            exact_bytes = kv.bytes_sent / 2
            # An overflow has to get through a codec too, for the scaler to see it.
            state = gradkv.torch.HookState(kv, "lossy", codec="int8", pull_codec="int8")
            torch.testing.assert_close(train(state), expected[False], atol=0.03, rtol=0)
            assert kv.bytes_sent - 2 * exact_bytes < 0.4 * exact_bytes
            print("compared", kv.mode)


def die():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # torchrun would end the survivor at once
    with contextlib.suppress(gradkv.LostError), gradkv.open(sys.argv[1], pull_codec="bf16") as kv:
        model = nn.parallel.DistributedDataParallel(Net(False), bucket_cap_mb=0.002)
        model.register_comm_hook(kv, gradkv.torch.ddp_hook)
        for step in range(4):
            loss = model(torch.randn(4, 3, 8, 8)).sum()
            if step == 3:
                print(
                    "bf16 gradients", all(is_bf16(p.grad) for p in model.parameters()), flush=True
                )
                kv.barrier()
                if RANK == 1:
                    os.kill(os.getpid(), signal.SIGKILL)
            try:
                model.zero_grad()
                loss.backward()
            except Exception as error:
                print("backward raised", error, flush=True)
                os._exit(1)


def is_bf16(tensor):
    return torch.equal(tensor, tensor.bfloat16().float())


torch.distributed.init_process_group("gloo")
RANK = torch.distributed.get_rank()
compare()
die()
