"""This tree against the last release, which tests/release/build makes from git's history."""

import contextlib
import functools
import json
import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import hosts
import numpy as np
import pytest
import release_programs as programs
from cli_support import cli, environment
from conftest import BIN, PATIENCE_S, Job, until
from durable import DurableJob
from numpy.testing import assert_allclose, assert_equal
from release_programs import DIM, IDS, LARGE, LR

import gradkv

RELEASE = BIN.resolve().parent / "release"
RANKS = 3

if (RELEASE / "no-history").exists():
    pytest.skip((RELEASE / "no-history").read_text().strip(), allow_module_level=True)


@pytest.fixture(scope="module", autouse=True)
def built():
    assert (RELEASE / "built").exists(), f"there is no release in {RELEASE}: run make release-peer"


# ---- The release's programs


def old_daemon(**flags):
    with mock.patch.dict(os.environ, GRADKV_BIN_DIR=str(RELEASE / "bin")):
        server = gradkv.Server(**flags)
    assert Path(f"/proc/{server.pid}/exe").resolve() == RELEASE / "bin/gradkvd"
    return server


@pytest.fixture
def old_daemons():
    """As the fixture `daemon`, of the release."""
    with contextlib.ExitStack() as stack:
        yield lambda **flags: stack.enter_context(old_daemon(**flags))


old_cli = functools.partial(cli, program=RELEASE / "bin/gradkv")


