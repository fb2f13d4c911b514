"""init_process_group("gradkv") against Gloo."""

import datetime
import functools
import itertools
import os
import re
import signal
from pathlib import Path

import backend_models as models
import pytest
import torch
import torch.distributed as dist
from conftest import PATIENCE_S, free_address, until
from hosts import LOOPBACK, Network, Processes, forks
from launch import torchrun
from torch.distributed import ReduceOp
from torch.testing import assert_close

import gradkv.torch

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64, torch.bool]
OPS = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
BIT_OPS = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
SHAPES = [(), (0,), (5, 3), (7, 4_001)]


@pytest.fixture(params=["allreduce", "hybrid"])
def mode(request, daemon, monkeypatch):
    if request.param == "hybrid":
        monkeypatch.setenv("GRADKV_SERVERS", daemon().address)
    return request.param


@pytest.fixture
def world(tmp_path):
    """world(size, program) starts program(rank) in a process for each rank of a new group."""
    stores = (tmp_path / f"store-{n}" for n in itertools.count())

    def start(size, program, timeout_s=PATIENCE_S, **options):
        store = next(stores).as_uri()

        def one_rank(rank):
            torch.set_num_threads(1)
            timeout = datetime.timedelta(seconds=timeout_s)
            dist.init_process_group("gradkv", store, timeout, size, rank, **options)
            return program(rank)

        return Processes([LOOPBACK] * size, one_rank)

    return start


def run(world, size, program, **options):
    with world(size, program, **options) as ranks:
        return ranks.results()


def values(shape, dtype, *seed, strided=False):
    """Small whole numbers, so that every order of reducing them gives the same."""
    generator = torch.Generator().manual_seed(hash(seed) % 2**31)
    whole = torch.randint(0 if dtype == torch.bool else -1, 4, shape, generator=generator)
    whole = (whole % 2 if dtype == torch.bool else whole).to(dtype)
    return torch.stack([whole, whole], -1)[..., 0] if strided else whole


def finish(work):
    if work is not None:
        work.wait()


# ---- Each collective, which returns this rank's outputs


def all_reduce(make, rank, size, op, **how):
    finish(dist.all_reduce(tensor := make(rank), op, **how))
    return tensor


def all_reduce_coalesced(make, rank, size, op, **how):
    finish(dist.all_reduce_coalesced(tensors := [make(rank), make(rank + 9)], op, **how))
    return tensors


def reduce(make, rank, size, op, **how):
    finish(dist.reduce(tensor := make(rank), 1, op, **how))
    return tensor if rank == 1 else None


def reduce_scatter(make, rank, size, op, **how):
    blocks = [make(size * rank + other) for other in range(size)]
    finish(dist.reduce_scatter(out := make(99), blocks, op, **how))
    return out


def reduce_scatter_tensor(make, rank, size, op, **how):
    blocks = torch.cat([torch.atleast_1d(make(size * rank + other)) for other in range(size)])
    finish(dist.reduce_scatter_tensor(out := torch.atleast_1d(make(99)), blocks, op, **how))
    return out


def broadcast(make, rank, size, **how):
    finish(dist.broadcast(tensor := make(rank), size - 1, **how))
    return tensor


def all_gather(make, rank, size, **how):
    finish(dist.all_gather(outs := [make(99) for _ in range(size)], make(rank), **how))
    return outs


def all_gather_coalesced(make, rank, size, **how):
    outs = [[make(99), make(98)] for _ in range(size)]
    finish(dist.all_gather_coalesced(outs, [make(rank), make(rank + 9)], **how))
    return outs


def all_gather_into_tensor(make, rank, size, **how):
    own = torch.atleast_1d(make(rank))
    finish(dist.all_gather_into_tensor(out := torch.cat([own] * size), own, **how))
    return out


def gather(make, rank, size, **how):
    outs = [make(99) for _ in range(size)] if rank == 1 else None
    finish(dist.gather(make(rank), outs, 1, **how))
    return outs


def scatter(make, rank, size, **how):
    parts = [make(other) for other in range(size)] if rank == 1 else None
    finish(dist.scatter(out := make(99), parts, 1, **how))
    return out


def all_to_all_single(make, rank, size, **how):
    """Rank a sends rank b a piece a + b times, so one transfer is empty."""
    counts = [rank + other for other in range(size)]
    given = torch.stack([make(100 * rank + index) for index in range(sum(counts))])
    finish(dist.all_to_all_single(out := torch.zeros_like(given), given, counts, counts, **how))
    finish(dist.all_to_all_single(even := given[:size].clone(), given[:size], **how))
    return out, even


