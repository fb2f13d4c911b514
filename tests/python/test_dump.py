"""`gradkv checkpoints`, `dump` and `load`, against runs that never moved."""

import contextlib
import hashlib
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from cli_support import Terminal, cli, cli_json, fill, refusal
from conftest import ROOT, Job
from durable import DurableJob, bits, flip_bit, take_steps, train, unbroken
from mishaps import addresses, files_limited_to

import gradkv

pytestmark = pytest.mark.usefixtures("in_own_folder")

IDS = np.array([0, 2**53 + 1, 2**63, 2**64 - 1, *range(5, 3000)], np.uint64)
TABLES = {
    "adam": {"dim": 400, "optimizer": "adam", "lr": 0.1, "seed": 5},  # several batches of rows
    "rowwise": {"dim": 3, "optimizer": "adagrad", "rowwise": True, "pull_codec": "int8"},
    "rmsprop": {"dim": 1, "optimizer": "rmsprop", "centered": True},  # it lacks the middle state
}


@pytest.fixture
def durable(daemon, tmp_path):
    return lambda name, servers: DurableJob(daemon, tmp_path / name, servers)


@pytest.fixture(scope="module")
def small_dump(servers, tmp_path_factory):
    job, folder = Job(servers[:1]), tmp_path_factory.mktemp("small")
    with job.open() as kv:
        kv.init("w", np.array([1, 2], np.float32), optimizer="sgd", lr=0.5, momentum=0.5)
        kv.push("w", np.array([2, 4], np.float32))
        kv.configure("w", lr=0.25, momentum=0)
        table = kv.table("t", dim=2, init="zeros", optimizer="adagrad", lr=1)
        table.push([2**64 - 1], np.array([[3, -4]], np.float32))
    cli("dump", folder, job=job)
    return folder


def keys_of(job):
    return [key["name"] for key in cli_json("ls", job=job)]


def edit_manifest(old, new):
    text = Path("d/manifest.json").read_text()
    assert old in text
    Path("d/manifest.json").write_text(text.replace(old, new))


def replace_file(name, **tensors):
    edit_manifest(hashlib.sha256(Path(name).read_bytes()).hexdigest(), "unchecked")
    edit_manifest('"sha256": "unchecked"', "")
    safetensors.numpy.save_file(tensors, name)


# ---- Moving a job


def test_adam_goes_on_to_the_very_bits_on_another_number_of_servers(servers):
    def descend(kv, steps):
        w = kv.init("w", np.linspace(-1, 1, 100_003, dtype=np.float32), optimizer="adam", lr=0.01)
        for step in steps:
            kv.pushpull("w", np.sin(w * (step + kv.rank)), out=w)
        return bits(kv), len({part.server for part in kv.stat("w").parts})

    before, after = Job(servers[:2]), Job(servers)
    assert before.run(2, lambda kv: descend(kv, range(20)))[0][1] == 2
    cli("dump", "d", job=before)
    cli("load", "d", job=after)
    expected, _ = Job().run(2, lambda kv: descend(kv, range(40)))[0]
    assert after.run(2, lambda kv: descend(kv, range(20, 40))) == [(expected, 3)] * 2


def test_a_checkpoint_moves_during_a_run_with_the_workers_state_and_residuals(durable):
    def dump_meanwhile(kv):
        train(kv, 6, checkpoint_at=[1, 4])
        if kv.rank == 0:
            assert "give --checkpoint latest" in refusal("dump", "d", job=before)
            report = cli_json("dump", "--checkpoint", "latest", "d", job=before)
            assert (report["checkpoint"], report["keys"]) == (kv.checkpoints()[0].id, 6)

    def resume(kv):
        assert kv.restore() == b"step 4"
        assert bits(kv) == unbroken(4)[0]
        return take_steps(kv, 7)

    before, after = durable("before", 2), durable("after", 3)
    before.run(2, dump_meanwhile)
    cli("load", "d", job=after)
    after.kill()
    after.start()
    assert after.run(2, resume) == unbroken(7)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0), (0,)])
def test_a_checkpoint_replaces_its_job_on_another_list_of_the_same_servers(durable, order):
    job = durable("job", 3)
    job.options["servers"] = addresses(job.daemons[:2])
    job.run(2, lambda kv: train(kv, 2, checkpoint_at=[2]))
    cli("dump", "--checkpoint", "latest", "d", job=job)
    job.options["servers"] = ",".join(str(job.daemons[index]) for index in order)
    cli("load", "--force", "d", job=job)
    assert job.run(2, lambda kv: (kv.restore(), bits(kv)))[0] == (b"step 2", unbroken(2)[0])


