"""What gradkv.torch.Optimizer keeps in the job, and what it refuses."""

import copy
import gc
import pickle
import threading

import conformance_models as models
import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
import torch.distributed as dist
from cli_support import cli, refusal
from conformance import WIDTH, GradkvRank, Rank, build, conform, exported, noise, on_gradkv
from conformance_models import batch_norm, plain
from conftest import Job, in_threads, until
from fake_gpu import on_gpu
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing import assert_close

import gradkv
import gradkv.torch
from gradkv.torch._entry import digest


@pytest.fixture
def rank():
    with gradkv.open() as kv:
        yield GradkvRank(kv)


def assert_same(got, expected):
    assert_close(dict(got), dict(expected), rtol=0, atol=0)


# ---- Names


def test_a_second_model_with_the_same_names_is_refused(rank):
    rank.optimizer(build(plain))
    gc.collect()  # as in a notebook, where the first may be long gone
    model = build(plain, seed=1)
    with pytest.raises(gradkv.InvalidError, match=r"'0.weight' holds another model's.*prefix="):
        rank.optimizer(model)
    rank.optimizer(model, prefix="second.")
    rank.kv.delete(rank.kv.keys("?.*"))
    rank.optimizer(third := build(plain, seed=1))
    for kept in model, third:
        assert_same(kept.state_dict(), build(plain, seed=1).state_dict())


def test_tied_and_frozen_weights_do_not_travel_in_a_step(ps):
    layers = [nn.Linear(256, 256, bias=False) for _ in range(3)]
    layers[1].weight = layers[0].weight
    layers[2].requires_grad_(False)
    with ps.open() as kv:
        optimizer = gradkv.torch.Optimizer(kv, nn.Sequential(*layers))
        layers[0].weight.grad = torch.ones(256, 256)
        before = kv.bytes_sent + kv.bytes_received
        for _ in range(3):
            optimizer.step()
        moved = kv.bytes_sent + kv.bytes_received - before
    assert 6 < moved / layers[0].weight.nbytes < 6.1


def test_an_export_is_for_hugging_face_and_can_be_imported(ps, servers, tmp_path):
    def script(rank):
        model = build(models.Tied, seed=rank.kv.job == ps.name)
        return rank.train(model, rank.optimizer(model, prefix="lm.", lr=0.1))

    on_gradkv(ps, script, size=1)
    assert list(exported(ps, tmp_path, "lm.head.*")) == ["lm.head.weight"]
    first, path = exported(ps, tmp_path), tmp_path / "model.safetensors"
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata() == {"format": "pt"}
    cli("diff", ps.name, path, job=ps)

    cli("import", path, job=(other := Job(servers)))
    on_gradkv(other, script, size=1)
    model = build(models.Tied)
    model.load_state_dict({name.removeprefix("lm."): value for name, value in first.items()})
    expected = Rank(0).train(model, torch.optim.Adam(model.parameters(), lr=0.1))
    assert_close(exported(other, tmp_path), {f"lm.{name}": t for name, t in expected.items()})


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (b"[1]", "'.names/' is not a list of names"),
        (b'{"a": {"names": [7]}}', "'.names/' is not a list of names"),
        (b'{"a": {"names": ["b"]}}', "both stand for 'b'"),
    ],
)
def test_an_export_refuses_a_list_of_names_that_makes_no_sense(ps, tmp_path, text, complaint):
    with ps.open() as kv:
        kv.set(["a", "b", ".names/"], [np.ones(2), np.ones(2), np.frombuffer(text, np.uint8)])
    assert complaint in refusal("export", tmp_path / "model.npz", job=ps)


