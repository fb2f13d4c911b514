"""Trains one model in PyTorch's parallel styles, on Gloo and then on gradkv, and compares.

As a script, it is a rank of 4 under torchrun, and takes a folder for checkpoints.
"""

import copy
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import gradkv.torch  # noqa: F401

WIDTH = 96


def new_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.Tanh(), nn.Linear(2 * WIDTH, WIDTH + 1))


def ddp(model):
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.05)


def sharded(model, mesh=None):
    mesh = init_device_mesh("cpu", (4,)) if mesh is None else mesh
    for module in model[0], model:
        fully_shard(module, mesh=mesh)
    return model


def replicated_and_sharded(model):
    return sharded(model, init_device_mesh("cpu", (2, 2), mesh_dim_names=("replica", "shard")))


def sharded_and_tensor_parallel(model):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return sharded(model, mesh["data"])


def train(model, steps, data_rank, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    for step in steps:
        generator = torch.Generator().manual_seed(100 * step + data_rank)
        optimizer.zero_grad()
        (model(torch.randn(8, WIDTH, generator=generator)) - 1).square().mean().backward()
        optimizer.step()
    return optimizer


def weights(model):
    whole = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    return [p.detach().clone() for p in whole]


def resumed(folder):
    """Is saved as FSDP2's, once in the background too, and goes on as DDP's."""
    model = sharded(new_model())
    optimizer = train(model, range(2), dist.get_rank())
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id=folder / "now")
    dcp.async_save(state, checkpoint_id=folder / "later").result()

    results = []
    for saved in "now", "later":
        model = ddp(new_model(seed=1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=folder / saved)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        train(model, range(2, 3), dist.get_rank(), optimizer)
        results += weights(model)
    return results


def every_style(folder):
    rank, results = dist.get_rank(), {}
    for style in ddp, sharded, replicated_and_sharded, sharded_and_tensor_parallel:
        model = style(new_model(seed=rank if style is ddp else 0))
        train(model, range(3), rank // 2 if style is sharded_and_tensor_parallel else rank)
        results[style.__name__] = weights(model)
    results["resumed"] = resumed(folder)
    return results


def compare_backends(folder, **place):
    """Returns the mode of gradkv's group."""
    torch.set_num_threads(1)
    results = {}
    for backend in "gloo", "gradkv":
        meeting = {"init_method": (folder / f"{backend}.store").as_uri()} if place else {}
        dist.init_process_group(backend, **meeting, **place)
        results[backend] = copy.deepcopy(every_style(folder / backend))
        group = dist.group.WORLD
        dist.barrier()
        dist.destroy_process_group()
    assert_close(results["gradkv"], results["gloo"], rtol=1e-5, atol=1e-6)
    assert_close(results["gradkv"]["resumed"], results["gradkv"]["ddp"] * 2, rtol=1e-5, atol=1e-6)
    assert not torch.allclose(results["gradkv"]["ddp"][0], weights(new_model())[0], atol=1e-3)
    return group.kv.mode


if __name__ == "__main__":
    print("the same in", compare_backends(Path(sys.argv[1])), "mode\n", end="", flush=True)