def test_the_ranks_directories_of_allreduce_mode_are_dumped_and_loaded_by_daemons(durable):
    ranks = durable("before", 0)
    ranks.run(2, lambda kv: train(kv, 4, checkpoint_at=[4]))
    cli("dump", "d", "--job", ranks.name, job=durable("before", 2))
    daemons = durable("after", 2)
    cli("load", "d", "--job", ranks.name, job=daemons)
    daemons.kill()
    assert ranks.run(2, lambda kv: train(kv, 7), data_dir=daemons.root) == unbroken(7)


def test_tables_move_with_their_optimizer_state(servers):
    def descend(kv, steps):
        tables = [kv.table(name, **options) for name, options in TABLES.items()]
        kv.table("empty", dim=7)
        for step in steps:
            rng = np.random.default_rng(step)
            ids = IDS[rng.random(len(IDS)) < 0.8] if step else IDS
            for table, options in zip(tables, TABLES.values(), strict=True):
                table.push(ids, rng.standard_normal((len(ids), options["dim"]), np.float32))
            if step == 0:
                kv.configure("adam", lr=0.02)
        rows = [table.pull([*IDS.tolist(), 4]).tobytes() for table in tables]
        return rows, [(key.shape, key.version, key.steps, key.options) for key in kv.stats()]

    before, after = Job(servers), Job(servers[:2])
    before.run(1, lambda kv: descend(kv, range(2)))
    cli("dump", "d", job=before)
    cli("load", "d", job=after)
    expected = before.run(1, lambda kv: descend(kv, range(2, 4)))
    assert after.run(1, lambda kv: descend(kv, range(2, 4))) == expected


def test_rows_beyond_a_lanes_share_of_max_rows_are_not_lost_in_silence(daemon, ps):
    before = Job([daemon(threads=1)])
    with before.open() as kv:
        kv.table("t", dim=1, max_rows=600).set(range(600), np.ones((600, 1), np.float32))
    cli("dump", "d", job=before)
    said = cli("load", "d", job=ps).stderr
    with ps.observe() as kv:
        assert f"table 't' is {600 - kv.stat('t').shape[0]} rows short of the dump" in said


def test_the_workers_state_is_not_left_out_in_silence(durable, ps):
    before = durable("before", 1)
    before.run(1, lambda kv: (kv.set("w", np.ones(3)), kv.checkpoint(b"state")))
    cli("dump", "d", "-o", "checkpoint=latest", job=before)
    assert "the workers' own state is left out" in cli("load", "d", job=ps).stderr
    assert keys_of(ps) == ["w"]


# ---- The files


def test_other_programs_read_a_dump(small_dump):
    manifest = json.loads((small_dump / "manifest.json").read_text())
    assert sorted(os.listdir(small_dump)) == sorted([*manifest["files"], "manifest.json"])
    tensors = {}
    for name, entry in manifest["files"].items():
        assert hashlib.sha256((small_dump / name).read_bytes()).hexdigest() == entry["sha256"]
        found = safetensors.numpy.load_file(small_dump / name)
        tensors[Path(name).stem] = {key: value.tolist() for key, value in found.items()}
    assert tensors == {
        "values": {"w": [0, 0], "t": [[-1, 1]]},
        "state_0": {"w": [2, 4], "t": [[9, 16]]},
        "ids": {"t": [2**64 - 1]},
    }
    assert manifest["keys"]["w"] == {
        "table": False,
        "options": "optimizer=sgd lr=0.5 momentum=0.5 reduce=mean",
        "configured": "lr=0.25 momentum=0",
        "version": 1,
        "steps": 1,
    }


def test_a_load_has_the_dumps_name_and_options_whatever_the_defaults(small_dump, daemon):
    server = daemon()
    assert "-o lr: keys take their" in refusal("load", small_dump, "-o", "lr=1", status=2)
    report = cli_json("load", small_dump, "--servers", server, env={"GRADKV_CODEC": "fp16"})
    assert report["job"] == json.loads((small_dump / "manifest.json").read_text())["job"]
    with gradkv.open(server, role="observer") as kv:
        assert kv.job == report["job"]
        assert kv.stat("w").options == {"optimizer": "sgd", "lr": 0.25, "reduce": "mean"}


