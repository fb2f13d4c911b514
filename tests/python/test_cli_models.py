"""Models' folders, as Hugging Face's libraries save them, through the real `gradkv` program."""

import json
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from cli_support import cli, cli_json, fill, refusal, save_sharded

INDEX = "model.safetensors.index.json"
MODEL = {
    "embed.weight": np.arange(12, dtype="f4").reshape(3, 4),
    "head.bias": np.array([0.5, -2], "f2"),
    "layer.10.weight": np.arange(6, dtype="i8"),
    "layer.2.weight": np.array(7, "f8"),
}


@pytest.fixture(autouse=True)
def _models(in_own_folder):
    save_sharded("sharded", MODEL)
    os.mkdir("single")
    safetensors.numpy.save_file(MODEL, "single/model.safetensors")


@pytest.mark.parametrize("path", ["single", "sharded", "./sharded/", f"sharded/{INDEX}"])
def test_a_folder_or_an_index_is_read_as_one_file(ps, path):
    servers = ["--servers", ps.options["servers"]]
    assert sorted(row["name"] for row in cli_json("ls", path)) == list(MODEL)
    assert [t["max"] for t in cli_json("stat", path)] == [11, 0.5, 5, 7]
    assert cli_json("get", path, "embed.weight", "1")["values"] == [4, 5, 6, 7]
    assert cli_json("import", path, job=ps)["keys"] == 4
    with ps.observe() as kv:
        for name, values in MODEL.items():
            assert kv.pull(name).tobytes() == values.tobytes()
    assert "identical: 4 tensors" in cli("diff", ps.name, path, *servers).stdout

    save_sharded("other", MODEL | {"head.bias": np.array([0.5, 3], "f2")}, shards=2)
    found = cli_json("diff", path, "other", *servers, status=1)
    assert [row["name"] for row in found if row["status"] != "same"] == ["head.bias"]


def test_in_diff_a_job_beats_a_folder_of_its_name(ps):
    fill(ps, MODEL | {"head.bias": np.zeros(2, "f2")})
    os.rename("single", ps.name)
    assert "different: 1 of 4" in cli("diff", ps.name, f"{ps.name}/", job=ps, status=1).stdout


def test_a_folders_weights_are_those_that_from_pretrained_takes():
    safetensors.numpy.save_file({"a": np.ones(1)}, "sharded/consolidated.safetensors")
    assert len(cli_json("stat", "sharded")) == 4
    safetensors.numpy.save_file({"b": np.ones(1)}, "sharded/model.safetensors")
    assert [t["name"] for t in cli_json("stat", "sharded")] == ["b"]
    os.rename("single/model.safetensors", "single/adapter_model.safetensors")
    assert len(cli_json("stat", "single")) == 4
    Path("single/second.safetensors").touch()
    assert "name one of them" in refusal("stat", "single")


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"gone": "model-00001-of-00003.safetensors"}, "00003.safetensors lacks 'gone'"),
        ({"layer.2.weight": None}, "it does not list 'layer.2.weight'"),
        ({"x": "model-9.safetensors"}, "model-9.safetensors: cannot open: No such file"),
        ({"head.bias": "../single/model.safetensors"}, "not the name of a safetensors file beside"),
        ({"x": "pytorch_model-1.bin"}, "pytorch_model-1.bin is a pickle"),
        ({"x": 1}, "the file of 'x' is not given as text"),
    ],
)
def test_an_index_that_disagrees_with_its_shards_is_refused(change, why):
    index = Path("sharded", INDEX)
    files = json.loads(index.read_text())["weight_map"] | change
    index.write_text(json.dumps({"weight_map": {k: v for k, v in files.items() if v}}))
    said = refusal("stat", "sharded")
    assert str(index) in said
    assert why in said


def test_a_folder_that_is_not_whole_says_what_it_lacks():
    os.truncate("sharded/model-00002-of-00003.safetensors", 20)
    assert "model-00002-of-00003.safetensors: truncated" in refusal("stat", "sharded")
    Path("sharded", INDEX).write_text("{}")
    assert 'expected a "weight_map"' in refusal("stat", "sharded")
    os.remove(f"sharded/{INDEX}")
    assert f"but no {INDEX}" in refusal("stat", "sharded")
    os.mkdir("empty")
    assert "has no safetensors file" in refusal("stat", "./empty")


def test_a_pickle_is_named_with_the_way_to_convert_it(ps):
    fill(ps, {"model.pt": np.ones(1)})
    with zipfile.ZipFile("model.pt", "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({}))
    os.mkdir("old")
    Path("old/pytorch_model.bin").write_bytes(pickle.dumps({}))
    for words in ("ls model.pt", "stat model.pt", "ls old", "import old"):
        said = refusal(*words.split(), job=ps)
        assert "pickle" in said
        assert "safetensors.torch.save_file(torch.load(" in said
    assert len(cli_json("ls", "model.pt", "--job", ps.name, job=ps)) == 1
