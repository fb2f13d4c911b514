"""Whatever condition a job is in between runs, nothing that was acknowledged is lost in silence."""

import contextlib
import errno
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from cli_support import GRADKV, cli, environment, refusal
from conftest import PATIENCE_S, Job, compile_library, free_port, until
from durable import LARGE, DurableJob, bits, filled
from mishaps import addresses, preloading

import gradkv

LENGTHS = {"w": LARGE} | {f"k{i}": 4 for i in range(6)}
IDS = range(50)
SGD = {"optimizer": "sgd", "lr": 1}

pytestmark = pytest.mark.usefixtures("in_own_folder")


@pytest.fixture
def job(daemon, tmp_path):
    return DurableJob(daemon, tmp_path / "data", 2)


def count_up(kv, steps):
    """Each step adds 1 to every value of the job."""
    kv.init(list(LENGTHS), [filled(0, length) for length in LENGTHS.values()], **SGD)
    table = kv.table("t", dim=2, init="zeros", **SGD)
    for _ in range(steps):
        kv.pushpull(list(LENGTHS), [filled(-1, length) for length in LENGTHS.values()])
        table.push(IDS, filled(-1, (len(IDS), 2)))
    table.pull(IDS)


def counts(kv, but=()):
    """The different values that the job holds."""
    arrays = [kv.pull(key) for key in LENGTHS if key not in but] + [kv.table("t").pull(IDS)]
    return np.unique(np.concatenate(arrays, axis=None)).tolist()


def count_to_3(job, checkpoint=True):
    with job.open() as kv:
        count_up(kv, 2)
        if checkpoint:
            kv.checkpoint(b"2")
        count_up(kv, 1)


def state_of(job):
    with job.observe() as kv:
        return {one.name: one.state for one in kv.jobs()}.get(job.name)


def crash(job, *which):
    job.kill(*which)
    job.start(*which)


def fail_a_run(job):
    with pytest.raises(gradkv.AbortedError), job.open() as kv:
        count_up(kv, 1)
        kv.abort()
    until(lambda: state_of(job) == "failed")


def go_back_to_an_older_directory(job, server=1, checkpoint=False):
    directory = job.root / f"rank-{server}"
    job.stop(server)
    shutil.copytree(directory, "older")
    job.start(server)
    with job.open() as kv:
        count_up(kv, 2)
        if checkpoint:
            kv.checkpoint(b"not on every server")
    job.stop(server)
    shutil.rmtree(directory)
    shutil.move("older", directory)
    job.start(server)


# ---- Observers and tools, on a job that the next run will take back

UPSETS = {
    "all servers crashed": crash,
    "the first server crashed": lambda job: crash(job, 0),
    "the last server crashed": lambda job: crash(job, 1),
    "a directory is stale": go_back_to_an_older_directory,
    "the run failed": fail_a_run,
}

WRITES = {
    "set": lambda kv: kv.set("w", filled(7)),
    "set of a new key": lambda kv: kv.set("new", filled(7, 4)),
    "init": lambda kv: kv.init("declared", filled(7, 4)),
    "table": lambda kv: kv.table("new table", dim=2),
    "configure": lambda kv: kv.configure("w", lr=7),
    "set_counts": lambda kv: kv.set_counts("w", version=7, steps=7),
    "set of rows": lambda kv: gradkv.Table(kv, "t", 2).set([1], filled(7, (1, 2))),
    "delete of rows": lambda kv: gradkv.Table(kv, "t", 2).delete([2]),
    "delete": lambda kv: kv.delete("k0"),
    "checkpoint": lambda kv: kv.checkpoint(),
}


@pytest.fixture(params=UPSETS)
def upset(request, job):
    """A job whose next run goes back to the checkpoint at 2."""
    count_to_3(job)
    UPSETS[request.param](job)
    return job


def assert_back_at_the_checkpoint(job):
    with job.open(stall_warning=PATIENCE_S / 4) as kv:
        assert kv.keys() == sorted([*LENGTHS, "t"])
        assert counts(kv) == [2]
        assert kv.restore() == b"2"


def test_an_observers_write_that_the_next_run_would_discard_is_refused(upset):
    def outcome(write):
        try:
            with upset.observe() as kv:
                write(kv)
        except gradkv.Error as error:
            names_the_remedy = type(error) is gradkv.DataError and "gradkv recover" in str(error)
            return "refused" if names_the_remedy else repr(error)
        return "accepted"

    checkpoints = upset.generations()
    outcomes = {name: outcome(write) for name, write in WRITES.items()}
    assert outcomes == dict.fromkeys(WRITES, "refused")
    assert upset.generations() == checkpoints
    assert_back_at_the_checkpoint(upset)