def send_and_recv(make, rank, size, group, async_op):
    outs = make(99), make(98)
    works = [dist.isend(make(rank + tag), (rank + 1) % size, group, tag) for tag in (0, 1)]
    works += [dist.irecv(outs[tag], (rank - 1) % size, group, tag) for tag in (1, 0)]
    for work in works:
        work.wait()
    return outs


REDUCTIONS = [all_reduce, all_reduce_coalesced, reduce, reduce_scatter, reduce_scatter_tensor]
MOVES = [broadcast, all_gather, all_gather_coalesced, all_gather_into_tensor, gather, scatter]
MOVES += [all_to_all_single, send_and_recv]


def cases():
    """Every dtype with every operation, and shapes, strides and ways of waiting in turn."""
    for dtype in FLOATS + INTEGERS:
        for op in OPS + ([ReduceOp.AVG] if dtype in FLOATS else BIT_OPS):
            yield from ((functools.partial(call, op=op), dtype) for call in REDUCTIONS)
        yield from ((call, dtype) for call in MOVES for _ in SHAPES)
    for call in all_reduce, reduce:
        yield functools.partial(call, op=ReduceOp.SUM), torch.complex64
    yield from ((call, torch.complex64) for call in (broadcast, all_gather))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_every_collective_gives_what_gloo_gives(world, mode):
    def program(rank):
        gloo = dist.new_group(backend="gloo")
        for number, (call, dtype) in enumerate(cases()):
            shape, strided, waits = SHAPES[number % 4], number % 3 == 0, number % 7 < 4
            what = f"{call} of {dtype}{shape}"
            make = functools.partial(values, shape, dtype, number)
            expected = call(make, rank, 3, group=gloo, async_op=False)
            make = functools.partial(make, strided=strided)
            got = call(make, rank, 3, group=None, async_op=not waits)
            if dtype == torch.bool:  # Gloo leaves a sum's count in the byte
                got, expected = torch.utils._pytree.tree_map_only(
                    torch.Tensor,
                    lambda one: one.contiguous().view(-1).view(torch.uint8) > 0,
                    (got, expected),
                )
            assert_close(got, expected, msg=lambda text, what=what: f"{what}: {text}")
        return dist.group.WORLD.kv.mode

    assert run(world, 3, program) == [mode] * 3


