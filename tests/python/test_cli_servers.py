"""Jobs with maps as their operators see them: `gradkv servers`, and the other commands."""

import concurrent.futures
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import safetensors.numpy
from cli_support import cli, cli_json, environment, fill, refusal, write_secret
from conftest import BIN, PATIENCE_S, ROOT, Job, free_port, until
from metrics import get, scrape
from mishaps import kill

import gradkv

Start = Callable[..., gradkv.Server]
VALUES = np.arange(1 << 21, dtype=np.float32)  # enough to be spread over all slots


@pytest.fixture
def registry(etcd: Callable[[], Any]) -> Any:
    return etcd()


@pytest.fixture
def member(registry: Any, daemon: Start) -> Start:
    """member(**flags) starts a daemon of the test's cluster."""
    return lambda **flags: daemon(etcd=registry.urls, threads=1, **flags)


def made(servers: list[gradkv.Server], **options: Any) -> Job:
    """A job with a map and one key, once it has settled."""
    job = Job(servers)
    with job.open(**options) as kv:
        kv.init("w", VALUES.copy(), optimizer="add")
        kv.push("w", np.zeros_like(VALUES))
    job.options["connect_timeout"] = 1  # tests wait this out for the servers that they have killed
    cli("servers", "wait", job=job)
    return job


def stored(job: Job) -> np.ndarray:
    with job.observe() as kv:
        return kv.pull("w")


def holders(job: Job, role: str) -> list[str]:
    return sorted(slot[role] for slot in cli_json("servers", job=job)["slots"])


def test_a_server_is_replaced_while_the_job_trains(member: Start) -> None:
    a, b, c = member(), member(), member()
    job = made([a, b], replicas=2, slots=6)
    begun, done = threading.Event(), threading.Event()

    def train() -> int:
        with job.open() as kv:
            steps, ones, w = 0, np.ones_like(VALUES), VALUES.copy()
            kv.init("w", w, optimizer="add")
            while not done.wait(0.02):
                kv.pushpull("w", ones, out=w)
                steps += 1
                begun.set()
            return steps

    with concurrent.futures.ThreadPoolExecutor() as pool:
        training = pool.submit(train)
        try:
            assert begun.wait(PATIENCE_S)
            added = cli("servers", "add", c.address.replace("127.0.0.1", "localhost"), job=job)
            assert added.stdout == f"added {c} to job '{job.name}'\n"
            assert "slots in place" in added.stderr
            assert holders(job, "primary") == sorted(2 * [a.address, b.address, c.address])
            after = cli_json("servers", "remove", a, job=job)
        finally:
            done.set()
    assert [server["address"] for server in after["servers"]] == [b.address, c.address]
    assert after["redundant"]
    kill(a)
    np.testing.assert_array_equal(stored(job), VALUES + training.result())
    with job.observe() as kv:
        assert {part.server for part in kv.stat("w").parts} == {b.address, c.address}
    said = refusal("servers", "remove", b, job=job, status=2)
    assert f"servers: job '{job.name}': it needs 2 servers: add another first" in said
    assert f"{a} is not a server of job" in refusal("servers", "remove", a, job=job)


def test_status_tells_of_lost_redundancy_and_of_etcd(member: Start, registry: Any) -> None:
    a, b = member(), member()
    job = made([a, b], replicas=2, slots=2)
    assert "replicas=2, 2 slots on 2 servers: redundant, settled" in cli("status", job=job).stdout
    assert holders(job, "backup") == sorted([a.address, b.address])

    registry.kill()
    until(lambda: not gradkv.read_map(**job.options).etcd_reached)
    assert "failover cannot happen" in cli("status", job=job).stdout
    assert "cannot reach etcd" in refusal("servers", "remove", b, job=job)

    kill(b)  # the map cannot change now, and yet it is not believed
    shown = cli("status", job=job, status=1).stdout
    assert "unreachable" in shown
    assert "not redundant: no backup for 2 slots" in shown

    registry.restart()
    until(lambda: {slot.state for slot in gradkv.read_map(**job.options).slots} == {"no backup"})
    [report] = cli_json("status", "--servers", a, job=job)
    assert (report["keys"], report["map"]["redundant"]) == (1, False)
    assert [server["answers"] for server in report["map"]["servers"]] == [True, False]
    said = refusal("servers", "wait", "--patience", "0.2s", job=job)
    assert f"server {b}: cannot connect" in said
    member(listen=b.address)
    assert "is redundant and settled" in cli("servers", "wait", job=job).stdout


