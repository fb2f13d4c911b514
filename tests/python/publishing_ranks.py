"""A rank of 4 under torchrun, which publishes models that are sharded in PyTorch's ways."""

import backend_models as models
import pytest
import torch
import torch._dynamo  # which sharding a model would import in each rank
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing import assert_close

import gradkv


def whole(tensors):
    return {n: t.full_tensor() if isinstance(t, DTensor) else t for n, t in tensors.items()}


def check(kv, name, tensors, expected=None):
    version = kv.publish(name, tensors, collective=True)
    with kv.follow(name, as_torch=True) as follower:
        assert follower.update(60) == version
    assert_close(follower.tensors, expected or whole(tensors), rtol=0, atol=0)
    return follower.tensors


def tiny_and_tied(seed):
    """With fewer rows than ranks, so that some shards are empty."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(5, 2), nn.BatchNorm1d(2), nn.Linear(2, 5))
    model[2].weight = model[0].weight
    return fully_shard(model.bfloat16(), mesh=init_device_mesh("cpu", (4,)))


def check_models(kv):
    for style in models.sharded, models.replicated_and_sharded, models.sharded_and_tensor_parallel:
        model = style(models.new_model())
        for step in range(2):
            check(kv, style.__name__, model.state_dict())
            models.train(model, [step], 0)

    got = check(kv, "tied", tiny_and_tied(0).state_dict())
    assert got["2.weight"] is got["0.weight"]
    with kv.follow("tied", out=tiny_and_tied(1).state_dict()) as follower:
        follower.update(60)
    assert_close(whole(follower.tensors), got, rtol=0, atol=0)


def check_placements(kv):
    values = torch.arange(5.0 * 700 * 301).reshape(5, 700, 301)
    grid, pair = init_device_mesh("cpu", (2, 2)), DeviceMesh("cpu", [1, 3])
    tensors = {
        "two dimensions": distribute_tensor(values, grid, [Shard(2), Shard(0)]),
        "one twice": distribute_tensor(values, grid, [Shard(0), Shard(0)]),
        "replicated": distribute_tensor(values, grid, [Replicate(), Replicate()]),
        "on some ranks": distribute_tensor(values, pair, [Shard(1)]),
    }
    check(kv, "placements", tensors, dict.fromkeys(tensors, values))
    sent = kv.bytes_sent
    kv.publish(
        "rows", {"w": distribute_tensor(values, grid, [Shard(1), Shard(1)])}, collective=True
    )
    assert kv.bytes_sent - sent == pytest.approx(values.nbytes / 4, rel=0.02)
    assert kv.publish(f"alone{kv.rank}", {"w": tensors["replicated"]}) == 1

    with pytest.raises(gradkv.InvalidError, match="collective=True"):
        kv.publish("refused", tensors)
    with pytest.raises(gradkv.InvalidError, match="at most one dimension"):
        kv.follow("placements", out=tensors)
    for first, message in (
        (Partial(), "yet to be reduced"),
        (_StridedShard(0, split_factor=2), "not one box"),
    ):
        unfit = DTensor.from_local(torch.ones(4), grid, [first, Replicate()])
        with pytest.raises(gradkv.InvalidError, match=message):
            kv.publish("refused", {"w": unfit}, collective=True)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    with gradkv.open() as store:
        check_models(store)
        check_placements(store)
    dist.destroy_process_group()
    print("all arrived")
