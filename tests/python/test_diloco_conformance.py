"""What works with torch.optim and torch.nn works with DiLoCo too, or is refused."""

import copy

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from cli_support import cli
from conftest import Job
from diloco_support import (
    INT4,
    STREAMING,
    adamw,
    assert_same,
    counter,
    descend,
    load,
    saved,
    train,
    values,
)
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing import assert_close
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch_models import WORKERS, loss, new_model

import gradkv
import gradkv.torch
from gradkv.torch import DiLoCo

LOADS = {
    "load_state_dict": lambda model: model.load_state_dict(
        dict.fromkeys("012", torch.tensor([500.0]))
    ),
    "data": lambda model: [parameter.data.fill_(500) for parameter in model],
}


@pytest.mark.parametrize("how", LOADS)
@pytest.mark.parametrize(
    ("schedule", "when"), [({"every": 6}, 0), ({"every": 6}, 2), (STREAMING, 3), (STREAMING, 6)]
)
def test_loaded_weights_are_kept_and_are_no_gradient(job, how, schedule, when):
    def worker(kv):
        model, optimizer = counter(kv, lr=0.5, **schedule)
        for step in range(8):
            if step == when:
                LOADS[how](model)
            descend(model, optimizer, float(step < when))
        optimizer.sync()
        return values(model)

    assert job.run(WORKERS, worker) == [[500] * 3] * WORKERS


def test_weights_that_one_rank_loads_reach_all(job):
    def worker(kv):
        model, optimizer = counter(kv, **INT4)
        if kv.rank == 1:
            LOADS["data"](model)
        optimizer.sync()
        return values(model)

    assert job.run(WORKERS, worker) == [[500] * 3] * WORKERS


def test_a_state_from_another_job_brings_its_weights(ps, servers):
    """As Trainer resumes: it makes the optimizer, and then loads the model and the optimizer."""
    with Job(servers).open() as kv:
        model, optimizer = counter(kv, every=4)
        for _ in range(10):
            descend(model, optimizer)
        state = saved(model, optimizer)
    with ps.open() as kv:
        model, optimizer = counter(kv, every=4, lr=0.5)
        load(state, model, optimizer)
        for _ in range(2):
            descend(model, optimizer)
        assert (values(model), optimizer.outer_step) == ([-10 - 2 * 0.5] * 3, 3)


def test_a_clamp_or_a_swap_between_steps_is_part_of_training(ps):
    def worker(kv):
        model, optimizer = counter(kv, every=4)
        for step in range(4):
            descend(model, optimizer, [1, 0.25][kv.rank])
            if step < 3:
                own = copy.deepcopy(model.state_dict())
                LOADS["load_state_dict"](model)
                model.load_state_dict({name: value.clamp(-1.5) for name, value in own.items()})
        return values(model), kv.stat("0").version

    assert ps.run(WORKERS, worker) == [([-(2.5 + 1) / 2] * 3, 1)] * WORKERS


@pytest.mark.parametrize("inner", [torch.optim.AdamW, torch.optim.Adagrad])
@pytest.mark.parametrize(("schedule", "culprit"), [({"every": 6}, 1), (STREAMING, 0)])
def test_one_nan_undoes_one_outer_step(ps, schedule, culprit, inner):
    models = [new_model(rank, nn.BatchNorm2d) for rank in range(WORKERS)]
    before = loss(copy.deepcopy(models[0]), 0, [0])

    def worker(kv):
        model, undone = models[kv.rank], []
        optimizer = DiLoCo(kv, model, inner(model.parameters(), 0.03), momentum=0.3, **schedule)
        for step in range(24):
            if (step, kv.rank) == (6, culprit):
                model(torch.full((3, 2, 5, 5), torch.nan)).sum().backward()
                optimizer.step()
            else:
                train(model, optimizer, [step], kv.rank)
            if optimizer.local_steps == 0:
                undone.append(optimizer.skipped)
        optimizer.sync()
        return undone

    assert ps.run(WORKERS, worker) == [[[], [culprit], [], []]] * WORKERS
    assert_same(models)
    assert loss(models[0].eval(), 0, [0]) < before / 2


def test_a_rank_that_undoes_every_outer_step_ends_the_run(ps):
    def worker(kv):
        model, optimizer = counter(kv, every=1)
        for _ in range(11):
            descend(model, optimizer, [1, torch.nan][kv.rank])

    with pytest.raises(gradkv.InvalidError, match="rank 1 has undone 10 outer steps in a row"):
        ps.run(WORKERS, worker)


def test_autograd_hears_of_an_outer_step(ps):
    with ps.open() as kv:
        model = new_model()
        optimizer = adamw(kv, model)
        train(model, optimizer, [0])
        stale = loss(model, 1, [0])
        optimizer.sync()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()


