"""DiLoCo against its definition in torch.optim, and with ranks that are slow, late or ill."""

import copy
import itertools
import multiprocessing
import os
import signal
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from cli_support import cli
from conftest import ROOT, Job, describe, in_threads, until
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
from torch.optim import lr_scheduler
from torch.testing import assert_close
from torch_models import WORKERS, loss, new_model

import gradkv
import gradkv.torch
from gradkv.torch import DiLoCo


@pytest.fixture
def clock(monkeypatch):
    """A time for each thread, which only the test moves. No result seems to take any."""
    own = threading.local()
    fake = SimpleNamespace(monotonic=lambda: vars(own).setdefault("now", 0.0))
    monkeypatch.setattr("gradkv.torch.diloco.time", fake)
    monkeypatch.setattr("gradkv.torch._fragment.time", fake)
    monkeypatch.setattr(gradkv.Request, "add_done_callback", lambda *_: None)
    return lambda seconds: setattr(own, "now", fake.monotonic() + seconds)


# ---- With the defaults


def test_it_matches_its_definition(job):
    every, steps = 4, 14
    models = [new_model(rank) for rank in range(WORKERS)]

    def worker(kv):
        model = models[kv.rank]
        inner = torch.optim.AdamW(model.parameters(), lr=0.01)
        optimizer = DiLoCo(kv, model, inner, every=every, lr=0.7, momentum=0.9)
        schedule = lr_scheduler.ExponentialLR(optimizer, 0.9)
        for step in range(steps):
            train(model, optimizer, [step], kv.rank)
            schedule.step()
        optimizer.sync()
        optimizer.sync()  # with no steps since the last, it changes nothing
        assert kv.stat("0.bias").version == 4
        return model.state_dict()

    first, second = job.run(WORKERS, worker)

    shared, copies = new_model(), [new_model() for _ in range(WORKERS)]
    outer = torch.optim.SGD(shared.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    inners = [torch.optim.AdamW(model.parameters()) for model in copies]
    for start in range(0, steps, every):
        for rank, (model, inner) in enumerate(zip(copies, inners, strict=True)):
            model.load_state_dict(shared.state_dict())
            for step in range(start, min(start + every, steps)):
                inner.param_groups[0]["lr"] = 0.01 * 0.9**step
                train(model, inner, [step], rank)
        for name, parameter in shared.named_parameters():
            parameter.grad = parameter.data - sum(m.state_dict()[name] for m in copies) / WORKERS
        outer.step()
    assert_close(first, shared.state_dict())
    assert_close(first, second, rtol=0, atol=0)


def test_it_compresses_both_ways_and_undoes_a_diverged_round(job):
    def worker(kv):
        model = nn.ParameterList([torch.zeros(100_000, dtype=torch.bfloat16)])
        target = torch.linspace(-1, 1, 100_000)
        inner = torch.optim.SGD(model.parameters(), lr=0.1)
        optimizer = DiLoCo(kv, model, inner, every=5, momentum=0.1, codec="int8", pull_codec="int8")
        kv.barrier()
        before, skipped = kv.bytes_sent + kv.bytes_received, set()
        for step in range(100):
            model[0].grad = (model[0].detach() - target).bfloat16()
            if (step, kv.rank) == (12, 1):
                model[0].grad[7] = torch.nan
            optimizer.step()
            skipped.update(optimizer.skipped)
        assert skipped == {1}
        assert kv.bytes_sent + kv.bytes_received - before < 20 * 2 * 400_000 / 3
        assert_close(model[0].float(), target, atol=0.03, rtol=0)
        return model[0]

    assert torch.equal(*job.run(WORKERS, worker))


def test_it_survives_a_death_and_takes_in_a_newcomer(ps):
    """Rank 0 is killed between two outer steps. Once rank 1 has gone on alone, another starts."""
    models = [new_model(seed, nn.BatchNorm2d) for seed in range(3)]
    alone = threading.Event()

    def worker(index):
        model = models[index]
        model[0].bias.requires_grad = False
        if index == 2:
            until(alone.is_set)
        with ps.open("auto" if index == 2 else index, 2, on_loss="continue") as kv:
            inner = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.05)
            optimizer = DiLoCo(
                kv, model, inner, every=3, momentum=0.3, codec="int8", pull_codec="int8"
            )
            steps_together = 0
            for step in itertools.count():
                if (index, step) == (0, 7):
                    os.kill(os.getpid(), signal.SIGKILL)
                if kv.size == 1:
                    alone.set()
                steps_together += alone.is_set() and kv.size == 2
                train(model, optimizer, [step], index)
                if steps_together == 30:
                    return kv.rank

    before = loss(copy.deepcopy(models[0]), 0, [0])
    victim = multiprocessing.get_context("fork").Process(target=worker, args=(0,), daemon=True)
    victim.start()
    assert in_threads(2, lambda index: worker(index + 1)) == [0, 1]
    victim.join()
    assert victim.exitcode == -signal.SIGKILL
    assert_close(models[1].state_dict(), models[2].state_dict(), rtol=0, atol=0)
    assert torch.equal(models[2][0].bias, models[0][0].bias)
    assert loss(models[2], 0, [0]) < before / 3