def test_names_stay_text(ps, servers):
    names = ["../up", 'a "b" [0] *', "重み\n", "manifest.json"]
    fill(ps, {name: np.ones(2) for name in names})
    cli("dump", "d", job=ps)
    after = Job(servers[:1])
    cli("load", "d", job=after)
    assert sorted(keys_of(after)) == sorted(names)
    assert sorted(map(str, Path().rglob("*"))) == ["d", "d/manifest.json", "d/values.safetensors"]


def test_progress_shows_on_a_terminal(ps, servers):
    fill(ps, {"w": np.ones(300_000)})
    for command, job, label in ("dump", ps, "dumping ["), ("load", Job(servers), "loading ["):
        with Terminal(command, "d", job=job) as terminal:
            assert terminal.wait() == 0
            assert label in terminal.text()


# ---- Edits


@contextlib.contextmanager
def edited_manifest():
    """That of a dump with every kind of file, copied to d."""
    shutil.copytree(ROOT / "tests/data/format-1/dump", "d")
    manifest = json.loads(Path("d/manifest.json").read_text())
    yield manifest
    Path("d/manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("member", ["table", "options", "configured", "version", "steps"])
def test_a_key_that_has_lost_a_member_is_refused(ps, member):
    with edited_manifest() as manifest:
        del manifest["keys"]["adam"][member]
    assert re.search(f"key 'adam': .*{member}", refusal("load", "d", job=ps))


@pytest.mark.parametrize(
    ("key", "options"), [("adam", ""), ("adam", "reduce=mean"), ("half", ""), ("coded", "")]
)
def test_options_that_were_emptied_are_named(durable, key, options):
    with edited_manifest() as manifest:
        manifest["keys"][key]["options"] = options
    assert re.search(f"options .*'{key}'", cli("load", "d", job=durable("data", 1)).stderr)


def test_a_table_whose_options_do_not_fit_its_state_replaces_nothing(ps):
    with edited_manifest() as manifest:
        manifest["keys"]["t"]["options"] = "dim=2"
    fill(ps, {"old": np.ones(1)})
    assert re.search("key 't': .*options.*state_0", refusal("load", "--force", "d", job=ps))
    assert keys_of(ps) == ["old"]


@pytest.mark.parametrize(
    ("file", "complaint"),
    [
        ("state_0", "for 3 trained keys"),
        ("state_1", "for 1 trained key, such as 'adam'"),
        ("master", "for 1 trained key, such as 'half'"),
    ],
)
def test_an_array_that_a_trained_key_has_lost_is_named(durable, file, complaint):
    with edited_manifest() as manifest:
        del manifest["files"][f"{file}.safetensors"]
        os.unlink(f"d/{file}.safetensors")
    assert f"{file}.safetensors {complaint}" in cli("load", "d", job=durable("data", 1)).stderr


def test_a_file_that_the_manifest_has_lost_is_named(durable):
    with edited_manifest() as manifest:
        del manifest["files"]["workers.safetensors"]
    assert "workers.safetensors is not loaded" in cli("load", "d", job=durable("data", 1)).stderr


def test_the_workers_state_without_its_checkpoint_is_named(durable):
    with edited_manifest() as manifest:
        manifest["checkpoint"] = None
    assert "names no checkpoint" in cli("load", "d", job=durable("data", 1)).stderr


def test_leaving_out_a_key_or_a_checksum_needs_no_word(durable):
    with edited_manifest() as manifest:
        del manifest["keys"]["adam"], manifest["files"]["values.safetensors"]["sha256"]
    assert cli("load", "d", job=durable("data", 1)).stderr == ""


def test_arrays_that_a_job_never_had_are_not_missed(ps, servers):
    with ps.open() as kv:
        train(kv, 3)
        kv.init("untrained", np.ones(3), optimizer="adam")
        kv.table("no rows", dim=2, optimizer="adam").push([], np.ones((0, 2), np.float32))
        kv.init("momentum off", np.ones(3), optimizer="sgd", momentum=0.5)
        kv.configure("momentum off", momentum=0)
        kv.push("momentum off", np.ones(3))
        kv.set(["half", "summed"], [kv.pull("half"), kv.pull("summed")])
    cli("dump", "d", job=ps)
    assert cli("load", "d", job=Job(servers)).stderr == ""


# ---- Refusals

VALUES = "d/values.safetensors"
ROW, PAIR = np.ones((1, 2), np.float32), np.ones(2, np.float32)
HARM = {
    "values.safetensors is damaged": lambda: flip_bit(Path(VALUES), -1),
    "values.safetensors: truncated": lambda: os.truncate(VALUES, os.stat(VALUES).st_size - 1),
    "state_0.safetensors: cannot open": lambda: os.unlink("d/state_0.safetensors"),
    "one that was not finished": lambda: os.unlink("d/manifest.json"),
    "manifest.json is not valid JSON": lambda: os.truncate("d/manifest.json", 100),
    "not the manifest of a dump": lambda: Path("d/manifest.json").write_text("[]"),
    "has format version 2": lambda: edit_manifest('"format_version": 1', '"format_version": 2'),
    "file '../ids.safetensors': a dump has no such": lambda: edit_manifest('"ids.', '"../ids.'),
    "key 't': steps is -1": lambda: edit_manifest('"steps": 1', '"steps": -1'),
    "key 'w': unknown option 'rl'": lambda: edit_manifest("lr=0.5", "rl=0.5"),
    "optimizer=sgd does not take eps": lambda: edit_manifest("lr=0.25", "eps=1"),
    "manifest.json: key 't': ": lambda: edit_manifest("dim=2", "dim=3"),
    "lacks 'w', which the manifest has": lambda: replace_file(VALUES, t=ROW),
    "should have 'w' as f32 of shape 1x2": lambda: replace_file(VALUES, t=ROW, w=ROW),
    "should have 't' as f32 of shape 2x": lambda: replace_file(VALUES, t=PAIR, w=PAIR),
    "should have 't' as u64 of shape 1": lambda: replace_file("d/ids.safetensors", t=np.arange(2)),
}


@pytest.mark.parametrize("complaint", HARM)
def test_a_bad_dump_is_refused_before_it_replaces_anything(small_dump, ps, complaint):
    shutil.copytree(small_dump, "d")
    HARM[complaint]()
    fill(ps, {"old": np.ones(1)})
    assert complaint in refusal("load", "--force", "d", job=ps)
    assert keys_of(ps) == ["old"]


def test_a_job_is_replaced_only_by_force_and_between_runs(small_dump, ps):
    with ps.open() as kv:
        kv.set("old", np.ones(1))
        assert "has a live run" in refusal("load", "--force", small_dump, job=ps)
    assert "--force" in refusal("load", small_dump, job=ps)
    assert keys_of(ps) == ["old"]
    cli("load", "--force", small_dump, job=ps)
    assert keys_of(ps) == ["t", "w"]


def test_a_load_that_fails_leaves_no_half_of_a_job(ps, daemon):
    fill(ps, {"fits": np.ones(3), "large": np.ones(1_000_000)})
    cli("dump", "d", job=ps)
    small = Job([daemon(max_memory="2M")])
    assert "cannot load d: key 'large'" in refusal("load", "d", job=small)
    assert cli_json("jobs", job=small) == []


def test_a_dump_replaces_nothing_and_one_that_fails_leaves_nothing(ps):
    with ps.open() as kv:
        kv.set("w", np.ones(100_000))
        kv.table("t", dim=1)
    Path("mine").write_text("")
    assert ". is not empty" in refusal("dump", ".", job=ps)
    assert "File too large" in refusal("dump", "d", job=ps, preexec_fn=files_limited_to(100_000))
    assert os.listdir() == ["mine"]


# ---- gradkv checkpoints


def test_checkpoints_are_listed_and_verified(durable):
    job = durable("data", 2)
    fill(job, {"w": np.arange(100_000.0)})
    assert "has no checkpoint" in cli("checkpoints", job=job).stderr
    assert "has no whole checkpoint" in refusal("dump", "-c", "latest", "d", job=job)
    job.run(1, lambda kv: (kv.checkpoint(), kv.checkpoint()))
    newest, older = job.generations()
    rows = [line.split() for line in cli("checkpoints", "--verify", job=job).stdout.splitlines()]
    assert [(row[0], row[-1]) for row in rows[1:]] == [(newest, "verified"), (older, "verified")]

    file = max(job.files(newest), key=os.path.getsize)
    flip_bit(file, file.stat().st_size // 2)
    assert [c["problem"] for c in cli_json("checkpoints", job=job)] == [None, None]
    bad, good = cli_json("checkpoints", "--verify", job=job, status=1)
    assert (bad["id"], bad["damaged"], good["damaged"]) == (newest, True, False)
    assert f"{file} is damaged" in bad["problem"]
    assert f"{file} is damaged" in refusal("dump", "-c", "latest", "d", job=job)
    cli("dump", "-c", older, "d", job=job)