def test_a_move_that_cannot_get_on_ends_with_the_reason(
    member: Start, daemon: Start, tmp_path: Path
) -> None:
    job = made([member()], slots=2)
    assert "runs without --etcd" in refusal("servers", "add", daemon(), job=job)
    assert "does not know job" in refusal("servers", "add", member(cluster="other"), job=job)
    odd = member(data_dir=tmp_path / "odd")
    assert "has a data directory" in refusal("servers", "add", odd, "--patience", "1s", job=job)
    cli("servers", "remove", odd, job=job)
    assert cli_json("servers", job=job)["settled"]
    np.testing.assert_array_equal(stored(job), VALUES)


def test_a_server_is_written_off_only_when_it_is_silent_and_the_loss_is_accepted(
    member: Start,
) -> None:
    a, b = member(), member()
    job = made([a, b], slots=4)
    with pytest.raises(gradkv.BusyError, match="still answers"):
        gradkv.remove_server(b.address, gone=True, accept_loss=True, **job.options)
    kill(b)
    [listed] = cli_json("jobs", "--servers", a)
    assert (listed["name"], listed["state"]) == (job.name, "unreachable")
    assert "with --gone" in refusal("servers", "remove", b, "--patience", "0.2s", job=job)
    assert "down, leaving" in cli("servers", job=job).stdout

    said = refusal("servers", "remove", b, "--gone", job=job)
    assert f"the only live copy of 2 of the 4 slots of job '{job.name}' (1, 3)" in said
    assert b.address in holders(job, "primary")
    cli("servers", "remove", b, "--gone", "--force", job=job)
    assert holders(job, "primary") == 4 * [a.address]
    assert f"server {a} (slot 1) has lost its part" in refusal("get", "w", job=job)


def test_jobs_with_and_without_maps_are_listed_together(member: Start) -> None:
    servers = [member(), member()]
    first = made(servers, replicas=2)
    where = ["--servers", first.options["servers"]]
    assert [key["name"] for key in cli_json("ls", *where)] == ["w"]
    assert cli_json("servers", *where)["job"] == first.name

    plain, second = Job(servers), made(servers, slots=3)
    fill(plain, {"x": VALUES[:4]})
    wanted = {first.name: True, plain.name: False, second.name: True}
    for command in ["jobs"], ["status"], ["top", "-n", 1]:
        listed = cli_json(*command, *where)
        assert {job["name"]: job["has_map"] for job in listed} == wanted
        assert [job["keys"] for job in listed] == [1, 1, 1]
    for job in first, plain:
        with job.observe() as kv:
            assert {job.name: job.has_map for job in kv.jobs()} == wanted
    assert "2 jobs with maps, so name one" in refusal("servers", *where, status=2)
    assert f"no job '{plain.name}' with a map" in refusal("servers", job=plain)

    cli("drop", "-f", first.name, *where)
    assert {job["name"] for job in cli_json("jobs", *where)} == {plain.name, second.name}


def test_a_connection_to_slots_with_backups_does_not_wait_for_their_ticks(member: Start) -> None:
    job = made([member(), member()], replicas=2)
    began = time.monotonic()
    for _ in range(5):
        job.observe().close()
    assert time.monotonic() - began < 4  # a tick comes once a second


def test_a_long_list_of_jobs_comes_whole(member: Start) -> None:
    server = member()
    names = [f"{i:02}".ljust(250, "x") for i in range(16)]
    for name in names:
        gradkv.open(servers=server, job=name, role="observer", slots=2).close()
    listed = cli_json("jobs", "--servers", server)
    assert [(job["name"], job["state"]) for job in listed] == [(name, "empty") for name in names]