def test_the_model_copies_and_its_twin_needs_a_prefix(ps):
    with ps.open() as kv:
        model, optimizer = counter(kv, every=1)
        twin = copy.deepcopy(model)
        inner = torch.optim.SGD(twin.parameters(), lr=1)
        with pytest.raises(gradkv.InvalidError, match="prefix"):
            DiLoCo(kv, twin, inner)
        second = DiLoCo(kv, twin, inner, every=1, lr=1, momentum=0, prefix="twin.")
        for _ in range(2):
            descend(twin, second, 5)
        descend(model, optimizer)
        assert (values(model), optimizer.outer_step) == ([-1] * 3, 1)
        assert (values(twin), second.outer_step) == ([-10] * 3, 2)
        with pytest.raises(gradkv.InvalidError, match="copy its state_dict"):
            copy.deepcopy(optimizer)


def test_a_failed_declaration_leaves_the_names_free(ps):
    with ps.open() as kv:
        with pytest.raises(gradkv.InvalidError, match="int3"):
            counter(kv, codec="int3")
        model, optimizer = counter(kv, every=1)
        descend(model, optimizer)
        assert values(model) == [-1] * 3


def test_a_parameter_that_is_replaced_by_its_first_value_reaches_the_job(ps):
    with ps.open() as kv:
        model, optimizer = counter(kv, every=1)
        descend(model, optimizer)
        model[0] = nn.Parameter(torch.zeros(1))
        descend(model, optimizer)
        assert [kv.pull(key).item() for key in "012"] == values(model) == [0, -2, -2]


def test_a_group_added_to_the_inner_optimizer_is_exchanged_too(job):
    def worker(kv):
        model, optimizer = counter(kv, **STREAMING)
        descend(model, optimizer)
        model.append(torch.zeros(1))
        optimizer.inner.add_param_group({"params": [model[3]]})
        descend(model, optimizer, [1, 3][kv.rank])
        optimizer.sync()
        return values(model)

    assert job.run(WORKERS, worker) == [[-3, -3, -3, -2]] * WORKERS


@pytest.mark.parametrize("sync_buffers", [False, True])
def test_an_export_holds_tied_frozen_and_constant_tensors(ps, tmp_path, sync_buffers):
    def make():
        model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 3), nn.Linear(3, 5, bias=False))
        model[2].weight = model[0].weight
        model[1].requires_grad_(False)
        model.register_buffer("turns", torch.randn(3, dtype=torch.complex64))
        model.register_buffer("short", torch.randint(99, (3,), dtype=torch.int16))
        model.register_buffer("rows", torch.arange(3).expand(2, 3), persistent=False)
        return model

    model, loaded = make(), make()
    with ps.open() as kv:
        inner = torch.optim.SGD([model[0].weight], lr=0.01)
        optimizer = DiLoCo(kv, model, inner, sync_buffers=sync_buffers, **STREAMING)
        for _ in range(7):
            model(torch.arange(5)).sum().backward()
            optimizer.step()
        optimizer.sync()
    cli("export", tmp_path / "model.safetensors", job=ps)
    loaded.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    assert_same([model, loaded])


def test_ddp_that_is_put_on_afterwards_is_refused(ps):
    def worker(kv):
        model, wrapped = pairs[kv.rank]
        optimizer = adamw(kv, model)
        with pytest.raises(gradkv.InvalidError, match="has been put around"):
            optimizer.step()
        with wrapped.no_sync():
            wrapped(torch.ones(2)).sum().backward()
            optimizer.step()

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=WORKERS)
    try:
        models = [nn.Linear(2, 2) for _ in range(WORKERS)]
        pairs = [(m, nn.parallel.DistributedDataParallel(m, init_sync=False)) for m in models]
        ps.run(WORKERS, worker)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("inner", [torch.optim.SGD, torch.optim.AdamW])
def test_get_state_dict_takes_no_step_and_keeps_the_count(ps, inner):
    with ps.open() as kv:
        model = new_model()
        optimizer = DiLoCo(kv, model, inner(model.parameters(), lr=0.01), every=2)
        for _ in range(2):
            get_state_dict(model, optimizer)
        assert (optimizer.local_steps, kv.stat("0.bias").version) == (0, 0)
        train(model, optimizer, range(3))
        optimizer.zero_grad()
        weights, state = copy.deepcopy(get_state_dict(model, optimizer))
        train(model, optimizer, [3])
        optimizer.zero_grad()
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
        assert (optimizer.outer_step, optimizer.local_steps) == (1, 1)
        assert kv.stat("0.bias").version == 2


def test_states_go_to_and_from_torch_optim_and_hooks_run(ps):
    with ps.open() as kv:
        model, calls = new_model(), []
        optimizer = adamw(kv, model)
        optimizer.register_state_dict_pre_hook(lambda _: calls.append("before"))
        optimizer.register_state_dict_post_hook(lambda _, state: state | {"note": 1})
        optimizer.register_load_state_dict_pre_hook(lambda _, state: calls.append(state["note"]))
        optimizer.register_load_state_dict_post_hook(lambda _: calls.append("after"))
        train(model, optimizer, range(3))
        plain = torch.optim.AdamW(model.parameters())
        plain.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        assert_close(plain.state_dict()["state"], optimizer.inner.state_dict()["state"])

        optimizer.load_state_dict(torch.optim.AdamW(model.parameters()).state_dict() | {"note": 2})
        assert (len(optimizer.state), optimizer.local_steps) == (0, 3)
        assert calls == ["before", 2, "after"]