def test_a_failed_declaration_costs_a_stored_job_nothing(ps):
    def script(rank):
        model = build(plain)
        return rank.train(model, rank.optimizer(model, lr=0.1))

    [trained] = on_gradkv(ps, script, size=1)
    with ps.open() as kv:
        model = build(plain)
        with pytest.raises(gradkv.MismatchError, match=r"declares lr=0\.2"):
            gradkv.torch.Optimizer(kv, model, optimizer="adam", lr=0.2)
        optimizer = gradkv.torch.Optimizer(kv, model, optimizer="adam", lr=0.1)
        assert optimizer.state[model[0].bias]["step"] == 2
    assert_same(model.state_dict(), trained)


# ---- Changes between steps


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w[3, 5].copy_(w[3, 5].nextafter(torch.tensor(9))),
        lambda w: w[-1, -1].zero_(),
        lambda w: w.neg_(),
        lambda w: w.copy_(w.T.clone()),
        lambda w: w[:2].copy_(w[:2].flip(0)),
    ],
    ids=["one bit", "the last", "signs", "transposed", "two rows swapped"],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_any_change_of_a_large_weight_is_noticed(rank, change, dtype):
    model = nn.ParameterList([noise(128, 128).to(dtype)])
    optimizer = rank.optimizer(model)
    change(model[0].data)
    expected = model[0].detach().clone()
    assert not torch.equal(expected, noise(128, 128).to(dtype))
    optimizer.step()
    assert torch.equal(model[0], expected)
    assert digest(on_gpu(expected)) == digest(on_gpu(expected.clone()))
    assert digest(on_gpu(expected)) != digest(on_gpu(noise(128, 128).to(dtype)))


@pytest.mark.parametrize("who", [0, 1])
def test_rank_0s_change_reaches_all_and_anothers_is_warned_of(job, caplog, who):
    def worker(kv):
        model = nn.ParameterList([torch.zeros(3)])
        optimizer = gradkv.torch.Optimizer(kv, model, lr=1)
        if kv.rank == who:
            model[0].data += 5
        model[0].grad = torch.ones(3)
        optimizer.step()
        return model[0].tolist()

    assert job.run(2, worker) == [[-1 if who else 4] * 3] * 2
    assert caplog.text.count("rank 1 changed '0' between steps") == who


@pytest.mark.parametrize("sync_buffers", [True, False])
def test_a_checkpoint_has_the_changes_since_the_last_step(durable, sync_buffers):
    def script(rank):
        saved, model = rank.kv.restore(), build(models.frozen)
        optimizer = rank.optimizer(model, sync_buffers=sync_buffers)
        if not saved:
            rank.train(model, optimizer)
            for tensor in model.state_dict().values():
                tensor.add_(1)
            optimizer.state[model[3].bias]["exp_avg"].fill_(7)
            rank.kv.checkpoint(pickle.dumps(optimizer.state_dict(moments=False)))
        else:
            assert pickle.loads(saved)["state"] == {}
            optimizer.load_state_dict(pickle.loads(saved))
        assert optimizer.state[model[3].bias]["exp_avg"].tolist() == [7] * WIDTH
        return model.state_dict()

    first = on_gradkv(durable, script)[0]
    for resumed in on_gradkv(durable, script):
        assert_same(resumed, first)


def test_a_restore_goes_back_to_before_a_layer_was_thawed(durable):
    def script(rank):
        model = build(models.frozen)
        optimizer = rank.optimizer(model, lr=0.1)
        rank.train(model, optimizer)
        rank.kv.checkpoint()
        optimizer.add_param_group({"params": model[0].requires_grad_(True).parameters()})
        first = rank.train(model, optimizer)
        rank.kv.restore()
        optimizer.pull()
        rank.batches = 2
        assert_close(rank.train(model, optimizer), first)

    on_gradkv(durable, script)