def test_a_tools_write_that_the_next_run_would_discard_is_refused(upset):
    np.save("w.npy", filled(7))
    for words in ("put", "new", "w.npy"), ("import", "w.npy"), ("rm", "w"):
        assert "gradkv recover" in refusal(*words, "--force", job=upset)
    assert_back_at_the_checkpoint(upset)


def test_after_an_observer_recovers_a_job_its_writes_stay(upset, caplog):
    with upset.observe() as kv:
        kv.recover()
        assert counts(kv) == [2]
        kv.set(["w", "new"], [filled(7), filled(7, 4)])
    assert upset.generations()[-1] in caplog.text
    with upset.open() as kv:
        assert counts(kv, but=["w"]) == [2]
        assert (kv.pull("w") == 7).all() and (kv.pull("new") == 7).all()


def test_after_gradkv_recover_a_tools_writes_stay(upset):
    np.save("w.npy", filled(7))
    said = cli("recover", "--job", upset.name, "--force", job=upset)
    assert upset.generations()[-1] in said.stdout + said.stderr
    cli("import", "--force", "w.npy", job=upset)
    with upset.open() as kv:
        assert counts(kv, but=["w"]) == [2]
        assert (kv.pull("w") == 7).all()


def test_a_failed_job_with_no_checkpoint_keeps_writes_and_is_not_checkpointed_unchecked(job):
    fail_a_run(job)
    with job.observe() as kv:
        kv.set("w", filled(7))
        with pytest.raises(gradkv.DataError, match="gradkv recover"):
            kv.checkpoint()
    assert job.generations() == []
    with job.open() as kv:
        assert counts(kv) == [1, 7]


def test_recover_accepts_what_a_failed_run_left_if_there_is_no_checkpoint(job):
    fail_a_run(job)
    with job.observe() as kv:
        kv.recover()
        kv.checkpoint()
    crash(job)
    assert job.run(1, counts) == [[1]]


def test_recover_refuses_what_a_worker_would(job):
    count_to_3(job, checkpoint=False)
    crash(job, 1)
    with job.observe() as kv, pytest.raises(gradkv.DataError):
        kv.recover()
    with pytest.raises(gradkv.DataError):
        job.open()


# ---- Tools that are stopped

TENSORS = [f"tensor{i}" for i in range(4)]
SETTER = f"""
import numpy as np, gradkv
gradkv.open(role="observer").set({TENSORS}, [np.full({LARGE}, 2, np.float32)] * {len(TENSORS)})
"""


@pytest.fixture
def imported(daemon):
    """A job of ones, and two daemons. twos.safetensors has the same tensors."""
    daemons = [daemon(threads=1), daemon(threads=1)]
    job = Job(daemons)
    for name, value in ("ones", 1), ("twos", 2):
        safetensors.numpy.save_file(dict.fromkeys(TENSORS, filled(value)), f"{name}.safetensors")
    cli("import", "ones.safetensors", job=job)
    return job, daemons


def bytes_on(server, job):
    with job.observe() as kv:
        parts = [part for key in kv.stats() for part in key.parts]
    return sum(4 * part.size for part in parts if part.server == server.address)


def stop_midway(tool, job, daemons, link, how=signal.SIGKILL):
    """The first server gets all of the twos, and the second only their beginning."""
    first, second = links = [link(server) for server in daemons]
    share_bytes = bytes_on(daemons[0], job)
    second.up.hold_after(100_000)
    if tool == "import":
        command, env = [GRADKV, "import", "--force", "twos.safetensors"], environment(job)
    else:
        command, env = [sys.executable, "-c", SETTER], job.environment()
    with subprocess.Popen(command, env=env | {"GRADKV_SERVERS": addresses(links)}) as process:
        try:
            until(lambda: second.up.is_held() and first.up.moved_bytes > share_bytes)
            process.send_signal(how)
            assert process.wait(PATIENCE_S) != 0
        finally:
            process.kill()
    second.close()


def tensor_values(kv):
    return np.unique(kv.pull(TENSORS)).tolist()