def test_what_gloo_lacks_follows_its_definition(world):
    def program(rank):
        for dtype in torch.int16, torch.float8_e4m3fn, torch.complex128:
            make = functools.partial(values, (6, 2), dtype)
            got = [*all_gather(make, rank, 3), broadcast(make, rank, 3)]
            expected = map(make, [0, 1, 2, 2])
            assert all(
                a.view(torch.uint8).equal(b.view(torch.uint8))
                for a, b in zip(got, expected, strict=True)
            )

        sizes = [0, 5_000, 3]
        outs = [torch.empty(size) for size in sizes]
        dist.all_gather(outs, torch.full([sizes[rank]], rank + 1.0))
        assert_close(outs, [torch.full([size], n + 1.0) for n, size in enumerate(sizes)])
        dist.reduce_scatter(out := torch.empty(sizes[rank]), outs)
        assert_close(out, 3 * outs[rank])

        given = [torch.full([size], 10.0 * rank + n) for n, size in enumerate(sizes)]
        dist.all_to_all(outs := [torch.empty(sizes[rank]) for _ in sizes], given)
        assert_close(outs, [torch.full([sizes[rank]], 10.0 * n + rank) for n in range(3)])

        dist.all_reduce(tensor := torch.ones(4), dist._make_nccl_premul_sum(rank + 0.5))
        assert_close(tensor, torch.full([4], 4.5))

        outs = [torch.empty(6), torch.empty(9)]
        with dist._coalescing_manager():
            for out in outs:
                dist.all_gather_into_tensor(out, torch.full([len(out) // 3], float(rank)))
        assert_close(outs, [torch.arange(3.0).repeat_interleave(n) for n in (2, 3)])

    run(world, 3, program)


def test_objects_subgroups_and_batches_of_sends(world):
    def program(rank):
        dist.all_gather_object(everyone := [None] * 3, {"rank": "x" * 9_000 * rank})
        assert everyone == [{"rank": "x" * 9_000 * other} for other in range(3)]
        dist.broadcast_object_list(told := [rank, str(rank)], src=2)
        assert told == [2, "2"]
        dist.gather_object(rank, gathered := [None] * 3 if rank == 1 else None, dst=1)
        assert gathered == ([0, 1, 2] if rank == 1 else None)
        dist.scatter_object_list(own := [None], ["a", "bb", "ccc"], src=0)
        assert own == ["abc"[rank] * (rank + 1)]
        if rank == 0:
            dist.send_object_list(["hello"], dst=2)
        elif rank == 2:
            assert dist.recv_object_list(letter := [None], src=0) == 0
            assert letter == ["hello"]

        pair, alone = dist.new_group([0, 2]), dist.new_group([1])
        dist.all_reduce(tensor := torch.tensor(rank + 1), group=alone if rank == 1 else pair)
        assert tensor == (2 if rank == 1 else 4)

        given, taken = torch.full([70_000], rank), torch.empty(70_000, dtype=torch.int64)
        ring = [
            dist.P2POp(dist.isend, given, (rank + 1) % 3),
            dist.P2POp(dist.irecv, taken, (rank - 1) % 3),
        ]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        assert (taken == (rank - 1) % 3).all()

    run(world, 3, program)


def test_a_collective_does_not_spoil_a_graph_that_saved_its_tensor(world):
    def program(rank):
        x, scale = torch.ones(3, requires_grad=True), torch.ones(3)
        loss = (x * scale).sum()
        dist.broadcast(scale, 0)
        dist.all_reduce(scale, ReduceOp.MAX)
        loss.backward()
        return x.grad.tolist()

    assert run(world, 2, program) == [[1, 1, 1]] * 2


def test_work_has_a_future_and_a_wait_that_can_run_out(world):
    go = forks.Event()

    def program(rank):
        if rank == 1:
            go.wait(PATIENCE_S)
        work = dist.all_reduce(tensor := torch.ones(8, 2)[:, 0], async_op=True)
        doubled = work.get_future().then(lambda done: 2 * done.value()[0])
        if rank == 0:
            with pytest.raises(dist.DistBackendError, match=r"has not completed after 0\.05 s"):
                work.wait(datetime.timedelta(seconds=0.05))
            assert not work.is_completed()
            assert not doubled.done()
            go.set()
        assert_close(doubled.wait(), torch.full([8], 4.0))
        assert work.is_completed()
        assert_close(tensor, torch.full([8], 2.0))

        dist.all_reduce(unwaited := torch.ones(2_000_000), async_op=True)
        dist.barrier()
        assert (unwaited == 2).all()

    run(world, 2, program)


# ---- Refusals and failures


def test_what_it_cannot_do_is_refused_by_name(world):
    refusals = {
        "recv from any rank": lambda: dist.recv(torch.ones(1)),
        "all_reduce.*torch.int16": lambda: dist.all_reduce(torch.ones(1, dtype=torch.int16)),
        "all_reduce.*sparse": lambda: dist.all_reduce(torch.ones(2).to_sparse()),
        "reduce=and .* integer": lambda: dist.all_reduce(torch.ones(1), ReduceOp.BAND),
        "reduce=mean .* float": lambda: dist.all_reduce(torch.ones(1).bool(), ReduceOp.AVG),
        "does not divide by 2": lambda: dist.all_to_all_single(torch.ones(3), torch.ones(3)),
        r"must be f32\[4\]": lambda: dist.all_gather_into_tensor(torch.ones(5), torch.ones(2)),
    }

    def program(rank):
        for message, call in refusals.items():
            with pytest.raises(dist.DistBackendError, match=message):
                call()
        with pytest.raises(dist.DistBackendError, match="pg_options cannot have job"):
            dist.new_group(pg_options={"job": "mine"})
        dist.all_reduce(tensor := torch.ones(1))
        return tensor.item()

    assert run(world, 2, program) == [2, 2]


def test_it_stays_exact_under_a_lossy_codec_and_warns(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADKV_CODEC", "int8")

    def program(rank):
        with pytest.warns(UserWarning, match=r"always exact.*codec=int8.*compress"):
            dist.init_process_group("gradkv", (tmp_path / "s").as_uri(), rank=rank, world_size=2)
        dist.all_reduce(tensor := torch.linspace(0, 1, 9_999))
        assert tensor.equal(2 * torch.linspace(0, 1, 9_999))

    with Processes([LOOPBACK] * 2, program) as ranks:
        ranks.results()


MISHAPS = {
    "dies": (lambda: os.kill(os.getpid(), signal.SIGKILL), "lost rank 1"),
    "aborts": (dist.distributed_c10d._abort_process_group, "rank 1 .* aborted the run"),
    "leaves": (dist.destroy_process_group, "rank 1 .* closed the job"),
    "is late": (lambda: until(dist.group.WORLD.kv.health), r"stall_timeout.* rank 1 "),
    "differs": (lambda: dist.broadcast(torch.ones(4), 0), "broadcast of"),
}


@pytest.mark.parametrize("mishap", MISHAPS)
def test_a_ranks_mishap_reaches_the_others_backward_pass(world, mishap):
    happen, message = MISHAPS[mishap]
    all_have_a_model = forks.Barrier(3)

    def program(rank):
        model = models.ddp(models.new_model())
        all_have_a_model.wait(PATIENCE_S)
        if rank == 1:
            return happen()
        with pytest.raises(RuntimeError, match=message):
            models.train(model, range(1), rank)
        with pytest.raises(dist.DistBackendError):
            dist.barrier()
        return "told"

    with world(3, program, pg_options={"stall_timeout": 2}) as ranks:
        assert ranks.results(but=1) == ["told"] * 2


def test_a_groups_timeout_ends_a_wait(world):
    def program(rank):
        dist.barrier()
        group = dist.new_group(timeout=datetime.timedelta(seconds=1))
        if rank == 0:
            with pytest.raises(dist.DistBackendError, match=r"after 1 s .* rank 1 "):
                dist.recv(torch.ones(1), 1, group)
        dist.barrier()

    run(world, 2, program)


def test_groups_may_end_in_any_order_or_not_at_all(world):
    def program(rank):
        groups = [dist.new_group(), dist.new_group()]
        dist.destroy_process_group(groups[rank])
        dist.all_reduce(tensor := torch.ones(3_000_000))
        if rank == 0:
            dist.destroy_process_group()
        return tensor.sum().item()

    with world(2, program) as ranks:
        assert ranks.results() == [6_000_000] * 2
        assert ranks.statuses() == [0, 0]


# ---- Hosts


def test_ranks_on_several_hosts_need_a_key_and_then_share_their_links(tmp_path):
    def program(network, rank):
        # As under Debian's /etc/hosts, rank 0's host has the store on loopback.
        master = "127.0.1.1" if rank < 2 else network.hosts[0].address
        store = dist.TCPStore(master, 29_500, 4, rank == 0)
        with pytest.raises(dist.DistBackendError, match=r"GRADKV_KEY_FILE.*GRADKV_INSECURE=true"):
            dist.init_process_group("gradkv", store=store, rank=rank, world_size=4)
        os.environ["GRADKV_KEY_FILE"] = str(network.key_file)
        dist.init_process_group("gradkv", store=store, rank=rank, world_size=4)
        far = dist.new_group([1, 2, 3])

        tensor = torch.ones(1_000_000)
        dist.barrier()
        before = network.hosts[0].link_bytes()[0]
        dist.barrier()
        dist.all_reduce(tensor)
        dist.barrier()
        sent = network.hosts[0].link_bytes()[0] - before
        dist.barrier()
        dist.all_reduce(tensor, group=far) if rank else None
        dist.barrier()
        return tensor[0].item(), round(sent / tensor.nbytes)

    with Network(tmp_path) as network:
        hosts = [network.hosts[rank // 2] for rank in range(4)]
        with Processes(hosts, functools.partial(program, network)) as ranks:
            assert ranks.results() == [(4, 1), (12, 1), (12, 1), (12, 1)]


# ---- Models


def test_models_train_as_on_gloo_under_torchrun(mode, tmp_path):
    output = torchrun(4, Path(models.__file__), tmp_path)
    assert re.findall(r"the same in (\w+) mode", output) == [mode] * 4


def spawned(rank, folder, mode):
    assert models.compare_backends(folder, rank=rank, world_size=4) == mode


def test_models_train_as_on_gloo_when_no_variable_tells_the_rank(mode, tmp_path):
    torch.multiprocessing.start_processes(spawned, (tmp_path, mode), 4, start_method="fork")


def test_compress_shrinks_gradients_and_nothing_else(world):
    def outcome(style, rank, codec):
        model = style(models.new_model())
        if codec:
            gradkv.torch.compress(model, codec=codec)
        models.train(model, range(2), rank)
        groups = list(dist.distributed_c10d._world.pg_map)
        dist.barrier()
        before = sum(group.kv.bytes_sent for group in groups)
        models.train(model, range(2, 6), rank)
        dist.barrier()
        sent = torch.tensor(sum(group.kv.bytes_sent for group in groups) - before)
        dist.all_reduce(sent)
        return torch.cat([p.flatten() for p in models.weights(model)]), sent.item()

    def program(rank):
        start = torch.cat([p.flatten() for p in models.weights(models.new_model())])
        # FSDP2 also gathers its parameters, which stay exact.
        shares = {models.ddp: 0.3, models.sharded: 0.75, models.replicated_and_sharded: 0.65}
        for style, share in shares.items():
            (exact, all_bytes), (lossy, fewer) = (outcome(style, rank, c) for c in (None, "int8"))
            assert 0 < (lossy - exact).norm() < 0.02 * (exact - start).norm(), style
            assert fewer < share * all_bytes, style

        with pytest.raises(gradkv.InvalidError, match="Sequential is neither"):
            gradkv.torch.compress(models.new_model(), codec="int8")
        with pytest.raises(gradkv.InvalidError, match="int7"):
            gradkv.torch.compress(models.ddp(models.new_model()), codec="int7")

    run(world, 4, program)


# ---- What scripts and frameworks count on


def test_a_barrier_keeps_to_its_own_timeout(world):
    go = forks.Event()

    def program(rank):
        if rank == 1:
            assert go.wait(PATIENCE_S)
            return dist.barrier(timeout=datetime.timedelta(seconds=PATIENCE_S))
        with pytest.raises(dist.DistBackendError, match=r"has not completed after 0\.05 s"):
            dist.barrier(timeout=datetime.timedelta(seconds=0.05))
        return go.set()

    run(world, 2, program)


def test_a_group_lasts_through_the_programs_threads_and_exit_functions(python, tmp_path):
    source = """
        import atexit, torch, gradkv.torch
        def total():
            torch.distributed.all_reduce(tensor := torch.ones(1))
            print(int(tensor))
        torch.distributed.init_process_group("gradkv", {!r}, rank={}, world_size=2)
        atexit.register(total)
        threading.Thread(target=lambda: (threading.main_thread().join(), total())).start()
    """
    ranks = [python(source.format((tmp_path / "store").as_uri(), rank)) for rank in range(2)]
    assert [rank.communicate(timeout=PATIENCE_S)[0] for rank in ranks] == ["2\n2\n"] * 2


def crash_or_idle(rank, store, tidy):
    dist.init_process_group("gradkv", store, rank=rank, world_size=2)
    dist.barrier()
    try:
        if rank == 1:
            raise ValueError("a bad batch")
        signal.pause()
    finally:
        if tidy:
            dist.destroy_process_group()


@pytest.mark.parametrize("tidy", [False, True])
def test_a_spawned_ranks_crash_ends_the_job_while_the_others_are_busy(tmp_path, tidy):
    arguments = (tmp_path / "store").as_uri(), tidy
    job = torch.multiprocessing.start_processes(crash_or_idle, arguments, 2, False, True, "fork")
    try:
        with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="a bad batch"):
            job.join(PATIENCE_S)
    finally:
        for process in job.processes:
            process.kill()


def test_an_average_of_integers_rounds_toward_zero(world):
    def program(rank):
        def make(seed):
            return torch.tensor([3 * seed, -3 * seed])

        def halved(*seeds):
            return sum(map(make, seeds)).div(2, rounding_mode="trunc")

        how = {"op": ReduceOp.AVG, "async_op": True}
        with torch.inference_mode():
            assert all_reduce(make, rank, 2, **how).tolist() == [1, -1]
        assert_close(all_reduce_coalesced(make, rank, 2, **how), [halved(0, 1), halved(9, 10)])
        for call in reduce_scatter, reduce_scatter_tensor:
            assert_close(call(make, rank, 2, **how), halved(rank, rank + 2))
        dist.reduce(tensor := make(rank + 1), 1, ReduceOp.AVG)
        assert_close(tensor, halved(1, 2) if rank == 1 else make(1))

    run(world, 2, program)


def test_allreduce_mode_in_capitals_needs_no_servers(world, monkeypatch):
    monkeypatch.setenv("GRADKV_SERVERS", free_address())
    monkeypatch.setenv("GRADKV_MODE", "ALLREDUCE")

    def program(rank):
        dist.all_reduce(total := torch.tensor(rank + 1))
        return total.item()

    assert run(world, 2, program) == [3, 3]


def test_the_settings_of_a_replicated_job_are_not_the_groups(world, mode, monkeypatch):
    monkeypatch.setenv("GRADKV_JOB", "tables")
    monkeypatch.setenv("GRADKV_REPLICAS", "2")
    monkeypatch.setenv("GRADKV_SLOTS", "8")

    def program(rank):
        gradkv.torch.compress(models.ddp(models.new_model()), codec="int8")
        dist.all_reduce(total := torch.tensor(rank + 1), group=dist.new_group([0, 1]))
        return total.item()

    assert run(world, 2, program) == [3, 3]