def test_under_a_loss_scaler_counts_the_same_steps_on_every_rank(job):
    def worker(kv):
        model = nn.ParameterList([torch.zeros(3)])
        inner = torch.optim.SGD(model.parameters(), lr=1)
        optimizer = DiLoCo(kv, model, inner, every=3, lr=1, momentum=0)
        scaler, counts = torch.amp.GradScaler("cpu", init_scale=8), []
        optimizer.register_step_post_hook(lambda *_: counts.append(optimizer.local_steps))
        for factor in 1, torch.inf if kv.rank else 2, 4:
            optimizer.zero_grad()
            scaler.scale(model[0].sum() * factor).backward()
            if factor == 4:
                scaler.unscale_(optimizer)  # as before clipping
            scaler.step(optimizer)
            scaler.update()
        return model[0].tolist(), counts

    assert job.run(WORKERS, worker) == [([-(7 + 5) / 2] * 3, [1, 2, 0])] * WORKERS


def test_with_uneven_numbers_of_batches(job):
    def worker(kv):
        model = nn.ParameterList([torch.zeros(3)])
        inner = torch.optim.SGD(model.parameters(), lr=1)
        optimizer = DiLoCo(kv, model, inner, every=3, lr=1, momentum=0)
        for _ in range([1, 7][kv.rank]):
            model[0].grad = torch.full((3,), [4.0, 8.0][kv.rank])
            optimizer.step()
        optimizer.drain()
        return model[0].tolist()

    assert job.run(WORKERS, worker) == [[-((1 * 4 + 3 * 24) / 4 + 24 + 8)] * 3] * WORKERS


def test_under_async_keys_nobody_waits(ps):
    finished = threading.Event()

    def worker(kv):
        model, optimizer = counter(kv, every=2, consistency="async")
        if kv.rank == 1:
            return until(finished.is_set)
        for _ in range(4):
            descend(model, optimizer)
        finished.set()
        return optimizer.outer_step

    assert ps.run(WORKERS, worker)[0] == 2


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"fragments": 0}, "fragments=0: must be at least 1"),
        ({"overlap": -1}, "overlap=-1: must be at least 0"),
        ({"every": 4, "overlap": 4}, "must be less than every=4"),
        ({"every_seconds": 0}, "must be above 0"),
        ({"every": 4, "every_seconds": 1}, "give only one"),
    ],
)
def test_a_schedule_that_cannot_be_kept_is_refused(ps, options, complaint):
    with ps.open() as kv, pytest.raises(gradkv.InvalidError, match=complaint):
        counter(kv, **options)


# ---- Streaming