def test_a_credential_sees_and_changes_only_what_it_may(member: Start, tmp_path: Path) -> None:
    keys = {
        name: cli("keygen", name, "--role", role, "--jobs", jobs).stdout
        for name, role, jobs in [("root", "admin", "*"), ("guest", "read", "ours*")]
    }
    for name, text in {**keys, "all": "".join(keys.values())}.items():
        write_secret(tmp_path / name, text)
    a, b = (member(keys=tmp_path / "all", peer_key=tmp_path / "root") for _ in range(2))
    root, guest = ({"servers": a, "key_file": tmp_path / name} for name in keys)
    for name in "ours", "theirs":
        gradkv.open(job=name, slots=2, **root).close()
    assert gradkv.read_map(**guest).job == "ours"
    with pytest.raises(gradkv.DeniedError):
        gradkv.read_map(job="theirs", **guest)
    with pytest.raises(gradkv.DeniedError, match="not an admin's"):
        gradkv.add_server(b.address, **guest)
    slots = gradkv.add_server(b.address, job="ours", **root).slots
    assert {slot.wanted_primary for slot in slots} == {a.address, b.address}


def test_the_other_commands_work_on_a_job_with_replicas(member: Start, tmp_path: Path) -> None:
    servers = [member(data_dir=tmp_path / name) for name in "ab"]
    plain, job = Job(servers), Job(servers)
    with plain.open() as kv:
        kv.init("w", VALUES.copy())
        kv.checkpoint(b"state")
    cli("dump", "-o", "checkpoint=latest", tmp_path / "dump", job=plain)
    said = refusal("load", "-f", "-o", "replicas=2", tmp_path / "dump", job=plain)
    assert "was made without replicas" in said
    cli("load", "-o", "replicas=2", "-o", "slots=3", tmp_path / "dump", job=job)
    assert len(cli_json("servers", "wait", job=job)["slots"]) == 3
    assert len(cli_json("checkpoints", "--verify", job=job)) == 1

    cli("dump", tmp_path / "again", job=job)
    cli("load", "-f", tmp_path / "again", job=job)
    cli("export", tmp_path / "w.safetensors", job=job)
    cli("publish", "policy", tmp_path / "w.safetensors", job=job)
    cli("follow", "policy", tmp_path / "followed", "--once", job=job)
    followed = safetensors.numpy.load_file(tmp_path / "followed/model.safetensors")
    np.testing.assert_array_equal(followed["w"], VALUES)

    for ending in ["evict", 0], ["abort"]:
        kv = job.open()
        cli(*ending, "-f", job=job)
        with pytest.raises(gradkv.Error), kv:
            kv.barrier()
        cli("recover", "-f", job=job)
    np.testing.assert_array_equal(stored(job), VALUES)


def test_a_bad_dump_leaves_no_map_behind(member: Start, tmp_path: Path) -> None:
    servers = [member()]
    plain, job = Job(servers), Job(servers)
    fill(plain, {"w": VALUES[:64]})
    cli("dump", tmp_path / "dump", job=plain)
    [file] = (tmp_path / "dump").glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    assert file.name in refusal("load", "-o", "slots=2", tmp_path / "dump", job=job)
    with pytest.raises(gradkv.NotFoundError):
        gradkv.read_map(**job.options)


def test_a_load_that_fails_keeps_only_a_map_that_it_did_not_ask_for(
    member: Start, ps: Job, tmp_path: Path
) -> None:
    fill(ps, {"w": VALUES})
    cli("dump", tmp_path / "dump", job=ps)
    job = Job([member(max_memory="4M")])
    assert "memory" in refusal("load", "-o", "slots=2", tmp_path / "dump", job=job)
    assert cli_json("jobs", job=job) == []

    job.open(slots=2).close()
    assert "is left incomplete" in refusal("load", "--force", tmp_path / "dump", job=job)
    assert len(cli_json("servers", job=job)["slots"]) == 2


def test_a_follower_that_names_no_job_is_told_that_the_only_one_is_unreachable(
    member: Start, tmp_path: Path
) -> None:
    a, b = member(), member()
    Job([a, b]).open(slots=4).close()
    kill(b)
    assert "slot" in refusal("follow", "p", tmp_path, "--wait", "0.01s", "--servers", a)


