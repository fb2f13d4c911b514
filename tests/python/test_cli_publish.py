"""`gradkv publish`, `follow` and `unpublish`, on real daemons."""

import contextlib
import json
import os
import random
import struct
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from cli_support import (
    GRADKV,
    Terminal,
    cli,
    cli_json,
    environment,
    fill,
    refusal,
    save_sharded,
    strict_json,
)
from conftest import PATIENCE_S, ROOT, Job, free_address, until
from launch import run_program
from mishaps import files_limited_to

import gradkv

pytestmark = pytest.mark.usefixtures("in_own_folder")

FILES = ".gradkv/files/"


@pytest.fixture
def follow():
    """follow(job, *flags) keeps the folder "out" at the publication "p"."""
    with contextlib.ExitStack() as stack:

        def start(job, *flags):
            process = subprocess.Popen(
                [GRADKV, "follow", "p", "out", "--json", "--wait", f"{PATIENCE_S}s", *flags],
                env=environment(job),
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


def next_version(process):
    line = process.stdout.readline()
    assert line, process.stderr.read()
    return strict_json(line)["version"]


def publish(job, value, files=(), note=b"", size=3):
    """From Python: one tensor that is filled with `value`."""
    tensors = {FILES + name: np.frombuffer(data, "u1") for name, data in dict(files).items()}
    with job.observe() as kv:
        return kv.publish("p", {"w": np.full(size, value, "f4"), **tensors}, note)


def weights(folder="out"):
    return safetensors.numpy.load_file(f"{folder}/model.safetensors")


def shown(folder="out"):
    return sorted(name for name in os.listdir(folder) if not name.startswith("."))


def raw_tensors(path):
    found = safetensors.deserialize(Path(path).read_bytes())
    return {name: (t["dtype"], t["shape"], bytes(t["data"])) for name, t in found}


def write_raw(path, tensors):
    header, data = {}, b""
    for name, (dtype, shape, raw) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data)] * 2}
        data += raw
        header[name]["data_offsets"][1] = len(data)
    text = json.dumps(header).encode()
    Path(path).write_bytes(struct.pack("<Q", len(text)) + text + data)


def test_a_sharded_model_arrives_with_its_files(ps):
    model = {f"layer.{i}": np.random.default_rng(i).random((i, 70_000), "f4") for i in range(4)}
    save_sharded("model", model)
    files = {"config.json": b"{}", "tokenizer.model": bytes(range(256)), "merges.txt": b""}
    for name, data in {**files, "optimizer.pt": b"?", ".hidden.json": b"?"}.items():
        Path("model", name).write_bytes(data)
    counts = {"version": 1, "tensors": 4, "files": 3, "bytes": 6 * 70_000 * 4 + 258}

    assert cli_json("publish", "p", "model", job=ps).items() >= counts.items()
    assert cli_json("follow", "p", "out", "--once", job=ps).items() >= counts.items()
    assert shown() == sorted([*files, "model.safetensors"])
    assert {name: Path("out", name).read_bytes() for name in files} == files
    np.testing.assert_equal(weights(), model)
    with safetensors.safe_open("out/model.safetensors", "np") as file:
        assert file.metadata() == {"format": "pt"}
    assert "version 2 of 'p'" in cli("publish", "p", "out", job=ps).stdout