def test_a_newcomer_that_loads_an_old_state_rewinds_nobody(ps):
    saved, started = [], threading.Event()

    def worker(index):
        until(lambda: not index or started.is_set())
        with ps.open("auto" if index else 0, 1, on_loss="continue") as kv:
            model = build(models.frozen, seed=index)
            rank = GradkvRank(kv)
            optimizer = rank.optimizer(model)
            if index:
                optimizer.load_state_dict(saved[0])
            else:
                saved.append(copy.deepcopy(optimizer.state_dict()))
                rank.train(model, optimizer)
                started.set()
                until(lambda: kv.regroup() or kv.size == 2)
            return rank.train(model, optimizer), optimizer.state[model[3].bias]["step"]

    first, second = in_threads(2, worker)
    assert_close(first, second, rtol=0, atol=0)
    assert first[1] == 4


# ---- Groups and state


def test_every_group_has_the_options_of_its_own_optimizer(rank):
    model, peer = build(plain), build(plain)
    groups = [
        {"params": model[0].parameters()},
        {"params": [model[2].weight], "optimizer": "sgd", "momentum": 0.5},
    ]
    optimizer = rank.optimizer(model, groups, lr=0.1, betas=(0.5, 0.6))
    optimizer.add_param_group({"params": model[2].bias, "optimizer": "rmsprop"})
    peers = [
        torch.optim.Adam(peer[0].parameters(), lr=0.1, betas=(0.5, 0.6)),
        torch.optim.SGD([peer[2].weight], lr=0.1, momentum=0.5),
        torch.optim.RMSprop([peer[2].bias], lr=0.1),
    ]
    for group, one in zip(optimizer.param_groups, peers, strict=True):
        ours = {name: value for name, value in group.items() if name not in ("params", "optimizer")}
        assert ours.items() <= one.defaults.items()
    alone = Rank(0)
    for _ in range(3):
        peer.zero_grad()
        alone.loss(peer).backward()
        for one in peers:
            one.step()
    assert_close(rank.train(model, optimizer, steps=3), peer.state_dict())


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("kind", ["sgd", "adamw"])
def test_a_distributed_checkpoint_runs_no_round(ps, tmp_path, kind):
    def script(rank):
        def start(seed, prefix):
            model = build(models.Tied, seed)
            return model, rank.optimizer(model, kind=kind, lr=0.1, prefix=prefix)

        first, second = start(0, "first."), start(1, "second.")
        rank.train(*first)
        checkpoint.save(
            dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=tmp_path
        )
        state = dict(zip("mo", get_state_dict(*second), strict=True))
        checkpoint.load(state, checkpoint_id=tmp_path)
        set_state_dict(*second, model_state_dict=state["m"], optim_state_dict=state["o"])
        if isinstance(rank, GradkvRank):
            assert rank.kv.stat("second.embedding.weight").version == 0
        return rank.train(*second)

    with pytest.warns(UserWarning, match="existing checkpoint"):
        conform(ps, script, size=1)