@pytest.mark.parametrize(
    ("tool", "how"),
    [("import", "SIGINT"), ("import", "SIGTERM"), ("import", "SIGKILL"), ("set", "SIGKILL")],
)
def test_an_interrupted_write_keeps_workers_out_until_it_is_repeated(imported, link, tool, how):
    job, daemons = imported
    stop_midway(tool, job, daemons, link, signal.Signals[how])
    for _ in range(2):
        with pytest.raises(gradkv.DataError, match="interrupted"):
            job.open().close()
    cli("import", "--force", "twos.safetensors", job=job)
    assert job.run(1, tensor_values) == [[2]]


def test_a_reader_does_not_wait_for_an_interrupted_import(imported, link):
    job, daemons = imported
    stop_midway("import", job, daemons, link)
    with job.observe(stall_warning="1000s") as kv:
        read = kv.pull(TENSORS, wait=False)
        try:
            with pytest.raises(gradkv.DataError):
                read.wait(PATIENCE_S / 2)
        finally:
            read.cancel()


def test_recover_lets_workers_in_after_an_interrupted_import(imported, link):
    job, daemons = imported
    stop_midway("import", job, daemons, link)
    cli("recover", "--job", job.name, "--force", job=job)
    assert set(job.run(1, tensor_values)[0]) <= {1, 2}


@pytest.mark.parametrize("killed", [True, False], ids=["killed", "still open"])
def test_an_observers_acknowledged_sets_stay_and_keep_no_run_out(imported, python, killed):
    job, _ = imported
    setter = python(
        f"""
        kv = gradkv.open(role="observer")
        kv.set({TENSORS}, [np.full({LARGE}, 2, np.float32)] * {len(TENSORS)})
        print("acknowledged")
        input()
        """,
        job.environment(),
    )
    assert setter.stdout.readline() == "acknowledged\n"
    if killed:
        setter.kill()
        setter.wait()
    assert job.run(1, tensor_values) == [[2]]


@pytest.mark.parametrize("arrays_sent", [0.5, 1.5, 2.5])
def test_a_killed_load_leaves_the_old_job_the_new_one_or_a_refusal(daemon, link, arrays_sent):
    def train(kv, gradient):
        kv.init("w", filled(0, 4 * LARGE), optimizer="adam")
        kv.pushpull("w", filled(gradient, 4 * LARGE))
        return contents(kv)

    def contents(kv):
        return bits(kv), [kv.pull("w", array=array).tobytes() for array in kv.stat("w").arrays]

    daemons = [daemon(threads=1), daemon(threads=1)]
    source, job = Job(daemons), Job(daemons)
    new, old = source.run(1, lambda kv: train(kv, 1)), job.run(1, lambda kv: train(kv, -2))
    cli("dump", "d", job=source)
    early = job.observe()
    held = link(daemons[1])
    held.up.hold_after(arrays_sent * bytes_on(daemons[1], job))
    words = "load", "--force", "--servers", addresses([daemons[0], held]), "d"
    with subprocess.Popen([GRADKV, *words], env=environment(job)) as load:
        try:
            until(held.up.is_held)
        finally:
            load.kill()
    held.close()
    try:
        is_whole = job.run(1, contents) in (old, new)
        assert is_whole
    except gradkv.DataError as error:
        assert "interrupted" in str(error)
        for words in ["recover", "--force"], ["dump", "again"], ["ls"]:
            assert "incomplete" in refusal(*words, job=job)
        with pytest.raises(gradkv.DataError, match="incomplete"):
            early.keys()
    early.close()
    cli("load", "--force", "d", job=job)
    is_new = job.run(1, contents) == new
    assert is_new


@pytest.mark.parametrize("server", [0, 1])
def test_a_job_that_one_server_has_lost_is_listed_as_failed(job, server):
    count_to_3(job)
    crash(job, server)
    with job.observe() as kv:
        (listed,) = kv.jobs()
    assert listed.state == "failed"
    assert "has lost its part" in listed.failure


# ---- if_exists=replace, and a launcher's restarts

ATTEMPT = """
import os, sys, numpy as np, gradkv
attempt = int(os.environ.get("GRADKV_RESTART_COUNT") or os.environ["TORCHELASTIC_RESTART_COUNT"])
launch, end = sys.argv[1], [*sys.argv[2:], "well"][attempt]
if end == "before opening":
    os._exit(1)
with gradkv.open(if_exists="replace") as kv:
    state = kv.restore()
    w = kv.init("w", np.zeros(1), optimizer="add")
    print(state and state.decode(), int(w[0]), flush=True)
    if end != "before a checkpoint":
        kv.pushpull("w", np.ones(1))
        kv.checkpoint(launch.encode())
    if end != "well":
        os._exit(1)
"""


