"""gradkv.torch.Optimizer against PyTorch's own optimizers, and the examples."""

import copy
import re

import pytest
import torch
from conftest import ROOT, Job
from launch import torchrun
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close
from torch_models import WORKERS, loss, new_model

import gradkv
import gradkv.torch


def groups(model):
    parameters = dict(model.named_parameters())
    biases = [parameters.pop(name) for name in ("0.bias", "4.bias")]
    return [{"params": parameters.values()}, {"params": biases, "lr": 0.03, "weight_decay": 0}]


SCHEDULES = {
    "adamw": (torch.optim.AdamW, lambda opt: lr_scheduler.CosineAnnealingLR(opt, 30)),
    "adam": (torch.optim.Adam, lambda opt: lr_scheduler.OneCycleLR(opt, 0.02, total_steps=30)),
    "sgd": (torch.optim.SGD, lambda opt: lr_scheduler.OneCycleLR(opt, 0.05, total_steps=30)),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_optimizer_matches_torch_on_the_whole_batch(job, name):
    peer, schedule_of = SCHEDULES[name]
    models = [new_model(rank) for rank in range(WORKERS)]

    def train(model, optimizer, ranks, **weight):
        schedule = schedule_of(optimizer)
        for step in range(30):
            optimizer.zero_grad()
            loss(model, step, ranks).backward()
            optimizer.step(**weight)
            schedule.step()
        return model.state_dict()

    def worker(kv):
        model = models[kv.rank]
        optimizer = gradkv.torch.Optimizer(kv, model, groups(model), optimizer=name, lr=0.01)
        assert isinstance(optimizer, torch.optim.Optimizer)
        return train(model, optimizer, [kv.rank], weight=3 + kv.rank)

    first, second = job.run(WORKERS, worker)
    model = new_model()
    assert_close(first, train(model, peer(groups(model), lr=0.01), range(WORKERS)))
    assert_close(first, second, rtol=0, atol=0)


def test_optimizer_with_buffers_and_missing_or_frozen_parameters(job):
    models = [new_model(rank, nn.BatchNorm2d) for rank in range(WORKERS)]
    for rank, model in enumerate(models):
        model.unused = nn.Parameter(torch.ones(2))
        model.lonely = nn.Parameter(torch.ones(2))
        model.frozen = nn.Parameter(torch.full((2,), float(rank + 5)), requires_grad=False)
        model.register_buffer("mask", torch.tensor([rank == 0, False]))
    alone = copy.deepcopy(models[0])
    loss(alone, 0, [0])

    def worker(kv):
        model = models[kv.rank]
        optimizer = gradkv.torch.Optimizer(kv, model, prefix="m.", lr=0.5, weight_decay=0.5)
        (loss(model, 0, [kv.rank]) + (model.lonely.sum() if kv.rank else 0)).backward()
        optimizer.step()
        assert kv.keys() == sorted(f"m.{name}" for name in model.state_dict())
        return model.state_dict()

    first, second = job.run(WORKERS, worker, codec="bf16")
    assert_close(first, second, rtol=0, atol=0)
    assert [first[name][0] for name in ("unused", "lonely", "frozen", "mask")] == [1, 0.25, 5, True]
    assert torch.equal(first["1.running_var"], alone[1].running_var)
    assert first["1.num_batches_tracked"] == 1


def test_optimizer_under_a_loss_scaler_skips_on_every_rank(job):
    def worker(kv):
        model = nn.ParameterList([torch.zeros(3)])
        optimizer = gradkv.torch.Optimizer(kv, model, lr=1)
        scaler, skipped = torch.amp.GradScaler("cpu", init_scale=8), []
        for factor in 1, torch.inf if kv.rank else 1, 2:
            optimizer.zero_grad()
            scaler.scale(model[0].sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            skipped.append(optimizer.skipped)
        return model[0].tolist(), skipped

    assert job.run(WORKERS, worker) == [([-3] * 3, [[], [1], []])] * WORKERS


def test_optimizer_with_uneven_numbers_of_batches(job):
    def worker(kv):
        model = nn.ParameterList([torch.zeros(3)])
        optimizer = gradkv.torch.Optimizer(kv, model, lr=1)
        for _ in range(1 + 2 * kv.rank):
            model[0].grad = torch.full((3,), 2.0 + 2 * kv.rank)
            optimizer.step()
        optimizer.drain()
        return model[0].tolist()

    assert job.run(WORKERS, worker) == [[-(3 + 4 + 4)] * 3] * WORKERS


def test_optimizer_resumes_a_named_job(ps):
    def train(model, optimizer, steps, saved=None):
        schedule = lr_scheduler.ExponentialLR(optimizer, 0.8)
        if saved:
            optimizer.load_state_dict(saved[0])
            schedule.load_state_dict(saved[1])
        for step in steps:
            optimizer.step(lambda: (optimizer.zero_grad(), loss(model, step, [0]).backward()))  # noqa: B023
            schedule.step()
        return optimizer.state_dict(), schedule.state_dict()

    saved = None
    for seed, steps in enumerate([range(5), range(5, 10)]):
        with ps.open() as kv:
            model = new_model(seed)
            optimizer = gradkv.torch.Optimizer(kv, model, optimizer="adam", lr=0.01)
            saved = train(model, optimizer, steps, saved)
    unbroken = new_model()
    train(unbroken, torch.optim.Adam(unbroken.parameters(), lr=0.01), range(10))
    assert_close(model.state_dict(), unbroken.state_dict())


def test_optimizer_names_its_mistakes():
    with gradkv.open() as kv:
        with pytest.raises(gradkv.InvalidError, match="not one of the model's"):
            gradkv.torch.Optimizer(kv, new_model(), new_model().parameters())
        with pytest.raises(gradkv.InvalidError, match="did you mean 'weight_decay'"):
            gradkv.torch.Optimizer(kv, new_model(), weight_decy=0.1)


@pytest.mark.parametrize("kind", ["Optimizer", "DiLoCo"])
def test_a_restore_in_the_middle_of_a_run_rewinds_the_model(kind, daemon, tmp_path):
    with Job([daemon(threads=1, data_dir=tmp_path)]).open() as kv:
        model = new_model(norm=nn.BatchNorm2d)
        if kind == "Optimizer":
            optimizer = gradkv.torch.Optimizer(kv, model, optimizer="adam", lr=0.01)
        else:
            inner = torch.optim.SGD(model.parameters(), lr=0.01)
            optimizer = gradkv.torch.DiLoCo(kv, model, inner, every=2)

        def train(lr):
            optimizer.param_groups[0]["lr"] = lr
            for step in range(4):
                optimizer.zero_grad()
                loss(model, step, [0]).backward()
                optimizer.step()
            return copy.deepcopy(model.state_dict())

        train(0.01)
        kv.checkpoint()
        first = train(0.002)
        kv.restore()
        optimizer.pull()
        assert_close(train(0.002), first, rtol=0, atol=0)


@pytest.mark.parametrize("example", ["ddp", "optimizer", "diloco"])
def test_an_example_learns_and_resumes_to_the_same_end(example, daemon, tmp_path):
    """The second run goes back to the first one's checkpoint, which lies between outer steps."""
    script = ROOT / f"client/examples/torch_{example}.py", "--steps", 200, "--checkpoint-every", 130
    place = {"GRADKV_JOB": "example", "GRADKV_DATA_DIR": tmp_path}
    if example != "ddp":
        place = {"GRADKV_JOB": "example", "GRADKV_SERVERS": daemon(data_dir=tmp_path)}
    first, second = (torchrun(2, *script, **place) for _ in range(2))
    result = re.search(r"test accuracy ([\d.]+)%, loss [\d.]+", first)
    assert float(result[1]) > 70
    assert "resuming" not in first
    assert "resuming after step 130" in second
    assert result[0] in second


def test_a_state_dict_loads_whatever_the_case_of_its_optimizers_name(ps):
    with ps.open() as kv:
        saved = gradkv.torch.Optimizer(kv, new_model(), optimizer="Adam", lr=0.5).state_dict()
        optimizer = gradkv.torch.Optimizer(kv, new_model(), optimizer="adam", prefix="other.")
        optimizer.load_state_dict(saved)
        assert optimizer.param_groups[0]["lr"] == 0.5
