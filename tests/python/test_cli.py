"""The `gradkv` program on real daemons, with live workers."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import termios

import numpy as np
import pytest
import safetensors.numpy
from cli_support import (
    GRADKV,
    Terminal,
    cli,
    cli_json,
    commands,
    environment,
    fill,
    refusal,
    strict_json,
)
from conftest import PATIENCE_S, Job, free_address, in_threads, until, while_repeating
from mishaps import frozen

import gradkv


def ones(*shape):
    return np.ones(shape, "f4")


def names(job, *words):
    return [row["name"] for row in cli_json("ls", *words, job=job)]


@contextlib.contextmanager
def stuck_run(job, size=4, sleeper=2):
    """All ranks but one wait in a round of 'fc1.weight'. Gives their requests."""
    ranks = in_threads(size, lambda rank: job.open(rank, size))
    try:
        for kv in ranks:
            kv.init("fc1.weight", ones(3))
        awake = [kv for kv in ranks if kv.rank != sleeper]
        requests = [kv.pushpull("fc1.weight", ones(3), wait=False) for kv in awake]
        until(
            lambda: [w["missing"] for w in cli_json("status", job=job)[0]["waits"]] == [[sleeper]]
        )
        yield requests
    finally:
        for kv in ranks:
            with contextlib.suppress(gradkv.Error):
                kv.abort("the test is over")
            with contextlib.suppress(gradkv.Error):
                kv.close()


def test_every_command_has_help_and_a_version():
    assert {"jobs", "ls", "export", "keygen"} <= set(commands())
    for command in commands():
        text = cli(command, "--help").stdout
        assert f"usage: gradkv {command}" in text
        assert "--servers" in text
        assert cli(command, "--version").stdout == f"gradkv {gradkv.__version__}\n"
    assert "stall_timeout" in cli("help", "options").stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("exprot", "did you mean 'export'?"),
        ("ls --jsno", "did you mean '--json'?"),
        ("ls --sort sise", "did you mean 'size'?"),
        ("ls -o timout=1", "did you mean 'timeout'?"),
        ("ls -o learning_rate=1", "unknown option 'learning_rate'\n"),
        ("ls --key-file k", "write -o key_file=VALUE"),
        ("ls --keys k", "unknown flag '--keys'\n"),
        ("ls -o timeout=soon", "expected a time"),
        ("ls --job", "--job needs a value"),
        ("ls a b", "put a pattern in quotes"),
        ("put w", "expected KEY FILE"),
        ("drop", "expected JOB"),
        ("drop a --job b", "Name one job"),
        ("evict two", "expected a whole number"),
        ("export model.pt", "must end in .safetensors, .npz or .npy"),
        ("keygen #x", "must be one word"),
    ],
)
def test_wrong_usage_exits_with_2(words, message):
    assert message in refusal(*words.split(), status=2, env={"GRADKV_SERVERS": free_address()})


def test_a_command_says_if_it_sees_only_part_of_a_job(ps, servers):
    ps.run(1, lambda kv: kv.init("w", ones(3)))
    assert cli("status", job=ps).stderr == ""
    for words, status in ((["status"], 0), (["jobs"], 0), (["drop", ps.name], 1)):
        said = cli(*words, "--servers", servers[0], job=ps, status=status).stderr
        assert "but you list it as 1 of 1" in said


def test_an_absent_server_is_named():
    address = free_address()
    assert address in refusal("jobs", "--servers", address, "-o", "connect_timeout=200ms")


def test_the_only_job_needs_no_name(daemon):
    server = daemon()
    at = ("--servers", server)
    assert cli_json("jobs", *at) == []
    assert "there is no job" in refusal("ls", *at)

    first, second = Job([server]), Job([server])
    fill(first, {"w": ones(2, 3)})
    (row,) = cli_json(*at, "ls")
    assert [row[field] for field in ("name", "dtype", "shape", "bytes")] == ["w", "f32", [2, 3], 24]

    fill(second, {"w": ones(1)})
    assert f"'{first.name}'" in refusal("ls", *at, status=2)
    assert f"'{first.name}'" in refusal("ls", *at, "--job", "absent")
    jobs = {job["name"]: (job["state"], job["keys"], job["bytes"]) for job in cli_json("jobs", *at)}
    assert jobs == {first.name: ("idle", 1, 24), second.name: ("idle", 1, 4)}
    assert "f32[2,3] and f32[1]" in cli("diff", first.name, second.name, *at, status=1).stdout


def test_ls_matches_and_sorts(ps):
    fill(ps, {"fc10": ones(512, 3), "fc2": ones(1), "é[0]": ones(9)})
    with ps.open() as kv:
        for _ in range(3):
            request = kv.pushpull("fc2", ones(1), wait=False)
            request.wait()
    assert names(ps) == ["fc2", "fc10", "é[0]"]
    assert names(ps, "fc*", "-r") == ["fc10", "fc2"]
    assert names(ps, "é[0]") == ["é[0]"]
    assert names(ps, "none*") == []
    assert names(ps, "--sort", "size") == ["fc10", "é[0]", "fc2"]
    newest = cli_json("ls", "--sort=version", job=ps)[0]
    assert (newest["name"], newest["version"]) == ("fc2", request.version)
    lines = cli("ls", job=ps).stdout.splitlines()
    assert lines[2].split()[:5] == ["fc10", "f32", "512x3", "6", "KiB"]
    assert len({len(line) for line in lines[:-1]}) == 1
    assert "did you mean 'fc10'?" in refusal("stat", "fc01", job=ps)


def test_names_stay_text(ps):
    name, ps.options["job"] = 'k\x1b[2J\n"', 'a "job"\\\n\x1b[2J'
    fill(ps, {name: ones(1)})
    assert names(ps, "--job", ps.options["job"]) == [name]
    assert cli_json("get", name, job=ps)["name"] == name
    for words in (["ls"], ["jobs"], ["status"], ["top", "-n1"], ["stat", name], ["rm", "-f", name]):
        text = cli(*words, job=ps).stdout
        assert "\x1b" not in text
        assert "\\x1b[2J" in text


def test_get_abridges_on_a_terminal(ps):
    fill(ps, {"w": np.arange(2_000_000, dtype="i4").reshape(2000, 1000)})
    with Terminal("get", "w[::-1]", job=ps) as terminal:
        assert terminal.wait() == 0
        lines = terminal.text().splitlines()
    assert len(lines) == 7
    assert lines[0] == "[[1999000, 1999001, 1999002, ..., 1999997, 1999998, 1999999],"
    assert lines[6] == " [      0,       1,       2, ...,     997,     998,     999]]"


def test_status_names_the_sleeping_rank_and_the_key(ps):
    with stuck_run(ps):
        text, (job,) = cli("status", job=ps).stdout, cli_json("status", job=ps)
    assert re.search(rf"waiting .* on 'fc1.weight'.*rank 2 \(.*pid {os.getpid()}\)", text)
    assert (job["state"], job["waits"][0]["key"]) == ("running", "fc1.weight")
    assert [rank["pid"] for rank in job["ranks"]] == [os.getpid()] * 4
    assert {rank["host"] for rank in job["ranks"]} == {socket.gethostname()}
    assert [rank["last_push_s"] is None for rank in job["ranks"]] == [False, False, True, False]


@pytest.mark.parametrize("words", [["evict", 2], ["abort"]])
def test_an_operator_ends_a_stuck_run(ps, words):
    with stuck_run(ps) as requests:
        assert "give --force" in refusal(*words, job=ps)
        assert "has no rank 4" in refusal("evict", 4, "--force", job=ps)
        assert cli_json("status", job=ps)[0]["state"] == "running"
        cli(*words, "--force", "--reason", "bad cable", job=ps)
        for request in requests:
            with pytest.raises(gradkv.Error, match="bad cable"):
                request.wait(PATIENCE_S)
    assert re.search("the last run failed: .*bad cable", cli("status", job=ps).stdout)
    assert "no live run" in refusal(*words, "--force", job=ps)


def test_changes_wait_for_the_end_of_a_run_and_need_force(ps, tmp_path):
    np.save(path := tmp_path / "w.npy", 2 * ones(3))
    fill(ps, {"w": ones(3), "a1": ones(1), "a2": ones(1)})
    changes = (["put", "w", path], ["import", path], ["rm", "w"], ["drop", ps.name])
    with ps.open():
        for words in changes:
            assert "has a live run" in refusal(*words, "--force", job=ps)
    for words in changes:
        assert "give --force" in refusal(*words, job=ps)
    assert "no key 'absent'" in refusal("rm", "-f", "w", "absent", job=ps)
    assert cli_json("get", "w", job=ps)["values"] == [1, 1, 1]

    cli("put", "-f", "w", path, job=ps)
    assert cli_json("get", "w", job=ps)["values"] == [2, 2, 2]
    assert "removed 2 keys" in cli("rm", "-f", "--glob", "a*", "a1", job=ps).stdout
    assert names(ps) == ["w"]
    cli("drop", "-f", ps.name, job=ps)
    assert ps.name not in [job["name"] for job in cli_json("jobs", job=ps)]


@pytest.mark.parametrize(("answer", "left"), [("y\n", []), ("\n", ["w"]), ("\x04", ["w"])])
def test_a_terminal_is_asked(ps, answer, left):
    fill(ps, {"w": ones(3)})
    with Terminal("rm", "w", job=ps) as terminal:
        terminal.await_text(f"Really remove key 'w' (12 B) from job '{ps.name}'? [y/N]")
        terminal.type(answer)
        assert terminal.wait() == len(left)
    assert names(ps) == left


def test_workers_train_on_from_an_import(ps, tmp_path):
    np.savez(path := tmp_path / "start.npz", w=5 * ones(2, 2))
    cli("import", path, "-o", "optimizer=sgd", "-o", "lr=0.5", job=ps)
    assert "optimizer=sgd" in cli_json("stat", "w", job=ps)["options"]
    with ps.open() as kv:
        assert (kv.init("w", ones(2, 2), optimizer="sgd", lr=0.5) == 5).all()
        assert (kv.pushpull("w", ones(2, 2)) == 4.5).all()


def test_an_export_of_a_live_job_is_one_cut(ps, tmp_path):
    keys = ["a", "b", "c"]

    def step():
        kv.pushpull(keys, [ones(300_000) for _ in keys])

    def export():
        steps = set()
        while len(steps) < 5:
            cli("export", path := tmp_path / "cut.safetensors", job=ps)
            (value,) = np.unique(list(safetensors.numpy.load_file(path).values()))
            steps.add(value)
        samples = cli("top", "--json", "-n", 2, "-d", "200ms", job=ps).stdout.splitlines()
        (first,), (second,) = map(strict_json, samples)
        assert first["rounds_per_s"] is None
        assert (second["rounds_per_s"] > 0) == (second["rounds"] > first["rounds"])

    with ps.open(optimizer="add") as kv:
        kv.init(keys, [ones(300_000) for _ in keys])
        step()
        while_repeating(step, export)


def test_a_torn_key_is_read_only_on_request(daemon, tmp_path):
    healthy, ill = daemon(), daemon()
    job, w = Job([healthy, ill]), ones(8 << 20)  # more than a frozen server's sockets hold
    with pytest.raises(gradkv.LostError), job.open(timeout="2s") as kv:
        kv.init("w", w)
        kv.set("w", w)  # a first write waits for every server
        with frozen(ill):
            kv.pushpull("w", 2 * w)
    until(lambda: cli_json("jobs", job=job)[0]["state"] == "failed")

    path = tmp_path / "w.npy"
    assert "--allow-torn" in refusal("export", path, job=job)
    assert not path.exists()
    cli("export", "--allow-torn", path, job=job)
    assert np.unique(np.load(path)).tolist() == [1, 2]


@pytest.mark.parametrize("ending", ["q", signal.SIGINT])
def test_top_shows_a_wait_and_restores_the_terminal(ps, ending):
    with stuck_run(ps), Terminal("top", "-d", "50ms", job=ps) as terminal:
        terminal.await_text("'fc1.weight'")
        assert not termios.tcgetattr(terminal.tty)[3] & termios.ECHO
        if ending == "q":
            terminal.type("q")
        else:
            terminal.process.send_signal(ending)
        assert terminal.wait() == (0 if ending == "q" else -ending)
        assert termios.tcgetattr(terminal.tty)[3] & termios.ECHO
        assert terminal.text().endswith("\x1b[?1049l")


def test_keygen_makes_keys_that_the_daemon_takes(daemon, tmp_path):
    lines = [cli("keygen").stdout for _ in range(2)]
    assert all(re.fullmatch(r"\S+ [0-9a-f]{64} write \*\n", line) for line in lines)
    assert lines[0].split()[1] != lines[1].split()[1]

    with open(key := tmp_path / "key", "w") as file:
        words = [GRADKV, "keygen", "viewer", "--role", "read", "--jobs", "team-*"]
        subprocess.run(words, stdout=file, env=environment(), check=True)
    assert key.stat().st_mode & 0o077 == 0
    at = ("--servers", daemon(keys=key), "-o", f"key_file={key}")
    assert cli_json("jobs", *at) == []
    np.save(path := tmp_path / "w.npy", ones(1))
    assert "viewer" in refusal("import", path, "--job", "team-a", *at)


@pytest.mark.parametrize("absent", [0, 1])
def test_status_top_and_abort_go_on_without_a_frozen_server(daemon, absent):
    daemons = [daemon(threads=2) for _ in range(2)]
    job = Job(daemons)
    job.options["timeout"] = PATIENCE_S
    hurry = ["-o", "connect_timeout=0.5s"]
    with stuck_run(job) as requests, frozen(daemons[absent]):
        status = cli("status", "--json", *hurry, job=job, status=1)
        assert f"1 of 2 servers answer: cannot connect to {daemons[absent]}" in status.stderr
        (seen,) = strict_json(status.stdout)
        assert (seen["state"], len(seen["ranks"])) == ("running", 4)
        top = cli("top", "--count", 1, *hurry, job=job).stdout
        assert "1 of 2 servers answer" in top
        assert "running" in top
        cli("abort", "--force", "--reason", "a server hangs", *hurry, job=job)
        for request in requests:
            with pytest.raises(gradkv.AbortedError, match="a server hangs"):
                request.wait()


def test_top_and_status_outlast_a_server_that_goes_down(daemon):
    daemons = [daemon(), daemon()]
    job = Job(daemons)
    fill(job, {"w": ones(3)})
    hurry = ["-o", "connect_timeout=0.5s"]
    with Terminal("top", "--interval", "0.05s", *hurry, job=job) as terminal:
        terminal.await_text("idle")
        daemons[0].stop()
        terminal.await_text("only 1 of 2 servers answer")
        until(lambda: "idle" in terminal.text().split("servers answer")[1])
    assert f"job '{job.name}': idle" in cli("status", *hurry, job=job, status=1).stdout
    daemons[1].stop()
    assert f"cannot connect to {daemons[0]}" in refusal("status", *hurry, job=job)