def test_every_dtype_passes_through_unchanged(ps):
    bits = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6, "BOOL": 8, "U8": 8, "I8": 8, "F8_E4M3": 8}
    bits |= {"F8_E5M2": 8, "F8_E8M0": 8, "I16": 16, "U16": 16, "F16": 16, "BF16": 16, "I32": 32}
    bits |= {"U32": 32, "F32": 32, "I64": 64, "U64": 64, "F64": 64, "C64": 64}
    noise = random.Random(0).randbytes
    tensors = {dtype: (dtype, [3, 4], noise(12 * bits[dtype] // 8)) for dtype in bits}
    tensors |= {"empty": ("F32", [0, 2], b""), "void": ("F32", [0, 2], b"")}
    tensors["scalar"] = ("F64", [], noise(8))
    write_raw("all.safetensors", tensors)
    cli("publish", "p", "all.safetensors", job=ps)
    cli("follow", "p", "out", "--once", job=ps)
    assert raw_tensors("out/model.safetensors") == tensors


def test_numpys_files_are_published_in_c_order_and_little_endian(ps):
    x = np.arange(12_000).reshape(3, -1)
    np.savez_compressed("x.npz", big=x.astype(">u2"), both=np.asfortranarray(x, ">f8"), plain=x)
    cli("publish", "p", "x.npz", job=ps)
    cli("follow", "p", "out", "--once", job=ps)
    assert {k: v.dtype.str for k, v in weights().items()} == {
        "big": "<u2",
        "both": "<f8",
        "plain": "<i8",
    }
    np.testing.assert_equal(weights(), {"big": x, "both": x, "plain": x})


def test_what_cannot_be_published_is_refused_by_name(ps):
    np.savez("words.npz", z=np.array(["text"]))
    write_raw("new.safetensors", {"z": ("F3", [8], bytes(3))})
    write_raw("short.safetensors", {"z": ("F4", [8], bytes(3))})
    write_raw("none.safetensors", {})
    save_sharded("large", {"z": np.ones(1)}, shards=1)
    Path("large/corpus.txt").touch()
    os.truncate("large/corpus.txt", 257 << 20)
    for path, why in {
        "words.npz": "'z': safetensors has no dtype <U4",
        "new.safetensors": "'z': safetensors has no dtype F3",
        "short.safetensors": "'z': damaged",
        "none.safetensors": "holds no tensor",
        "large": "corpus.txt: a model may have 256 files of up to 256 MiB",
    }.items():
        assert why in refusal("publish", "p", path, job=ps)
    with ps.observe() as kv:
        assert kv.publications() == []


def test_a_tied_weight_is_written_once(ps):
    embedding = np.ones((2, 3), "f4")
    with ps.observe() as kv:
        kv.publish("p", {"wte": embedding, "head": embedding, "flat": embedding.reshape(6)})
    cli("follow", "p", "out", "--once", job=ps)
    np.testing.assert_equal(weights(), {"wte": embedding, "flat": np.ones(6)})
    with safetensors.safe_open("out/model.safetensors", "np") as file:
        assert file.metadata() == {"format": "pt", "head": "wte"}


def test_an_adapter_gets_the_name_that_peft_loads(ps):
    publish(ps, 1, {"adapter_config.json": b"{}"})
    cli("follow", "p", "out", "--once", job=ps)
    assert shown() == ["adapter_config.json", "adapter_model.safetensors"]


def test_files_come_and_go_with_versions_and_the_users_stay(ps, follow):
    os.makedirs("out/notes")
    Path("out/tokenizer.json").write_text("mine")
    os.symlink("nowhere", "out/link")
    mine = ["link", "notes", "tokenizer.json"]
    follower = follow(ps)
    for files, expected in [
        ({}, []),
        ({"a.json": b"1", "b.json": b"1", "tokenizer.json": b"theirs"}, ["a.json", "b.json"]),
        ({"b.json": b"2"}, ["b.json"]),
        ({}, ["b.json"]),
    ]:
        version = publish(ps, len(files), files)
        assert next_version(follower) == version
        assert shown() == sorted([*expected, *mine, "model.safetensors"])
        assert weights()["w"][0] == len(files)
        assert Path("out/tokenizer.json").read_text() == "mine"
    assert Path("out/b.json").read_text() == "2"
    assert len(list(Path("out/.gradkv-follow").glob("v*"))) == 2
    assert "another 'gradkv follow' keeps" in refusal("follow", "p", "out", job=ps)
    follower.kill()
    assert "keeping your" in follower.stderr.read()


@pytest.mark.parametrize("name", ["model.safetensors", "model.safetensors.index.json"])
def test_the_users_own_weights_are_not_replaced(ps, name):
    publish(ps, 1)
    os.mkdir("out")
    Path("out", name).write_text("mine")
    assert f"{name} was not written by" in refusal("follow", "p", "out", "--once", job=ps)
    assert Path("out", name).read_text() == "mine"


def test_a_published_name_cannot_leave_the_folder(ps, tmp_path):
    bad = ["../../../up", "../../up", f"{tmp_path}/up", "a/b", "..", ".note", "", "x" * 256]
    bad += ["model.safetensors", "model.safetensors.index.json"]
    publish(ps, 1, dict.fromkeys([*bad, "config.json"], b"x"))
    said = cli("follow", "p", "out", "--once", job=ps).stderr
    assert said.count("leaving out the published file") == len(bad)
    assert (os.listdir(), shown()) == (["out"], ["config.json", "model.safetensors"])
    assert weights()["w"][0] == 1


def test_exec_gets_the_version_the_note_and_the_folder(ps, tmp_path):
    note = b"step $(false) \x1b[2J\xff\x00" + bytes(200_000)
    publish(ps, 1, note=note)
    hook = 'printf "%s|" "$GRADKV_PUBLICATION" "$GRADKV_VERSION" "$GRADKV_FOLDER" "$GRADKV_NOTE"'
    hook += ' >seen; cp "$GRADKV_NOTE_FILE" note'
    done = cli("follow", "p", "out", "--once", "--exec", hook, job=ps, env={"GRADKV_NOTE": "old"})
    assert Path("seen").read_bytes() == b"p|1|%s/out|%s|" % (bytes(tmp_path), note.split(b"\0")[0])
    assert Path("note").read_bytes() == note
    assert "note: step $(false) \\x1b[2J\\xff\n" in done.stdout
    publish(ps, 2, note=b"x" * 200_000)
    said = refusal(
        "follow", "p", "out", "--once", "--exec", "exit $((${#GRADKV_NOTE} / 1024))", job=ps
    )
    assert "version 2: --exec exited with 64" in said


def test_a_follower_starts_first_and_outlasts_a_restart_and_a_failing_hook(daemon, follow):
    address = free_address()
    job = Job([address])
    follower = follow(job, "-o", "connect_timeout=0.2s", "--exec", "false")
    assert "waiting: cannot connect" in follower.stderr.readline()
    server = daemon(listen=address, data_dir="data")
    publish(job, 1)
    assert next_version(follower) == 1
    server.stop()
    server = daemon(listen=address, data_dir="data")
    publish(job, 2)
    assert next_version(follower) == 2
    server.stop()
    daemon(listen=address)
    publish(job, 3)
    assert next_version(follower) == 1
    assert weights()["w"][0] == 3


def test_with_no_job_named_a_follower_waits_for_the_first(daemon, follow):
    server = daemon()
    follower = follow(None, "--servers", server.address, "--once")
    assert "waiting: there is no job" in follower.stderr.readline()
    publish(Job([server]), 1)
    assert follower.wait(PATIENCE_S) == 0
    assert weights()["w"][0] == 1


def test_a_wait_has_a_limit(ps):
    said = refusal("follow", "p", "out", "--once", "--wait", "0.1s", job=ps)
    assert "no version of 'p' came within 100 ms" in said
    nobody = ["--servers", free_address(), "-o", "connect_timeout=0.1s"]
    assert "cannot connect" in refusal("follow", "p", "out", "--once", *nobody)


def test_a_full_disk_leaves_the_last_version(ps):
    publish(ps, 1, {"config.json": b"1"})
    cli("follow", "p", "out", "--once", job=ps)
    publish(ps, 2, {"config.json": b"2"}, size=1 << 19)
    words = ["follow", "p", "out", "--once", "-o", "shared_memory=off"]
    assert "cannot write 2 MiB" in refusal(*words, job=ps, preexec_fn=files_limited_to(1 << 20))
    assert (weights()["w"][0], Path("out/config.json").read_text()) == (1, "1")
    assert len(list(Path("out/.gradkv-follow").glob("v*"))) == 1


def test_a_follower_that_is_killed_at_any_moment_leaves_one_version(ps, follow):
    def files(step):
        return {"config.json": b"%d" % step, f"only-{step}.json": b""}

    chance = random.Random(0)
    publish(ps, 0, files(0), size=1 << 18)
    began = time.monotonic()
    cli("follow", "p", "out", "--once", job=ps)
    lasts_s = time.monotonic() - began
    for step in range(1, 13):
        publish(ps, step, files(step), size=1 << 18)
        follower = follow(ps, "--once")
        time.sleep(chance.uniform(0.3, 1.2) * lasts_s)
        follower.kill()
        follower.wait()
        (held,) = set(weights()["w"].tolist())
        found = {p.name: p.read_bytes() for p in Path("out").glob("*.json") if p.exists()}
        assert found == files(int(held))
    cli("follow", "p", "out", "--once", job=ps)
    assert shown() == ["config.json", "model.safetensors", "only-12.json"]
    assert len(list(Path("out/.gradkv-follow").glob("v*"))) == 2


def test_a_terminal_shows_progress(ps):
    publish(ps, 1, size=1 << 20)
    with Terminal("follow", "p", "out", "--once", job=ps) as terminal:
        assert terminal.wait() == 0
        assert "fetching [" in terminal.text()


def test_ls_and_status_show_how_far_behind_each_follower_is(daemon):
    server = daemon()
    job, other = Job([server]), Job([server])
    fill(other, {"key": np.ones(1)})
    began = int(time.time())
    publish(job, 1)
    with job.observe(name="slow \x1b[2J") as one, job.observe(name="quick") as two:
        slow, quick = one.follow("p"), two.follow("p")
        slow.update(PATIENCE_S)
        for value in (2, 3):
            publish(job, value)
        quick.update(PATIENCE_S)
        until(lambda: {f["version"] for f in cli_json("ls", job=job)[0]["followers"]} == {1, 3})

        (listed,) = cli_json("ls", job=job)
        everywhere = {j["name"]: j["publications"] for j in cli_json("status", "--servers", server)}
        assert (listed["publication"], everywhere[other.name]) == (True, [])
        for p in (listed, *everywhere[job.name]):
            assert (p["name"], p["version"], p["tensors"], p["bytes"]) == ("p", 3, 1, 12)
            assert began <= p["time_s"] <= p["time_s"] + p["age_s"] <= time.time()
            assert sorted((f["behind"], f["name"][:4]) for f in p["followers"]) == [
                (0, "quic"),
                (2, "slow"),
            ]

        row = cli("ls", job=job).stdout.splitlines()[1].split()
        assert row[:5] + row[-2:] == ["p", "1", "12", "B", "3", "2", "2"]
        assert cli_json("ls", "q*", job=job) == []
        status = cli("status", job=job).stdout
        assert "publication 'p': version 3" in status
        rows = [line.split() for line in status.splitlines()[-2:]]
        assert [(r[0], r[-1]) for r in rows] == [("slow", "2"), ("quick", "0")]
        assert "slow \\x1b[2J" in status


def test_unpublish_asks_and_a_follower_takes_the_next_history(ps, follow):
    fill(ps, {"key": np.ones(1)})
    publish(ps, 1)
    follower = follow(ps)
    assert next_version(follower) == 1
    assert "give --force" in refusal("unpublish", "p", job=ps)
    assert [row["name"] for row in cli_json("ls", job=ps)] == ["key", "p"]
    cli("unpublish", "--force", "p", job=ps)
    assert [row["name"] for row in cli_json("ls", job=ps)] == ["key"]
    assert "has no publication 'p'" in refusal("unpublish", "--force", "p", job=ps)
    assert weights()["w"][0] == 1
    publish(ps, 2)
    assert next_version(follower) == 1
    assert weights()["w"][0] == 2


def test_a_job_of_publications_alone_has_no_keys_and_drop_names_them(ps):
    publish(ps, 1)
    assert "has no key 'w'" in refusal("get", "w", job=ps)
    for command in ["get"], ["stat"], ["rm", "--force"]:
        assert "'gradkv unpublish' removes it" in refusal(*command, "p", job=ps)
    assert "is in order, with 0 keys" in cli("recover", "--force", job=ps).stdout
    assert "and 1 publication" in refusal("drop", ps.name, job=ps)
    cli("drop", "--force", ps.name, job=ps)
    assert "there is no job" in refusal("ls", job=ps)


def test_a_publications_own_name_beats_the_pattern_that_it_looks_like(ps):
    with ps.observe() as kv:
        for name in "p0", "p[0]":
            kv.publish(name, {"w": np.ones(1)})
    assert [p["name"] for p in cli_json("ls", "p[0]", job=ps)] == ["p[0]"]
    assert [p["name"] for p in cli_json("ls", "p[01]", job=ps)] == ["p0"]


def test_a_load_that_fails_keeps_the_jobs_publications(ps, daemon):
    fill(ps, {"fits": np.ones(3), "large": np.ones(1_000_000)})
    cli("dump", "d", job=ps)
    small = Job([daemon(max_memory="2M")])
    publish(small, 7)
    assert "is left incomplete" in refusal("load", "--force", "d", job=small)
    cli("follow", "p", "out", "--once", job=small)
    assert weights()["w"][0] == 7
    with pytest.raises(gradkv.DataError, match="incomplete"):
        small.open()


def test_a_few_seconds_of_the_soak():
    path = os.pathsep.join([*sys.path, str(ROOT / "tests")])
    env = {**os.environ, "PYTHONPATH": path}
    run_program(sys.executable, "-m", "soak.publications", 3, env=env)