@pytest.mark.parametrize("overlap", [0, 1, 4])
def test_streaming_matches_its_definition(job, overlap):
    every, steps = 6, 17
    turns = {2: ["0.bias", "4.bias"], 4: ["0.weight"], 0: ["4.weight"]}  # by the step that ends one
    models = [new_model(rank) for rank in range(WORKERS)]

    def worker(kv):
        optimizer = adamw(kv, models[kv.rank], every=every, fragments=3, overlap=overlap)
        for step in range(steps):
            train(models[kv.rank], optimizer, [step], kv.rank)
            assert optimizer.outer_step == (step + 1) // every
        before = copy.deepcopy(models[kv.rank].state_dict())
        optimizer.sync()
        assert optimizer.outer_step == kv.stat("4.weight").version
        return before

    results = job.run(WORKERS, worker)
    assert_same(models)

    shared, copies = new_model().state_dict(), [new_model() for _ in range(WORKERS)]
    outer = torch.optim.SGD(shared.values(), lr=0.7, momentum=0.9, nesterov=True)
    inners = [torch.optim.AdamW(model.parameters(), lr=0.01) for model in copies]
    own, sent = [model.state_dict() for model in copies], {}
    for step in range(steps):
        for rank in range(WORKERS):
            train(copies[rank], inners[rank], [step], rank)
        for end, names in turns.items():
            outer.zero_grad()
            if step % every + 1 == max(1, (end or every) - overlap):
                for name in names:
                    sent[name] = [one[name].clone() for one in own]
                    shared[name].grad = shared[name] - sum(sent[name]) / WORKERS
                outer.step()
            if (step + 1) % every == end:
                for name, rank in itertools.product(names, range(WORKERS)):
                    own[rank][name] += shared[name] - sent[name][rank]
    assert_close(results, own)


def test_inner_steps_go_on_while_another_rank_has_yet_to_send(job):
    ahead = threading.Event()

    def worker(kv):
        model, optimizer = counter(kv, every=5, overlap=3)
        if kv.rank == 1:
            until(ahead.is_set)
        for step in range(1, 6):
            descend(model, optimizer, [1, 3][kv.rank])
            if step == 4:  # it was sent in step 2
                ahead.set()
        return values(model)

    assert job.run(WORKERS, worker) == [[-(4 + 3)] * 3, [-(4 + 9)] * 3]


def test_buffers_are_not_written_to_while_they_travel(job):
    models = [new_model(rank, nn.BatchNorm2d) for rank in range(WORKERS)]

    def worker(kv):
        optimizer = adamw(kv, models[kv.rank], every=4, overlap=2)
        train(models[kv.rank], optimizer, range(4), kv.rank)
        counts = models[kv.rank][1].num_batches_tracked.item(), kv.pull("1.num_batches_tracked")
        optimizer.sync()
        return counts

    assert job.run(WORKERS, worker) == [(4, 2), (2, 2)]
    assert_same(models)


@pytest.mark.parametrize("options", [{}, {"on_loss": "continue"}], ids=["fail", "continue"])
@pytest.mark.parametrize("steps", [(1, 14), (5, 13), (6, 11), (11, 11)])
def test_ranks_run_out_of_batches_anywhere_in_an_outer_step(ps, steps, options):
    def worker(kv):
        model, optimizer = counter(kv, **STREAMING)
        for _ in range(steps[kv.rank]):
            descend(model, optimizer)
        optimizer.drain()
        kv.barrier()
        assert values(model) == [kv.pull(name).item() for name in "012"]
        return values(model), optimizer.outer_step

    first, second = ps.run(WORKERS, worker, **options)
    assert first == second
    assert first[1] >= max(steps) // 6
    # A mean with a rank that has taken fewer steps holds the other back, by less than a turn.
    assert all(-max(steps) <= value < -max(steps) + 2 for value in first[0])


# ---- By the clock


def test_ranks_count_by_the_steps_that_they_fit_into_the_time(job, clock):
    def worker(kv):
        model, optimizer = counter(kv, every_seconds=12)
        steps = 0
        while optimizer.outer_step < 2:
            clock([1, 3][kv.rank])
            descend(model, optimizer, [1, 2][kv.rank])
            steps += 1
        optimizer.sync()
        return steps, values(model)

    mean = (12 * 12 + 4 * 8) / (12 + 4)
    assert job.run(WORKERS, worker) == [(24, [-2 * mean] * 3), (8, [-2 * mean] * 3)]


