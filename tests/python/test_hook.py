"""ddp_hook against Gloo, which ranks it averages over, and codecs on PyTorch's gradients."""

import gc
import logging
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from hosts import LOOPBACK, Processes
from launch import torchrun
from mishaps import addresses
from torch import nn
from torch.testing import assert_close

import gradkv
import gradkv.torch

HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Subclass(nn.parallel.DistributedDataParallel):
    pass


def spawned_rank(rank, folder, servers):
    """One of four, with no launcher's variables. Its gradient is its rank."""
    dist.init_process_group("gloo", f"file://{folder}/meet", rank=rank, world_size=4)
    pair = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
    warnings = []
    logging.getLogger("gradkv").addFilter(lambda record: warnings.append(record.getMessage()))

    def mean(kv, group, frozen=False, **given):
        model = Subclass(nn.Linear(1, 1, bias=False), process_group=group)
        state = gradkv.torch.HookState(kv, **given) if given else kv
        model.register_comm_hook(state, gradkv.torch.ddp_hook)
        if frozen:
            gc.freeze()
        try:
            for _ in range(3):
                model.zero_grad()
                model(torch.tensor([[float(rank)]])).backward()
        except gradkv.MismatchError as error:
            assert 'init_process_group("gradkv")' in str(error)
            return "refused"
        return model.module.weight.grad.item()

    def store(job, rank, size):
        return gradkv.open(servers, job=f"{folder.name}-{job}", rank=rank, size=size)

    with (
        gradkv.open() as alone,
        store("world", 3 - rank, 4) as world,
        store(f"pair{rank // 2}", rank % 2, 2) as paired,
        store(f"across{rank % 2}", rank // 2, 2) as across,
    ):
        seen = {
            "alone": mean(alone, None),
            "world": mean(world, None),
            "world for a pair": mean(world, pair),
            "a pair for the world": mean(paired, None),
            "pair": mean(paired, pair),
            "named pair": mean(paired, pair, process_group=pair),
            "across": mean(across, pair),
            "named across": mean(across, pair, process_group=pair),
            "quiet": not warnings,
            "frozen": mean(world, None, frozen=True),
        }
        gradkv.torch.Optimizer(alone, nn.Linear(1, 1), lr=1)
    return seen, warnings


def test_the_hook_averages_over_the_models_group_or_refuses(servers, tmp_path):
    with Processes([LOOPBACK] * 4, lambda rank: spawned_rank(rank, tmp_path, servers)) as ranks:
        outcomes = ranks.results()
    refusals = "alone", "world for a pair", "a pair for the world", "across", "named across"
    for rank, (seen, warnings) in enumerate(outcomes):
        assert seen == {
            **dict.fromkeys(refusals, "refused"),
            **dict.fromkeys(["world", "frozen"], 1.5),
            **dict.fromkeys(["pair", "named pair"], 0.5 if rank < 2 else 2.5),
            "quiet": True,
        }
        assert "process_group=model.process_group" in warnings[0]
        assert "trains alone" in warnings[-1]


def hooked(state, gradients):
    bucket = SimpleNamespace(
        buffer=lambda: gradients, parameters=list, index=lambda: 0, is_last=lambda: True
    )
    return gradkv.torch.ddp_hook(state, bucket).wait()


def test_the_hook_takes_the_stores_codec_for_results(ps):
    with ps.open(pull_codec="topk", pull_ratio=0.25) as kv:
        mean = hooked(kv, torch.arange(1.0, 101))
    assert mean.tolist() == [0] * 75 + list(range(76, 101))


def through(codec, x):
    """What docs/dev/formats.md says that f32 values arrive as, with no residual."""
    blocks, chunks = x.view(-1, 256), x.view(-1, 4096)
    if codec == "int8":
        scale = blocks.abs().amax(1, keepdim=True) / 127
        return ((blocks / scale).round() * scale).flatten()
    if codec == "2bit":
        return 0.5 * x.sign() * (x.abs() >= 0.5)
    if codec == "1bit":
        return (torch.where(blocks < 0, -1, 1) * blocks.abs().mean(1, keepdim=True)).flatten()
    if codec == "topk":
        kept = chunks.abs().argsort(dim=1, descending=True, stable=True)[:, :41]
        return torch.zeros_like(chunks).scatter(1, kept, chunks.gather(1, kept)).flatten()
    return x


# Of a 16-bit tensor's bytes
SHARES = {"fp16": 1, "bf16": 1, "int8": 0.51, "2bit": 0.126, "1bit": 0.071, "topk": 0.031}


@pytest.mark.parametrize("dtype", HALVES.values(), ids=HALVES)
def test_every_codec_compresses_16_bit_buckets(job, dtype):
    def gradients(rank):
        return torch.randn(1 << 17, generator=torch.Generator().manual_seed(rank)).to(dtype)

    def worker(kv):
        def exchange(**options):
            kv.barrier()
            before = kv.bytes_sent + kv.bytes_received
            kv.barrier()
            mean = hooked(gradkv.torch.HookState(kv, str(options), **options), gradients(kv.rank))
            kv.barrier()
            return mean, kv.bytes_sent + kv.bytes_received - before

        exact, plain_bytes = exchange()
        for codec, share in SHARES.items():
            pushed = sum(through(codec, gradients(rank).float()) for rank in range(2)) / 2
            # An element that lies between two of int8's steps may take either.
            close = {"atol": 0.04, "rtol": 0.01} if codec == "int8" else {}
            mean, _ = exchange(codec=codec)
            assert_close(mean, pushed.to(dtype), **close)
            assert torch.equal(mean, exact) == (codec in HALVES)
            mean, moved_bytes = exchange(codec=codec, pull_codec=codec)
            assert_close(mean, through(codec, pushed).to(dtype), **close)
            assert share - 0.01 < moved_bytes / plain_bytes < share + 0.02

    job.run(2, worker, host_reduce="off")


# What the other cast would round, flush to zero or refuse
DELICATE = {"bf16": [1e-20, 3e-7, 1e6], "fp16": [1 + 2**-10, 0.3333, 2047]}


@pytest.mark.parametrize(("own", "other"), [("bf16", "fp16"), ("fp16", "bf16")])
def test_a_cast_that_would_save_nothing_costs_nothing(ps, own, other):
    values = torch.tensor(DELICATE[own], dtype=HALVES[own])
    for resumed in False, True:
        with ps.open(codec=other, pull_codec=other) as kv:
            assert torch.equal(hooked(kv, values[:2].clone()), values[:2])
            model = nn.ParameterList([torch.zeros_like(values), torch.zeros(1)])
            optimizer = gradkv.torch.Optimizer(kv, model, lr=1)
            model[0].grad = -values
            optimizer.step()
            assert torch.equal(model[0], values * (1 + resumed))
            assert [kv.stat(key).options["codec"] for key in "01"] == [own, other]


def test_the_optimizer_resumes_keys_that_have_the_other_cast(ps):
    with ps.open(codec="fp16") as kv:
        kv.init("0", torch.ones(3, dtype=torch.bfloat16), optimizer="sgd", lr=1)
    with ps.open(codec="fp16") as kv:
        model = nn.ParameterList([torch.zeros(3, dtype=torch.bfloat16)])
        gradkv.torch.Optimizer(kv, model, lr=1)
    assert model[0].tolist() == [1] * 3


def stepper(kind, kv, model):
    if kind == "ddp_hook":
        return lambda: hooked(kv, model[0].grad)
    if kind == "Optimizer":
        return gradkv.torch.Optimizer(kv, model, lr=1).step
    return gradkv.torch.DiLoCo(kv, model, torch.optim.SGD(model.parameters(), lr=1), every=1).step


@pytest.mark.parametrize("kind", ["ddp_hook", "Optimizer", "DiLoCo"])
@pytest.mark.parametrize("dtype", [*HALVES.values(), torch.float64], ids=str)
def test_the_stores_codec_compresses_or_warns(ps, kind, dtype, caplog):
    model = nn.ParameterList([torch.zeros(100_000, dtype=dtype)])
    model[0].grad = torch.ones_like(model[0])
    with ps.open(codec="1bit") as kv:
        step = stepper(kind, kv, model)
        step()
        before = kv.bytes_sent
        step()
        compressed = kv.bytes_sent - before < 20_000
    assert compressed == (dtype != torch.float64)
    assert caplog.text.count(f"{kind} sends torch.float64 uncompressed") == (not compressed)


@pytest.mark.parametrize(
    ("options", "scale", "warns"),
    [
        ({"codec": "2bit"}, 65536, True),
        ({"pull_codec": "2bit", "threshold": 1000, "pull_threshold": 0.5}, 65536, True),
        ({"codec": "2bit", "threshold": 0.002}, 1, False),
        ({"codec": "2bit", "threshold": 100}, 65536, False),
        ({"codec": "1bit"}, 65536, False),
    ],
)
def test_2bit_under_a_loss_scaler_is_warned_of_once(ps, caplog, options, scale, warns):
    scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    with ps.open(**options) as kv:
        for factor in torch.inf, 1e-3, 1e-3, 1e-3:
            hooked(kv, scaler.scale(torch.linspace(-2, 2, 1000) * factor))
    assert caplog.text.count("loss scaler") == warns


def test_ddp_hook_matches_gloo_and_reports_a_killed_rank(servers):
    script = Path(__file__).with_name("ddp_worker.py")
    output = torchrun(2, script, addresses(servers), status=1)
    assert (output.count("compared ps"), output.count("compared allreduce")) == (2, 2), output
    assert output.count("bf16 gradients True") == 2, output
    assert re.search(r"backward raised .*rank 1", output), output