def under_gradkv_run(job, launch, *deaths):
    flags = "-n1", "--servers", job.options["servers"], "--job", job.name
    sanitizer = [f"{k}={os.environ[k]}" for k in ("LD_PRELOAD", "ASAN_OPTIONS") if k in os.environ]
    worker = "env", *sanitizer, sys.executable, "-c", ATTEMPT, launch, *deaths
    return cli("run", *flags, "--max-restarts", len(deaths), "--", *worker).stdout.splitlines()


def as_under_torchrun(job, launch, *deaths, run_id=None, port=None):
    variables = {"RANK": 0, "WORLD_SIZE": 1, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port or free_port()}
    variables |= {"TORCHELASTIC_RUN_ID": run_id or launch, "TORCHELASTIC_MAX_RESTARTS": len(deaths)}
    lines = []
    for attempt in range(len(deaths) + 1):
        variables["TORCHELASTIC_RESTART_COUNT"] = attempt
        lines += subprocess.run(
            [sys.executable, "-c", ATTEMPT, launch, *deaths],
            env=job.environment() | {name: str(value) for name, value in variables.items()},
            stdout=subprocess.PIPE,
            text=True,
            timeout=PATIENCE_S,
            check=attempt == len(deaths),
        ).stdout.splitlines()
    return lines


@pytest.mark.parametrize("launcher", [under_gradkv_run, as_under_torchrun])
@pytest.mark.parametrize(
    ("deaths", "found"),
    [
        (["after a checkpoint"], ["None 0", "later 1"]),
        (["before opening", "after a checkpoint"], ["None 0", "later 1"]),
        (["before a checkpoint"], ["None 0", "None 0"]),
    ],
    ids=["after a checkpoint", "before opening", "before a checkpoint"],
)
def test_replace_spares_the_checkpoints_of_its_own_launch_alone(job, launcher, deaths, found):
    launcher(job, "earlier")
    assert launcher(job, "later", *deaths) == found


def test_replace_holds_for_a_new_launch_with_torchruns_default_id(job):
    port = free_port()
    for launch in "earlier", "later":
        assert as_under_torchrun(job, launch, run_id="none", port=port) == ["None 0"]


# ---- Servers that come back without what they had


@pytest.mark.parametrize("holder", [0, 1])
def test_losing_the_server_with_the_only_trained_key_is_an_error(job, holder):
    with job.open() as kv:
        kv.init([f"k{i}" for i in range(16)], [filled(0, 4) for _ in range(16)], **SGD)
        held = [k.name for k in kv.stats() if k.parts[0].server == job.daemons[holder].address]
        kv.pushpull(held[0], filled(-1, 4))
    crash(job, holder)
    for _ in range(2):
        with pytest.raises(gradkv.DataError):
            job.open().close()


@pytest.mark.parametrize("server", [0, 1])
def test_a_stale_directory_takes_the_job_back_to_a_common_checkpoint(job, server, caplog):
    count_to_3(job)
    common = job.generations()[0]
    go_back_to_an_older_directory(job, server, checkpoint=True)
    assert_back_at_the_checkpoint(job)
    assert common in caplog.text


@pytest.mark.parametrize("server", [0, 1])
def test_a_stale_directory_with_no_checkpoint_is_refused_every_time(job, server):
    count_to_3(job, checkpoint=False)
    go_back_to_an_older_directory(job, server)
    for _ in range(2):
        with pytest.raises(gradkv.DataError):
            job.open().close()
    job.run(1, lambda kv: count_up(kv, 1), if_exists="replace")
    assert job.run(1, counts) == [[1]]


@pytest.mark.parametrize("saved", [False, True], ids=["never saved", "saved and loaded"])
def test_a_job_that_all_servers_have_lost_starts_empty_with_a_warning(job, saved, caplog):
    count_to_3(job, checkpoint=False)
    if saved:
        job.stop()
        job.start()
    crash(job)
    state = state_of(job)
    with job.open() as kv:
        assert (kv.resumed, kv.keys()) == (False, [])
    assert "lost" in caplog.text
    assert state == "lost"


