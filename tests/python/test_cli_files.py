"""Tensor files of the real NumPy and safetensors packages, through the real `gradkv` program."""

import os
import pickle
import resource
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from cli_support import Terminal, cli, cli_json, fill, refusal
from durable import flip_bit
from mishaps import files_limited_to

pytestmark = pytest.mark.usefixtures("in_own_folder")

rng = np.random.default_rng(0)


def noise(dtype, *shape):
    """Any bits at all, so NaNs with payloads too."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(rng.bytes(size), dtype).reshape(shape).copy()


PLAIN = {
    **{f"dtype/{t}": noise(t, 3, 5) for t in ("f2", "f4", "f8", "i1", "u1", "i4", "i8")},
    "bool": rng.random(7) < 0.5,
    "scalar": np.array(2.5, "f4"),
    "empty": np.zeros((0, 4), "f4"),
    "couche/é/重み": noise("f4", 2, 1, 3),
    'a "b" [0] *.npy': noise("u1", 3),
    "striped": noise("f4", 700, 1001),
}
AWKWARD = {
    "fortran": np.asfortranarray(noise("f8", 5, 4, 3)),
    "fortran in tiles": noise("f4", 1100, 1003).T,
    "big-endian": noise(">f4", 9, 10000),
    "both": noise(">i8", 4, 6).T,
}


def load(path):
    if path.endswith(".safetensors"):
        return safetensors.numpy.load_file(path)
    with np.load(path) as archive:
        return dict(archive)


def assert_same(got, expected):
    assert sorted(got) == sorted(expected)
    for name, value in expected.items():
        native = (
            value.byteswap().view(value.dtype.newbyteorder())
            if value.dtype.str[0] == ">"
            else value
        )
        assert (got[name].dtype, got[name].shape) == (native.dtype, native.shape), name
        assert got[name].tobytes() == native.tobytes(), name


def stored(job):
    with job.observe() as kv:
        return {name: kv.pull(name) for name in kv.keys()}  # noqa: SIM118


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed, None])
def test_files_round_trip_exactly(ps, save):
    source, arrays = ("in.npz", PLAIN | AWKWARD) if save else ("in.safetensors", PLAIN)
    if save:
        save(source, **arrays)
    else:
        safetensors.numpy.save_file(arrays, source, metadata={"format": "np"})
    assert cli_json("import", source, job=ps)["keys"] == len(arrays)
    assert_same(stored(ps), arrays)

    for target, *flags in (["out.safetensors"], ["out.npz"], ["small.npz", "-z"]):
        cli("export", target, *flags, job=ps)
        assert_same(load(target), arrays)
        assert "identical" in cli("diff", source, target).stdout
    with zipfile.ZipFile("small.npz") as archive:
        assert archive.getinfo("striped.npy").compress_type == zipfile.ZIP_DEFLATED


def test_npy_files_round_trip_in_every_version(ps):
    arrays = {name: (PLAIN | AWKWARD)[name] for name in ("scalar", "empty", "bool", "both")}
    for (name, value), version in zip(arrays.items(), (1, 1, 2, 3), strict=True):
        with open(f"{name}.npy", "wb") as file:
            np.lib.format.write_array(file, value, version=(version, 0))
        cli("import", f"{name}.npy", job=ps)
        cli("export", "out.npy", name, job=ps)
        assert_same({name: np.load("out.npy")}, {name: value})
    assert "holds one array, and there are 4:" in refusal("export", "all.npy", job=ps)


def test_bf16_and_f8_of_pytorch(ps):
    torch = pytest.importorskip("torch", exc_type=ImportError)  # as under a preloaded ASan
    import safetensors.torch

    weights = torch.randn(5, 3).bfloat16()
    small = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn)
    safetensors.torch.save_file({"w": weights, "small": small}, "in.safetensors")
    assert "'small' is f8_e4m3: widened" in cli("import", "in.safetensors", job=ps).stderr

    assert "NumPy has no bf16" in cli("export", "w.npy", "w", job=ps).stderr
    assert np.array_equal(np.load("w.npy").view("i2"), weights.view(torch.int16))
    np.save("again.npy", np.load("w.npy"))
    cli("put", "again", "again.npy", job=ps)

    cli("export", "out.safetensors", job=ps)
    back = safetensors.torch.load_file("out.safetensors")
    assert back["w"].dtype == back["again"].dtype == torch.bfloat16
    assert torch.equal(back["w"], weights)
    assert torch.equal(back["again"], weights)
    assert torch.equal(back["small"], small.half())


def test_other_numbers_are_widened_with_a_notice(ps):
    wider = {"i2": "i4", "u2": "i4", ">u2": "i4", "u4": "i8"}
    arrays = {t: noise(t, 20000) for t in wider}
    expected = {t: arrays[t].astype(wider[t]) for t in wider}
    arrays["u8"] = np.array([0, 2**63 - 1], "u8")
    expected["u8"] = np.array([0, 2**63 - 1], "i8")
    for name, part in (("c8", "f4"), (">c16", "f8")):
        z = (rng.random((3, 4)) + 1j * rng.random((3, 4))).astype(name).T
        arrays[name], expected[name] = z, np.stack([z.real, z.imag], -1).astype(part)
    np.savez("in.npz", **arrays)

    notices = cli("import", "in.npz", job=ps).stderr
    assert all(f"'{name}' is " in notices for name in arrays)
    assert_same(stored(ps), expected)


def flip_a_bit_of_the_last_member(path):
    with zipfile.ZipFile(path) as archive:
        flip_bit(Path(path), archive.start_dir - 100)


def test_a_bad_file_is_refused_by_name_and_changes_nothing(ps):
    old = {"a": np.zeros(3, "f4"), "kept": np.zeros(2, "f4")}
    fill(ps, old)
    good = {"a": np.ones(3, "f4"), "b": np.ones(3, "f4")}
    np.savez("objects.npz", **good, z=np.array([{}], object))
    np.savez("words.npz", **good, z=np.array(["text"]))
    np.savez("huge.npz", **good, z=np.array([2**63], "u8"))
    np.savez("shape.npz", **good, kept=np.ones((2, 1), "f4"))
    np.savez("long.npz", **good, **{"z" * 1025: np.ones(1)})
    np.savez("bit.npz", **good, z=noise("f4", 9000))
    flip_a_bit_of_the_last_member("bit.npz")
    np.savez("cut.npz", **good)
    np.save("cut.npy", good["a"])
    safetensors.numpy.save_file(good, "cut.safetensors")
    for path in ("cut.npz", "cut.npy", "cut.safetensors"):
        os.truncate(path, os.path.getsize(path) - 5)
    with open("model.pkl", "wb") as file:
        pickle.dump(good, file)
    with zipfile.ZipFile("model.pt", "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps(good))

    for path, why in {
        "objects.npz": "'z': an array of Python objects is a pickle",
        "words.npz": "'z': gradkv has no dtype that holds <U4",
        "huge.npz": "'z': the u64 value 9223372036854775808 does not fit",
        "shape.npz": f"key 'kept' is f32[2] in job '{ps.name}', but f32[2,1]",
        "long.npz": "cannot name a key",
        "bit.npz": "'z': damaged: CRC error",
        "cut.npz": "truncated",
        "cut.npy": "truncated",
        "cut.safetensors": "truncated",
        "model.pkl": "pickle",
        "model.pt": "pickle",
    }.items():
        said = refusal("import", "--force", path, job=ps)
        assert path in said
        assert why in said
    assert_same(stored(ps), old)

    cli("import", "--force", "words.npz", "[ab]", job=ps)
    assert_same(stored(ps), old | good)


@pytest.mark.parametrize("name", ["w.npy", "w.npz", "w.safetensors"])
def test_a_failed_export_leaves_the_old_file_and_no_other(ps, tmp_path, name):
    fill(ps, {"w": np.ones(1 << 20, "f4")})
    (tmp_path / name).write_text("old")

    assert f"{name}: cannot write" in refusal(
        "export", name, job=ps, preexec_fn=files_limited_to(1 << 20)
    )
    assert os.listdir() == [name]
    assert (tmp_path / name).read_text() == "old"


@pytest.mark.parametrize("name", ["w.npy", "w.npz", "w.safetensors"])
def test_a_file_larger_than_the_programs_memory_is_streamed(ps, name):
    def little_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (32 << 20, 32 << 20))

    limit = None if "LD_PRELOAD" in os.environ else little_memory  # ASan maps terabytes
    w = np.arange(16 << 20, dtype="i4")
    fill(ps, {"w": w})
    cli("export", name, job=ps, preexec_fn=limit)
    cli("rm", "--force", "w", job=ps)
    cli("import", name, job=ps, preexec_fn=limit)
    assert np.array_equal(stored(ps)["w"], w)
    cli("drop", "--force", ps.name, job=ps)
    os.remove(name)


def test_a_terminal_shows_progress_and_a_pipe_does_not(ps):
    np.save("w.npy", np.ones(1 << 20, "f4"))
    for command, label in (("import", "storing ["), ("export", "reading [")):
        with Terminal(command, "w.npy", job=ps) as terminal:
            assert terminal.wait() == 0
            assert label in terminal.text()
            assert "% of 4 MiB" in terminal.text()
    assert cli("export", "w.npy", job=ps).stderr == ""


def test_ls_reads_files_and_folders_with_no_server(tmp_path):
    os.mkdir("data")
    np.savez_compressed("data/a.npz", x=np.zeros((2, 3), "u2"), words=np.array(["ab"]))
    safetensors.numpy.save_file({"y": np.zeros(5, "f4")}, "data/b.safetensors")
    (tmp_path / "data/README").write_text("not a tensor file")

    rows = [
        (r["file"], r["name"], r["dtype"], r["shape"], r["bytes"]) for r in cli_json("ls", "data")
    ]
    assert rows == [
        ("data/a.npz", "words", "<U2", [1], 8),
        ("data/a.npz", "x", "u16", [2, 3], 12),
        ("data/b.safetensors", "y", "f32", [5], 20),
    ]
    assert cli("ls", "data/a.npz", "x*").stdout == (
        "NAME  DTYPE  SHAPE  SIZE\n"  #
        "x     u16    2x3    12 B\n"
    )

    (tmp_path / "data/broken.npy").write_text("broken")
    done = cli("ls", "data", status=1)
    assert "data/broken.npy: not a .npy" in done.stderr
    assert "3 tensors" in done.stdout


def test_stat_of_a_file_and_of_a_key_match_numpy(ps):
    x = rng.normal(size=(300, 1000)).astype("f4")
    x[0, :6] = [0, 0, 0, np.nan, np.inf, -np.inf]
    np.savez_compressed("x.npz", x=x.T, nothing=np.full(2, np.nan))
    fill(ps, {"x": x})
    finite = x[np.isfinite(x)].astype("f8")

    (of_file,), of_key = cli_json("stat", "x.npz", "x"), cli_json("stat", "x", job=ps)
    for got in (of_file, of_key):
        assert (got["min"], got["max"]) == (finite.min(), finite.max())
        assert got["mean"] == pytest.approx(finite.mean())
        assert got["norm"] == pytest.approx(np.linalg.norm(finite))
        assert (got["zeros"], got["nans"], got["infinities"]) == (3, 1, 2)
        assert got["histogram"] == np.histogram(finite, 16)[0].tolist()
    assert sum(part["bytes"] for part in of_key["placement"]) == x.nbytes
    assert cli_json("stat", "x.npz", "nothing")[0]["min"] is None
    assert "####" in cli("stat", "x", job=ps).stdout


@pytest.mark.parametrize(
    "text", ["...", "2", "-1,-2,-3", "1:3, ::2", "[..., 4]", "::-1,1,5:0:-2", "-99:99,...,-2:"]
)
def test_get_slices_as_numpy_does(ps, text):
    x = np.arange(4 * 5 * 6, dtype="i8").reshape(4, 5, 6) + 2**60
    np.save("x.npy", x)
    fill(ps, {"x": x})
    expected = eval(f"x[{text.strip('[]')}]")
    for got in (cli_json("get", "x.npy", text), cli_json("get", "x", text, job=ps)):
        assert (got["values"], got["shape"]) == (expected.tolist(), list(expected.shape))


def test_get_prints_floats_exactly():
    for dtype in ("f2", "f4", "f8"):
        x = noise(dtype, 2000)
        x[~np.isfinite(x)] = -0.0
        np.save("x.npy", x)
        assert np.array(cli_json("get", "x.npy")["values"], dtype).tobytes() == x.tobytes()
    np.save("x.npy", np.array([[0.1, np.nan], [-np.inf, 2]], "f4"))
    assert cli_json("get", "x.npy")["values"] == [[0.1, "NaN"], ["-Infinity", 2]]
    assert cli("get", "x.npy").stdout == "[[0.1, nan],\n [-inf, 2]]\n"


def test_diff_tells_how_things_differ(ps):
    both = {"same": np.array([1, np.nan], "f4")}
    ids = np.array([2**60], "i8")
    a = {"w": np.array([3, 5], "f4"), "ids": ids, "t": np.ones(2, "f4"), "s": np.ones(2), "a": ids}
    b = {"w": np.array([3, 4], "f4"), "ids": ids + 1, "t": np.ones(2), "s": np.ones(3), "b": ids}
    fill(ps, both | a)
    np.savez("b.npz", **both, **b)

    found = {row["name"]: row for row in cli_json("diff", ps.name, "b.npz", job=ps, status=1)}
    assert {name: row["status"] for name, row in found.items()} == {
        "same": "same",
        "w": "values",
        "ids": "values",
        "t": "dtype",
        "s": "shape",
        "a": "only_a",
        "b": "only_b",
    }
    assert [found["w"][field] for field in ("differing", "max_abs", "relative")] == [1, 1, 0.2]
    assert "1 of 2 values" in cli("diff", ps.name, "b.npz", job=ps, status=1).stdout
    cli("diff", ps.name, "b.npz", "w", "--rtol", 0.25, job=ps)
    cli("diff", ps.name, "b.npz", "w", "--rtol", 0.24, job=ps, status=1)
    cli("diff", ps.name, "b.npz", "w", "--atol", 1, job=ps)

    np.save("plus.npy", 0.0)
    np.save("minus.npy", -0.0)
    assert cli_json("diff", "plus.npy", "minus.npy", status=1)[0]["status"] == "values"