def test_clipping_comes_after_a_loss_scaler(rank):
    model = nn.ParameterList([torch.zeros(4)])
    with pytest.raises(gradkv.InvalidError, match="max_grad_norm=0: it must be above 0"):
        rank.optimizer(model, max_grad_norm=0)
    optimizer = rank.optimizer(model, kind="sgd", lr=1, max_grad_norm=1)
    scaler, norms = torch.amp.GradScaler("cpu", init_scale=8), []
    for factor in 3, torch.inf, 0.25:
        optimizer.zero_grad()
        scaler.scale(model[0].sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        norms.append(optimizer.grad_norm)
    assert_close(norms, [6.0, torch.nan, 0.5], equal_nan=True)
    assert_close(model[0].data, torch.full((4,), -0.5 - 0.25))


def test_the_moments_of_16_bit_weights_keep_their_precision(rank):
    model = build(plain).bfloat16()
    optimizer = rank.optimizer(model)
    rank.train(model, optimizer)
    saved = copy.deepcopy(optimizer.state_dict())
    rank.train(model, optimizer)
    optimizer.load_state_dict(saved)
    moment = saved["state"][0]["exp_avg"]
    assert not torch.equal(moment, moment.bfloat16().float())
    assert torch.equal(torch.from_numpy(rank.kv.pull("0.weight", array="state_0")), moment)


def reordered(parameters):
    return torch.optim.Adam(reversed(list(parameters)))


@pytest.mark.parametrize(
    ("other", "complaint"),
    [
        (lambda p: torch.optim.SGD(p, momentum=0.9), "has no beta1, so it is not of optimizer="),
        (lambda p: torch.optim.Adam(p, amsgrad=True), "make an Optimizer with amsgrad=True"),
        (torch.optim.AdamW, "make an Optimizer with optimizer='adamw'"),
        (torch.optim.Adamax, "has no exp_avg_sq"),
        (reordered, r"'0.weight' has the shape \(4, 4\), but its exp_avg has \(4,\)"),
        (lambda p: torch.optim.Adam(list(p)[1:]), "doesn't match the size"),
    ],
)
def test_another_optimizers_state_is_refused_and_changes_nothing(rank, other, complaint):
    model = build(plain)
    rank.train(model, theirs := other(model.parameters()))
    rank.train(model, optimizer := rank.optimizer(model, lr=0.1), steps=1)
    with pytest.raises(ValueError, match=complaint):
        optimizer.load_state_dict(theirs.state_dict())
    assert optimizer.param_groups[0]["lr"] == 0.1
    rank.train(model, optimizer, steps=1)
    assert rank.kv.stat("0.weight").steps == 2


def test_what_a_step_cannot_do_is_refused(rank):
    def refused(complaint, change):
        optimizer = rank.optimizer(model, kind="sgd", momentum=0.5)
        rank.train(model, optimizer)
        with pytest.raises(gradkv.InvalidError, match=complaint):
            (change(optimizer) or optimizer).step()

    model = build(plain)
    refused("group 0 has nesterov=True", lambda o: o.param_groups[0].update(nesterov=True))
    refused("a later optimizer has taken over", lambda _: rank.optimizer(model) and None)
    refused("a copy of an Optimizer has no keys", copy.deepcopy)
    refused("'2.weight' has a gradient, but is no longer", lambda _: model.pop(2) and None)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_what_no_key_can_train_is_refused(rank):
    for model, complaint in [
        (nn.LazyLinear(2), "'weight' has no values yet: run a lazy module once"),
        (nn.Linear(2, 2, device="meta"), "off the meta device"),
        (nn.Linear(2, 2, dtype=torch.complex64), "'weight': the dtype torch.complex64 is not"),
        (nn.ParameterList([torch.eye(2).to_sparse()]), "is not a plain dense tensor"),
    ]:
        with pytest.raises(gradkv.InvalidError, match=complaint):
            rank.optimizer(model)
    model = models.Tied()
    with pytest.raises(gradkv.InvalidError, match="list tied weights only once"):
        rank.optimizer(model, [model.head.weight, model.embedding.weight])


# ---- Copies and wrappers


@pytest.fixture
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_whatever_holds_a_store_can_be_copied(rank, process_group):
    kv, model = rank.kv, build(batch_norm)
    model.held = kv, kv.table("t", 2), rank.optimizer(model, lr=0.1)
    ddp = nn.parallel.DistributedDataParallel(model)
    state = gradkv.torch.HookState(kv, process_group=process_group)
    ddp.register_comm_hook(state, gradkv.torch.ddp_hook)
    trained = rank.train(model, model.held[2])
    average = torch.optim.swa_utils.AveragedModel(ddp).module.module
    rank.train(model, model.held[2])
    assert_same(average.state_dict(), trained)
    assert average.held[0] is copy.copy(kv) is kv
    assert average.held[2].state[average[0].weight]["step"] == 2


def test_ddp_that_is_wrapped_on_afterwards_changes_nothing(ps, process_group, caplog):
    def script(rank):
        model = build(batch_norm)
        optimizer = rank.optimizer(model, lr=0.1)
        return rank.train(nn.parallel.DistributedDataParallel(model), optimizer)

    conform(ps, script, size=1)
    assert caplog.text.count("so gradients travel twice") == 1