@pytest.mark.parametrize("options", [{}, {"on_loss": "continue"}], ids=["fail", "continue"])
@pytest.mark.parametrize("end", ["together", "by steps"])
def test_ranks_of_any_speed_checkpoint_and_end_together(durable, end, options):
    """On the real clock, so the steps fall as they may."""
    models = [new_model(rank, nn.BatchNorm2d) for rank in range(3)]

    def worker(kv):
        model, seen = models[kv.rank], []
        optimizer = adamw(kv, model, every_seconds=0.01, fragments=3, overlap=2, **INT4)
        for step in itertools.count():
            if optimizer.outer_step == 4 if end == "together" else step == 3 + 15 * kv.rank:
                break
            before = optimizer.outer_step
            train(model, optimizer, [step], kv.rank)
            if optimizer.outer_step != before:
                seen.append(optimizer.outer_step)
                kv.checkpoint(saved(model, optimizer), range(1, kv.size))
        optimizer.sync()
        assert end != "together" or seen == [1, 2, 3, 4]
        return optimizer.outer_step

    assert len(set(durable.run(3, worker, **options))) == 1
    assert_same(models)


# ---- Newcomers


def someone_waits(job):
    with job.observe() as kv:
        return any(rank.state == "joining" for rank in describe(kv).ranks)


@pytest.mark.parametrize("schedule", [STREAMING, {"every_seconds": 0.005}], ids=["steps", "time"])
@pytest.mark.parametrize("checkpoints", ["before its steps", "after its steps"])
def test_a_newcomer_gets_the_count_and_the_weights_and_blocks_nobody(
    durable, checkpoints, schedule
):
    """The second outer step is undone, and the third admits it with the first's checkpoint."""
    models = [new_model(seed) for seed in range(3)]
    invited, arrivals = threading.Event(), {}

    def worker(index):
        model = models[index]
        if index == 2:
            until(invited.is_set)
        with durable.open("auto" if index == 2 else index, 2, on_loss="continue") as kv:
            assert kv.joined_late == (index == 2)
            optimizer = adamw(kv, model, **schedule)
            if state := kv.restore():
                load(state, model, optimizer)
                nn.init.constant_(model[0].bias, 1000)
            first, arrivals[index] = optimizer.outer_step, saved(model, optimizer)
            for outer_step in range(first, 5):
                if checkpoints == "before its steps":
                    kv.checkpoint(saved(model, optimizer), range(1, kv.size))
                if (index, outer_step) == (1, 1):
                    nn.init.constant_(model[4].weight, torch.nan)
                if (index, outer_step) == (0, 2):
                    invited.set()
                    until(lambda: someone_waits(durable))
                while optimizer.outer_step == outer_step:
                    train(model, optimizer, [optimizer.local_steps], index)
                if checkpoints == "after its steps":
                    kv.checkpoint(saved(model, optimizer), range(1, kv.size))
            optimizer.sync()
            return first, kv.size

    assert in_threads(3, worker) == [(0, 3), (0, 3), (3, 3)]
    assert_same(models)
    assert models[0][0].bias.abs().max() < 10

    with durable.open() as kv:  # nor do the weights that it arrived with come back in a later run
        optimizer = adamw(kv, models[2], **schedule)
        load(arrivals[2], models[2], optimizer)
        optimizer.sync()
    assert_same(models)