def test_runs_start_although_the_first_servers_clock_has_gone_back(job, tmp_path):
    count_to_3(job)
    job.kill(0)
    with preloading(compile_library("late_clock", tmp_path)):
        job.start(0)
    for count in 2, 3, 4:
        with job.open() as kv:
            assert kv.restore() == b"%d" % count
            assert counts(kv) == [count]
            count_up(kv, 1)
            kv.checkpoint(b"%d" % (count + 1))


# ---- A data directory that cannot be read

# The call, its error, and where: "" is the job's directory and all that is in it.
READ_ERRORS = [
    ("opendir", "EMFILE", ""),
    ("opendir", "EACCES", "files"),
    ("readdir", "EIO", ""),
    ("readdir", "EIO", "files"),
    ("stat", "EIO", "files"),
    ("open", "EMFILE", "files"),
    ("open", "EACCES", "files"),
    ("read", "EIO", "files"),
]


def spoil(disk, job, generation, call, error, where):
    files = job.files(generation)[0].parent
    disk.fail(call, getattr(errno, error), files if where else files.parent)


@pytest.mark.parametrize(("call", "error", "where"), READ_ERRORS)
def test_a_daemon_that_cannot_read_its_save_leaves_it_and_does_not_start(
    daemon, tmp_path, disk, call, error, where
):
    job = DurableJob(daemon, tmp_path / "data", 1)
    count_to_3(job, checkpoint=False)
    job.stop()
    save = {file: file.read_bytes() for file in job.files("saved")}
    spoil(disk, job, "saved", call, error, where)
    complaint = os.strerror(getattr(errno, error))
    with disk.mounted(), pytest.raises(gradkv.OperatingSystemError, match=complaint):
        job.start()
    assert all(file.read_bytes() == data for file, data in save.items())
    job.start()
    assert job.run(1, counts) == [[3]]


def test_a_daemon_that_cannot_list_its_data_directory_does_not_start(daemon, tmp_path, disk):
    job = DurableJob(daemon, tmp_path / "data", 1)
    count_to_3(job, checkpoint=False)
    job.stop()
    disk.fail("readdir", errno.EIO, job.root)
    with disk.mounted(), pytest.raises(gradkv.OperatingSystemError, match="Input/output error"):
        job.start()
    job.start()
    assert job.run(1, counts) == [[3]]


@pytest.mark.parametrize(("call", "error", "where"), READ_ERRORS)
def test_a_checkpoint_that_cannot_be_read_is_not_taken_for_none(
    daemon, tmp_path, disk, call, error, where
):
    with disk.mounted():
        job = DurableJob(daemon, tmp_path / "data", 1)
    count_to_3(job)
    kv = job.open()
    spoil(disk, job, job.generations()[0], call, error, where)
    try:
        with pytest.raises(gradkv.Error, match=os.strerror(getattr(errno, error))):
            kv.restore()
    finally:
        disk.mend()
        with contextlib.suppress(gradkv.Error):
            kv.close()
    assert job.run(1, lambda kv: (kv.restore(), counts(kv))) == [(b"2", [2])]


def test_a_file_system_that_cannot_sync_directories_keeps_checkpoints_and_saves(
    daemon, tmp_path, disk
):
    disk.fail("fsync-directory", errno.EINVAL, tmp_path)
    with disk.mounted():
        job = DurableJob(daemon, tmp_path / "data", 1)
        count_to_3(job)
        job.stop()
        job.start()
    assert disk.has_struck()
    with job.open() as kv:
        assert counts(kv) == [3]
        assert kv.restore() == b"2"


# ---- Readers that come at a bad time


def test_a_reader_that_was_refused_reads_once_the_job_is_in_order(job):
    count_to_3(job)
    crash(job, 1)
    with job.observe() as reader:
        with pytest.raises(gradkv.DataError, match="has lost its part"):
            reader.pull("w")
        cli("recover", "--force", job=job)
        assert counts(reader) == [2]


def test_a_reader_is_told_that_the_job_is_on_disk(job):
    count_to_3(job)
    crash(job)
    with job.observe() as reader:
        for read in reader.keys, lambda: reader.pull("w"):
            with pytest.raises(gradkv.NotFoundError, match=r"only on disk.*checkpoint=latest"):
                read()


def test_with_no_checkpoint_in_common_the_error_names_the_server(job):
    count_to_3(job, checkpoint=False)
    go_back_to_an_older_directory(job, checkpoint=True)
    with pytest.raises(gradkv.DataError, match=r"server 127\S+ has an older copy.*--data-dir"):
        job.open()