@contextlib.contextmanager
def old_client(job, program, arguments=(), ranks=(None,), **options):
    """A process that runs one of release_programs.py under the release's package, as each of
    `ranks` at once. Ranks share a process where they can, since starting one takes longest."""
    orders = [
        (program.__name__, dict(arguments), job.options | options | {"rank": rank})
        for rank in ranks
    ]
    with subprocess.Popen(
        [sys.executable, programs.__file__, pickle.dumps(orders).hex()],
        env=environment(PYTHONPATH=str(RELEASE / "python")),
        stdout=subprocess.PIPE,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def outcomes(process):
    """What each of its ranks returned or raised."""
    output = process.communicate(timeout=PATIENCE_S)[0]
    assert process.returncode == 0
    return pickle.loads(output)


def returned(process):
    results = outcomes(process)
    for result in results:
        if isinstance(result, gradkv.Error):
            raise result
    return results


def old_ranks(job, program, ranks, **arguments):
    return old_client(job, program, arguments, ranks, size=RANKS, deterministic=True)


def old_run(job, program, **arguments):
    with old_ranks(job, program, range(RANKS), **arguments) as process:
        return returned(process)


def old_observer(job, program, **options):
    with old_client(job, program, role="observer", **options) as process:
        return returned(process)[0]


def new_run(job, program, **arguments):
    return job.run(RANKS, lambda kv: program(kv, **arguments), deterministic=True)


def new_contents(job):
    with job.observe() as kv:
        return programs.contents(kv)


# ---- What is expected


@pytest.fixture(scope="module")
def undisturbed():
    """By number of steps, what a job holds that the release has trained all by itself."""
    with old_daemon() as server:
        return old_run(Job([server]), programs.history, stops=(2, 4, 6))[0]


def assert_trained(results, expected, restored_step=None):
    for rank, (state, contents) in enumerate(results):
        assert state == (restored_step and b"step %d of rank %d" % (restored_step, rank))
        assert_equal(contents, expected)


def adam_by_numpy(steps):
    w, m, v = programs.initial("adam").astype(np.float64), 0, 0
    for t in range(1, steps + 1):
        g = np.mean([programs.gradient("adam", t - 1, rank) for rank in range(RANKS)], axis=0)
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        w -= (LR if t == 1 else LR / 2) * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
    return w


def table_by_numpy(steps):
    w, squares = np.zeros((2, len(IDS), DIM))
    for step in range(steps):
        g = np.zeros_like(w)
        for rank in range(RANKS):
            places, rows = programs.row_gradients(step, rank)
            np.add.at(g, places, rows / RANKS)
        squares += g**2
        w -= LR * g / (np.sqrt(squares) + 1e-10)
    return w


# ---- The release's clients, and this tree's daemons


@pytest.fixture
def durable(daemon, tmp_path):
    return DurableJob(daemon, tmp_path / "data", 2)


@pytest.fixture
def trained(durable):
    """A job after 4 steps, with a checkpoint of the second."""
    old_run(durable, programs.train, until=4, checkpoint_at=[2])
    return durable


def test_the_old_clients_are_the_releases(ps):
    with old_client(ps, programs.origin) as process:
        assert Path(returned(process)[0]).is_relative_to(RELEASE)


def test_old_ranks_train_dense_keys_and_a_table(durable, undisturbed):
    results = old_run(durable, programs.train, until=6)
    assert_trained(results, undisturbed[6])
    contents = results[0][1]
    assert_allclose(contents["adam"]["value"], adam_by_numpy(6), atol=1e-5)
    assert_allclose(contents["table"]["value"], table_by_numpy(6), atol=1e-6)


def test_old_ranks_run_every_collective(ps):
    base = np.arange(LARGE) % 64
    ragged = [np.full(rank * 40_000, rank) for rank in range(RANKS)]
    for rank, results in enumerate(old_run(ps, programs.collectives)):
        assert_allclose(results.pop("mean"), base + (2 * 1 + 3 * 2) / 6, rtol=1e-6)
        expected = {
            "sum": 3 * base + 3,
            "max": base + 2,
            "bf16": 3 * base + 3 + (base == 0) * 2**-12,  # which survives only beside 0
            "broadcast": base + 1,
            "gather": ragged if rank == 2 else None,
            "allgather": ragged,
            "allgather again": [b"rank 0", b"rank 1", b"rank 2"],
        }
        assert_equal(results, expected | ({"without rank 0": [3]} if rank else {}))


def test_old_ranks_restore_in_the_middle_of_a_run(durable, undisturbed):
    for result in old_run(durable, programs.rewind):
        assert_equal(result, (b"shared", undisturbed[2], undisturbed[6]))


@pytest.mark.parametrize("servers_crash", [False, True])
def test_old_ranks_roll_back_after_a_failed_run(durable, undisturbed, servers_crash):
    start = functools.partial(old_ranks, durable, programs.train, until=4, checkpoint_at=[1, 2])
    with start([0, 2]) as survivors, start([1], dies=True) as victim:
        for error in outcomes(survivors):
            assert isinstance(error, gradkv.LostError)
            assert "rank 1" in str(error)
        assert victim.wait(PATIENCE_S) == -signal.SIGKILL
    if servers_crash:
        durable.kill()
        durable.start()
    for rank, (found, result) in enumerate(old_run(durable, programs.resume, until=6)):
        assert_equal(found, undisturbed[2])
        assert_equal(result, (b"step 2 of rank %d" % rank, undisturbed[6]))


def test_old_ranks_go_on_without_one_and_admit_another(ps):
    options = {"size": RANKS, "on_loss": "continue", "min_workers": RANKS}
    start = functools.partial(old_client, ps, programs.elastic, **options)
    with start(ranks=[0, 2]) as survivors, start(ranks=[1]) as victim:
        assert victim.wait(PATIENCE_S) == -signal.SIGKILL
        with start({"newcomer": True}, ranks=["auto"]) as newcomer:
            names = [b"was 0", b"was 2", b"newcomer"]
            assert returned(survivors) == [(0, names, [3, 5, 8]), (1, names, [3, 5, 8])]
            assert returned(newcomer) == [(2, names, [8])]


def test_an_old_observer_reads_and_writes(trained, undisturbed):
    surveyed = old_observer(trained, programs.survey)
    assert_equal(surveyed, ([(trained.name, "idle", 3)], [""], undisturbed[4]))
    assert_equal(old_observer(trained, programs.contents, checkpoint="latest"), undisturbed[2])

    old_observer(trained, programs.edit)
    edited, before = new_contents(trained), undisturbed[4]
    assert list(edited) == ["adam", "new", "table"]
    assert_equal(edited["adam"]["value"], programs.initial("adam"))
    assert_equal(edited["adam"]["state_0"], before["adam"]["state_0"])
    assert_equal(edited["new"]["value"], [[0, 1, 2], [3, 4, 5]])
    assert_equal(edited["table"]["value"][:2], 1)
    assert_equal(edited["table"]["value"][2:], before["table"]["value"][2:])


def test_an_old_observer_reads_a_live_run_of_this_tree(durable):
    with durable.open() as kv:
        kv.init("w", np.zeros(LARGE, np.float32), optimizer="add")
        with old_client(durable, programs.watch, {"version": 2}, role="observer") as observer:

            def step():
                kv.pushpull("w", np.ones(LARGE, np.float32))
                return observer.poll() is not None

            until(step)
            values, states = returned(observer)[0]
    assert len(values) == 1
    assert values[0] > 2
    assert states == ["active"]


def test_the_old_cli_puts_lists_and_exports(trained, undisturbed, tmp_path):
    array = programs.noise((300, 1001), 4)
    np.save(tmp_path / "array.npy", array)
    old_cli("put", "extra", tmp_path / "array.npy", job=trained)
    listed = json.loads(old_cli("ls", "--json", job=trained).stdout)
    assert [key["name"] for key in listed] == ["adam", "coded", "extra", "table"]

    for steps, flags, more in (4, [], {"extra": array}), (2, ["-o", "checkpoint=latest"], {}):
        old_cli("export", *flags, tmp_path / f"{steps}.npz", job=trained)
        expected = {name: key["value"] for name, key in undisturbed[steps].items()} | more
        rows = expected.pop("table")
        stored = rows.any(axis=1)
        expected |= {"table.ids": IDS[stored], "table.rows": rows[stored]}
        with np.load(tmp_path / f"{steps}.npz") as exported:
            assert_equal(dict(exported), expected)


def test_the_old_cli_dumps_and_loads_a_job(trained, ps, undisturbed, tmp_path):
    old_cli("dump", tmp_path / "dump", job=trained)
    old_cli("load", "--job", ps.name, tmp_path / "dump", job=ps)
    assert_equal(new_contents(ps), undisturbed[4])


@pytest.mark.parametrize(("load", "run"), [(old_cli, old_run), (cli, new_run)], ids=["old", "new"])
def test_the_old_cli_dumps_a_checkpoint(trained, daemon, undisturbed, tmp_path, load, run):
    old_cli("dump", "--checkpoint", "latest", tmp_path / "dump", job=trained)
    moved = DurableJob(daemon, tmp_path / "moved", 1)
    load("load", "--job", moved.name, tmp_path / "dump", job=moved)
    assert_trained(run(moved, programs.train, until=6), undisturbed[6], restored_step=2)


# ---- The release's data directories


def test_the_releases_pytorch_job_is_resumed(durable):
    """Under on_loss=continue it kept the frozen weights too, by another name."""
    pytest.importorskip("gradkv.torch", exc_type=ImportError)  # as under a preloaded ASan
    options = {"size": 1, "on_loss": "continue"}
    with old_client(durable, programs.fine_tune, {"steps": range(2)}, [0], **options) as process:
        returned(process)
    with durable.open(**options) as kv:
        released = kv.keys()
        resumed = programs.fine_tune(kv, range(2, 4), seed=1)
        assert kv.keys() == [".names/", *released]
    for name, expected in programs.fine_tune(None, range(4), with_torch=True).items():
        assert_allclose(resumed[name], expected, rtol=1e-4, atol=1e-6, err_msg=name)


def upgrade(job, daemon, threads):
    """The same job and directories on this tree's daemons."""
    upgraded = DurableJob(daemon, job.root, len(job.daemons), threads=threads)
    upgraded.name = upgraded.options["job"] = job.name
    return upgraded


@pytest.mark.parametrize("threads", [2, 3])
def test_the_releases_save_is_loaded(old_daemons, daemon, undisturbed, tmp_path, threads):
    job = DurableJob(old_daemons, tmp_path, 2, threads=2)
    old_run(job, programs.train, until=4, checkpoint_at=[2])
    job.stop()
    assert job.files("saved")

    job = upgrade(job, daemon, threads)
    assert_equal(new_contents(job), undisturbed[4])
    for _, contents in new_run(job, programs.train, until=6, restore=False):
        for name in "adam", "table":  # a save lacks the workers' residuals, which "coded" needs
            assert_equal(contents[name], undisturbed[6][name])
    assert_trained(new_run(job, programs.train, until=6), undisturbed[6], restored_step=2)


@pytest.mark.parametrize(
    ("threads", "run"), [(2, new_run), (1, new_run), (3, old_run)], ids=["2", "1", "3, old ranks"]
)
def test_the_releases_checkpoint_is_restored_after_a_crash(
    old_daemons, daemon, undisturbed, tmp_path, threads, run
):
    job = DurableJob(old_daemons, tmp_path, 2, threads=2)
    old_run(job, programs.train, until=3, checkpoint_at=[1, 2])
    job.kill()

    job = upgrade(job, daemon, threads)
    results = run(job, programs.train, until=5, checkpoint_at=[4])
    assert results[0][0] == b"step 2 of rank 0"
    with job.observe() as kv:
        assert [one.problem for one in kv.checkpoints(verify=True)] == [""] * 3
    assert_trained(run(job, programs.train, until=6), undisturbed[6], restored_step=4)


def test_the_releases_residuals_are_sent_by_relays(old_daemons, tmp_path):
    server = old_daemons(data_dir=tmp_path / "data")
    old = Job([server])
    old_run(old, programs.hold_back)
    server.stop()

    def worker(kv):
        kv.restore()
        programs.declare_sparse(kv)
        before = kv.pull("w")
        for _ in range(4):
            kv.push("w", np.zeros(LARGE, "f"))
        return before, kv.pull("w"), kv.jobs()[0].ranks[kv.rank].group

    with hosts.Network(tmp_path) as network:
        server = network.start_server(5, data_dir=tmp_path / "data")
        job = hosts.Job(network, "ps", [[0, 1, 2]], [server], job=old.options["job"])
        results = job.run(worker)
    pushed = sum(programs.noise(LARGE, rank) for rank in range(RANKS))
    for before, after, group in results:
        assert group == 0
        assert np.count_nonzero(before) < 0.6 * LARGE
        assert_allclose(after, pushed, atol=1e-5)


@pytest.mark.parametrize("shared_memory", ["auto", "off"])
def test_deterministic_runs_give_the_releases_bits(job, undisturbed, shared_memory):
    train = functools.partial(programs.train, until=4, restore=False)
    results = job.run(RANKS, train, deterministic=True, shared_memory=shared_memory)
    assert_trained(results, undisturbed[4])


def test_the_releases_checkpoint_is_restored_in_allreduce_mode(undisturbed, tmp_path):
    job = DurableJob(None, tmp_path, 0)
    old_run(job, programs.train, until=3, checkpoint_at=[2])
    results = new_run(job, programs.train, until=6, checkpoint_at=[4])
    assert_trained(results, undisturbed[6], restored_step=2)
    assert_trained(new_run(job, programs.train, until=6), undisturbed[6], restored_step=4)


# ---- What version 2 of the protocol refuses


@pytest.mark.parametrize("first", ["old", "new"])
def test_wire_2_refuses_a_run_of_old_and_new_ranks(daemon, first):
    job = Job([daemon(threads=2)])

    def old_rank(rank):
        with old_client(job, programs.origin, ranks=[rank], size=2) as process:
            returned(process)

    def new_rank(rank):
        job.open(rank, 2).close()

    def gathering():
        with contextlib.suppress(gradkv.NotFoundError), job.observe() as kv:
            return any(one.state == "gathering" for one in kv.jobs())

    early, late = (old_rank, new_rank) if first == "old" else (new_rank, old_rank)
    with ThreadPoolExecutor(2) as pool:
        ranks = [pool.submit(early, 0)]
        until(gathering)
        ranks.append(pool.submit(late, 1))
    for rank in ranks:
        with pytest.raises(gradkv.MismatchError, match="protocol version"):
            rank.result()


@pytest.mark.parametrize("role", ["worker", "observer"])
def test_wire_2_tells_a_new_client_to_upgrade_an_old_daemon(old_daemons, role):
    job = Job([old_daemons()])
    with pytest.raises(gradkv.UnsupportedError, match="upgrade"):
        gradkv.open(**job.options, role=role).close()


def test_wire_2_names_int4_to_an_old_client_that_meets_it(ps):
    with ps.open() as kv:
        kv.init("plain", np.ones(3, "f"))
        kv.init("w", np.ones(3, "f"), optimizer="sgd", codec="int4", pull_codec="int4")
        kv.pushpull("w", np.ones(3, "f"))
    refusal = "key 'w'.*codec=int4.*upgrade"
    for role in {"role": "observer"}, {"size": 1}:
        with (
            old_client(ps, programs.read, {"key": "w"}, **role) as process,
            pytest.raises(gradkv.UnsupportedError, match=refusal),
        ):
            returned(process)
    with pytest.raises(gradkv.UnsupportedError, match=refusal):
        old_observer(ps, programs.contents)
    with old_client(ps, programs.read, {"key": "plain"}, role="observer") as process:
        assert_equal(returned(process), [[1, 1, 1]])