def test_metrics_and_health_tell_of_slots_and_etcd(member: Start, registry: Any) -> None:
    port = free_port()
    a, b = member(metrics=port), member()
    job = Job([a, b])
    job.options["job"] = 'say "hi"'
    with job.open(replicas=2, slots=2) as kv:
        cli("servers", "wait", job=job)
        kv.init("w", VALUES.copy())
        kv.publish("policy", {"w": VALUES[:4]})

    def value(name: str, labels: str = "") -> float | None:
        return scrape(port).get(f'gradkv_{name}{{job_name="say \\"hi\\""{labels}}}')

    assert value("job_value_bytes") == VALUES.nbytes // 2
    assert value("slot_copies", ',slot="0",role="primary"') == 1
    assert value("slot_copies", ',slot="1",role="backup"') == 1
    assert value("slot_copies", ',slot="1",role="primary"') is None
    until(lambda: value("slot_backup_bytes_total", ',slot="0"') >= VALUES.nbytes // 2)
    assert value("job_slots_without_backup") == 0
    # The only job has all of the daemon's memory, be it for a primary or for a backup.
    until(lambda: scrape(port)["gradkv_memory_bytes"] == value("job_memory_bytes"))
    assert scrape(port)["gradkv_etcd_reached"] == 1
    assert get(port, "/healthz") == "ok\n"

    kill(b)
    until(lambda: value("job_value_bytes") == VALUES.nbytes)
    assert value("publication_version", ',publication="policy"') == 1
    assert value("job_slots_without_backup") == 2
    registry.kill()
    until(lambda: scrape(port)["gradkv_etcd_reached"] == 0)
    assert get(port, "/healthz").splitlines() == [
        "ok",
        "warning: etcd is not reached, so no slot can fail over",
        "warning: job 'say \"hi\"': no backup for 2 of 2 slots",
    ]


def test_a_peer_key_beside_the_configuration_is_read_again_on_sighup(
    member: Start, tmp_path: Path
) -> None:
    right, wrong = (cli("keygen", name, "--role", "admin").stdout for name in ("right", "wrong"))
    (tmp_path / "keys").write_text(right)
    (tmp_path / "peer.key").write_text(wrong)
    (tmp_path / "conf").write_text("keys = keys\npeer-key = peer.key\n")
    a, b = member(config=tmp_path / "conf"), member(config=tmp_path / "conf")
    job = Job([a])
    job.options["key_file"] = tmp_path / "keys"
    job.open(slots=2).close()
    said = refusal("servers", "add", b, "--patience", "0.7s", job=job)
    assert "does not accept the key" in said
    (tmp_path / "peer.key").write_text(right)
    os.kill(a.pid, signal.SIGHUP)
    cli("servers", "wait", job=job)


@pytest.mark.parametrize("name", ["etcd-ca", "etcd-cert", "etcd-key", "peer-key"])
def test_a_clusters_files_may_be_credentials(name: str, tmp_path: Path) -> None:
    (tmp_path / "conf").write_text(f"{name} = %d/x\n")
    command = [BIN / "gradkvd", "--check", "--config", tmp_path / "conf"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, check=False)
    assert "%d/x needs CREDENTIALS_DIRECTORY" in done.stderr


@pytest.mark.parametrize(
    ("line", "offers"), [("servers --job j re", "remove"), ("servers add r", "")]
)
def test_bash_completes_the_actions(line: str, offers: str) -> None:
    script = f"""source {ROOT}/deploy/completion.bash
        COMP_WORDS=(gradkv {line}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
        _gradkv gradkv "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"; echo -n "${{COMPREPLY[*]}}" """
    assert subprocess.check_output(["bash", "-c", script], env=environment(), text=True) == offers


@pytest.mark.parametrize("words", ["add", "wait x", "list", "add x --gone"])
def test_misuse_is_refused_before_any_server_is_asked(words: str) -> None:
    assert "remove" in refusal("servers", *words.split(), status=2)
