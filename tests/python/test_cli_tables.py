"""Tables through the real `gradkv` program."""

import subprocess

import numpy as np
import pytest
import safetensors.numpy
from cli_support import GRADKV, Terminal, cli, cli_json, environment, fill, refusal
from conftest import Job, until, while_repeating

pytestmark = pytest.mark.usefixtures("in_own_folder")

IDS = [2**64 - 1, 7, 2**53 + 1]
ROWS = np.array([[1.5, -2], [0.1, 4], [5, 6]], np.float32)


@pytest.fixture
def small(ps):
    with ps.open() as kv:
        kv.table("emb", dim=2, init="zeros", optimizer="adagrad", pull_codec="int8").set(IDS, ROWS)
        kv.set("emb.bias", np.ones(3, np.float32))
    return ps


def test_ls_and_stat_tell_a_table_from_a_tensor(small):
    listed = [(k["name"], k["table"], k["shape"], k["bytes"]) for k in cli_json("ls", job=small)]
    assert listed == [("emb", True, [3, 2], 24), ("emb.bias", False, [3], 12)]
    assert "3x2 table" in cli("ls", job=small).stdout
    assert "3 rows stored" in cli("stat", "emb", job=small).stdout
    stat = cli_json("stat", "emb", job=small)
    assert (stat["table"], stat["min"], stat["max"]) == (True, -2, 6)
    assert sum(place["bytes"] for place in stat["placement"]) == 24
    assert "dim=2" in stat["options"]


def test_get_takes_ids(small):
    got = cli_json("get", "emb", f"7,-1, 99,{2**53 + 1},7", job=small)
    assert (got["ids"], got["shape"], got["version"]) == ([7, IDS[0], 99, IDS[2], 7], [5, 2], 1)
    assert got["values"] == [[0.1, 4], [1.5, -2], [0, 0], [5, 6], [0.1, 4]]
    assert cli("get", "emb[7]", job=small).stdout == "7: [0.1, 4]\n"
    everything = f"7: [0.1, 4]\n{IDS[2]}: [5, 6]\n{IDS[0]}: [1.5, -2]\n"
    assert cli("get", "emb", job=small).stdout == everything
    for bad in "1.5", "0:2", str(2**64), f"1,{-(2**63) - 1}", "1,", "", "[1", "1,2,3,":
        assert "takes ids of up to 64 bits" in refusal("get", "emb", bad, job=small, status=2)


@pytest.mark.parametrize(
    ("file", "load"), [("t.npz", np.load), ("t.safetensors", safetensors.numpy.load_file)]
)
def test_export_writes_ascending_ids_and_their_rows(ps, file, load):
    rng = np.random.default_rng(0)
    ids, rows = rng.integers(0, 2**64, 40_000, np.uint64), rng.random((40_000, 64), np.float32)
    longest = "x" * 1024
    with ps.open() as kv:
        t = kv.table("emb", dim=64)
        t.set(ids, rows)
        t.delete(ids[:100])
        kv.table(longest, dim=3)
        kv.set("emb.j", np.arange(3))
    assert cli_json("export", file, job=ps)["bytes"] == 39_900 * 264 + 24
    saved, order = dict(load(file)), np.argsort(ids[100:])
    assert saved.pop("emb.ids").tolist() == ids[100:][order].tolist()
    assert np.array_equal(saved.pop("emb.rows"), rows[100:][order])
    assert saved.pop("emb.j").tolist() == [0, 1, 2]
    shapes = {name: array.shape for name, array in saved.items()}
    assert shapes == {f"{longest}.ids": (0,), f"{longest}.rows": (0, 3)}

    assert "identical: 5 tensors" in cli("diff", ps.name, file, job=ps).stdout
    with ps.open() as kv:
        kv.table("emb").set(ids[-1], np.full(64, 2, np.float32))
    differences = cli_json("diff", ps.name, file, "emb", job=ps, status=1)
    assert [(d["name"], d["differing"]) for d in differences] == [("emb.ids", 0), ("emb.rows", 64)]
    with Terminal("get", "emb", job=ps) as terminal:
        assert terminal.wait() == 0
        assert "and 39894 more rows" in terminal.text()


@pytest.mark.parametrize("file", ["t.npz", "t.safetensors"])
def test_exported_ids_from_2_to_the_63_up_are_read_back(ps, file):
    ids = [5, 2**63, 2**64 - 1]
    with ps.open() as kv:
        kv.table("emb", dim=2).set(np.array(ids, np.uint64), np.ones((3, 2), np.float32))
    cli("export", file, job=ps)
    assert cli_json("get", file, "emb.ids")["values"] == ids
    (stat,) = cli_json("stat", file, "emb.ids")
    assert (stat["min"], stat["max"]) == (5, 2.0**64)
    assert "same bits" in cli("import", file, "emb.ids", job=ps).stderr
    assert cli_json("get", "emb.ids", job=ps)["values"] == [5, -(2**63), -1]


def test_what_cannot_hold_a_table_is_refused(small):
    assert "holds one array" in refusal("export", "t.npy", "emb", job=small)
    np.save("emb.npy", ROWS)
    assert "'emb' is a table" in refusal("import", "--force", "emb.npy", job=small)
    fill(small, {"emb.rows": ROWS})
    assert "needs the name of key 'emb.rows'" in refusal("export", "t.npz", job=small)


def test_a_training_table_is_exported_from_one_round_or_not_at_all(daemon, tmp_path):
    job = Job([daemon(threads=2, data_dir=tmp_path / "data")])

    def step():
        t.push([0, 49_999], np.ones((2, 64), np.float32), wait=False).wait()

    def is_refused():
        (tmp_path / "t.npz").unlink(missing_ok=True)
        words = [GRADKV, "export", "t.npz"]
        done = subprocess.run(words, env=environment(job), capture_output=True, check=False)
        if done.returncode == 0:  # the trainer got no turn meanwhile
            rows = np.load("t.npz")["t.rows"]
            assert rows[0, 0] == rows[-1, 0]
        return b"changed while it was read" in done.stderr

    def export():
        cli("export", "-o", "checkpoint=latest", "t.safetensors", job=job)
        assert not safetensors.numpy.load_file("t.safetensors")["t.rows"].any()
        until(is_refused)
        assert not (tmp_path / "t.npz").exists()
        cli("export", "--allow-torn", "t.npz", job=job)
        assert np.load("t.npz")["t.rows"][[0, 1, -1], 0].astype(bool).tolist() == [1, 0, 1]
        first, last = cli_json("get", "t", "0,49999", job=job)["values"]
        assert first == last

    with job.open() as kv:
        t = kv.table("t", dim=64, optimizer="add")
        t.set(range(50_000), np.zeros((50_000, 64), np.float32))
        kv.checkpoint()
        step()
        while_repeating(step, export)