def test_a_newcomer_to_the_example_ends_with_the_others(durable, monkeypatch):
    """It is admitted by the outer step that the second checkpoint follows."""
    examples = ROOT / "client/examples"
    monkeypatch.syspath_prepend(examples)
    monkeypatch.setattr(sys, "argv", ["example", "--steps", "160", "--checkpoint-every", "50"])
    invited, models, join = threading.Event(), {}, gradkv.open

    def batches(kv, done, steps):
        for step in range(done + 1, steps + 1):
            if step == 70:
                invited.set()
                until(lambda: someone_waits(durable))
            yield step, torch.eye(4), torch.arange(4)

    def open_for_thread(**options):
        own = {"rank": "auto", "size": 1, "on_loss": "continue"}
        return join(**options or durable.options | own)

    monkeypatch.setattr("torch_common.batches", batches)
    monkeypatch.setattr("torch_common.new_model", lambda: nn.Linear(4, 4))
    monkeypatch.setattr("torch_common.report", lambda kv, model: models.update({kv.rank: model}))
    monkeypatch.setattr(gradkv, "open", open_for_thread)
    program = compile((examples / "torch_diloco.py").read_text(), "torch_diloco.py", "exec")

    def worker(index):
        until(lambda: index == 0 or invited.is_set())
        exec(program, names := {})
        return names["done"], names["step"]

    assert in_threads(2, worker) == [(0, 160), (100, 160)]
    assert_same([models[0], models[1]])


# ---- Checkpoints


@pytest.mark.parametrize("codecs", [INT4, {"pull_codec": "bf16"}], ids=["int4", "bf16"])
@pytest.mark.parametrize("stop", [6, 8, 11])
def test_a_checkpoint_resumes_to_the_same_bits_with_exchanges_under_way(durable, stop, codecs):
    def run():
        models = [new_model(rank) for rank in range(WORKERS)]

        def worker(kv):
            model, state = models[kv.rank], kv.restore()
            optimizer = adamw(kv, model, every=6, fragments=3, overlap=3, **codecs)
            if state:
                load(state, model, optimizer)
            else:
                train(model, optimizer, range(stop), kv.rank)
                kv.checkpoint(saved(model, optimizer), range(kv.size))
            assert (optimizer.outer_step, optimizer.local_steps) == divmod(stop, 6)
            train(model, optimizer, range(stop, 15), kv.rank)
            optimizer.sync()

        durable.run(WORKERS, worker, deterministic=True)
        return models

    assert_same(run() + run())


def test_the_count_goes_on_in_a_new_run_and_after_a_move(durable, daemon, tmp_path):
    with durable.open() as kv:
        model, optimizer = counter(kv, **STREAMING, **INT4)
        for _ in range(12):
            descend(model, optimizer)
        kv.checkpoint()
        optimizer.sync()
        assert (optimizer.outer_step, kv.keys()) == (3, ["0", "1", "2"])
    with durable.open() as kv:
        assert counter(kv, **STREAMING, **INT4)[1].outer_step == 3

    moved = Job([daemon(threads=1, data_dir=tmp_path / "moved")])
    cli("dump", "--checkpoint", "latest", tmp_path / "dump", job=durable)
    cli("load", "--job", moved.name, tmp_path / "dump", job=moved)
    with moved.open() as kv:
        kv.restore()
        assert counter(kv, **STREAMING, **INT4)[1].outer_step == 2


def test_a_job_and_a_state_as_the_release_left_them_resume(durable):
    with durable.open() as kv:
        for name in "012":
            kv.init(name, torch.zeros(1), optimizer="sgd", lr=1)
            kv.push(name, torch.full((1,), 4.0))
        kv.checkpoint()
    with durable.open() as kv:
        model, optimizer = counter(kv, every=4, lr=1)
        kv.restore()
        model.load_state_dict(dict.fromkeys("012", torch.tensor([-7.0])))
        optimizer.load_state_dict({**optimizer.inner.state_dict(), "local_steps": 3})
        kv.configure(list("012"), lr=0.5)
        descend(model, optimizer)
        assert (values(model), optimizer.outer_step) == ([-4 - 4 * 0.5] * 3, 2)


def test_the_outer_optimizer_may_be_named_in_capitals(ps):
    with ps.open() as kv:
        model, optimizer = counter(kv, every=1, momentum=0.5, optimizer="SGD")
        descend(model, optimizer)
        assert values(model) == [-1.5] * 3  # Nesterov's first step is 1 + momentum
