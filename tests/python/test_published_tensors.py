"""What can be published, and what a follower can fill: dtypes, layouts, models and DTensors."""

import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import PATIENCE_S
from launch import torchrun

import gradkv

torch = pytest.importorskip("torch", exc_type=ImportError)  # as under a preloaded ASan

import publishing_ranks  # noqa: E402 (so that the ranks, which are forks, have its imports)
from fake_gpu import on_gpu  # noqa: E402

OF_NUMPY = (
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64"
)
OF_TORCH = """bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
    float4_e2m1fn_x2"""


@pytest.fixture
def kv(ps):
    with ps.observe() as store:
        yield store


def carry(kv, tensors, follower=None, **how):
    follower = follower or kv.follow("policy", **how)
    assert kv.publish("policy", tensors) == follower.update(PATIENCE_S)
    return follower


def lists(tensors):
    return {name: tensor.tolist() for name, tensor in tensors.items()}


def new_model(seed, width=8):
    torch.manual_seed(seed)
    layers = torch.nn.Embedding(50, 8), torch.nn.BatchNorm1d(width), torch.nn.Linear(8, 50)
    layers[2].weight = layers[0].weight
    layers[1].num_batches_tracked += seed
    return torch.nn.Sequential(*layers).bfloat16()


@pytest.mark.parametrize("as_torch", [False, True])
def test_every_dtype_keeps_its_bits(kv, as_torch):
    follower = kv.follow("policy", as_torch=as_torch)
    raw = torch.randint(256, (50, 64), dtype=torch.uint8)
    for _ in range(2):
        raw[7] += 1
        sent = {
            name: raw & 1 if name == "bool" else raw.clone()
            for name in (OF_NUMPY + " " + OF_TORCH).split()
        }
        carry(kv, {name: t.view(getattr(torch, name)) for name, t in sent.items()}, follower)
        for name, expected in sent.items():
            got = follower.tensors[name]
            assert isinstance(got, np.ndarray) == (name in OF_NUMPY.split() and not as_torch)
            assert torch.as_tensor(got).dtype == getattr(torch, name)
            assert torch.as_tensor(got).view(torch.uint8).equal(expected), name


def test_dtypes_that_no_library_holds_come_as_bytes(kv):
    """As from a program in C."""
    data = np.arange(6, dtype=np.uint8)
    shapes = {"F6_E2M3": (2, 4), "F4": (4, 3)}
    named = [(dtype, dtype, shape, None, None, data.ctypes.data) for dtype, shape in shapes.items()]
    kv._connection.publish("policy", named, b"", False, True)
    (follower := kv.follow("policy")).update(PATIENCE_S)
    assert lists(follower.tensors) == dict.fromkeys(shapes, data.tolist())


def test_any_layout_is_read_as_its_values(kv):
    grid = np.arange(12, dtype=np.int16).reshape(3, 4)
    tensors = {
        "grid": grid,
        "transposed": grid.T,
        "first row": grid[0],
        "reshaped": grid.reshape(4, 3),
        "unsigned": (-grid).view(np.uint16),
        "big-endian": grid.astype(">i2"),
        "unaligned": np.frombuffer(b"\0" + grid.tobytes(), np.int16, offset=1),
        "scalar": np.float32(2.5),
        "no rows": np.zeros((0, 3)),
        "no columns": torch.zeros(3, 0),
        "0-d": torch.tensor(7),
        "strided": torch.arange(9.0, requires_grad=True)[::2],
        "expanded": torch.ones(1).expand(2, 2),
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "on a GPU": on_gpu(torch.arange(3.0)),
        "größe/0": memoryview(b"ab"),
    }
    got = carry(kv, tensors).tensors
    assert lists(got) == lists(tensors)
    assert [got[name].shape for name in ("no rows", "no columns")] == [(0, 3), (3, 0)]
    assert carry(kv, {}).tensors == {}


def test_any_layout_is_filled(kv):
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    wide = torch.zeros(2, 6)
    with torch.inference_mode():
        frozen = torch.zeros(3, 2).T
    out = {
        "fortran": np.zeros((2, 3), np.float32, order="F"),
        "big-endian": np.zeros((2, 3), ">f4"),
        "strided": wide[:, ::2],
        "parameter": torch.nn.Parameter(torch.zeros(2, 3)),
        "inference": frozen,
        "on a GPU": on_gpu(torch.zeros(2, 3)),
    }
    assert carry(kv, dict.fromkeys(out, values), out=out).tensors is out
    assert lists(out) == dict.fromkeys(out, values.tolist())
    assert not wide[:, 1::2].any()


def test_tensors_are_added_dropped_reshaped_tied_and_untied(kv):
    a, b = np.arange(6), np.arange(6) + 10
    follower = carry(kv, {"kept": a, "other": b, "dropped": a + 1, "changed": a + 2})
    kept = follower.tensors["kept"]
    for tensors, tied in (
        ({"added": a + 3, "changed": b.reshape(2, 3), "kept": b, "other": b}, True),
        ({"kept": a, "other": b, "changed": b.astype(np.int8)}, False),
    ):
        got = carry(kv, tensors, follower).tensors
        assert list(lists(got).items()) == list(lists(tensors).items())
        assert got["changed"].dtype == tensors["changed"].dtype
        assert got["kept"] is kept
        assert (got["other"] is kept) == tied


def test_files_come_apart_from_the_tensors(kv):
    follower = carry(kv, {"w": np.ones(2), ".gradkv/files/config.json": b"{}"})
    assert (list(follower.tensors), follower.files) == (["w"], {"config.json": b"{}"})


def test_a_model_is_filled_in_place_and_autograd_notices(kv):
    model, trained = new_model(0), new_model(1)
    loss = model[2].weight.square().sum()
    carry(kv, trained.state_dict(), out=model.state_dict())
    assert lists(model.state_dict()) == lists(trained.state_dict())
    assert model[2].weight is model[0].weight
    assert kv.publications()[0].bytes == 2 * (50 * 8 + 4 * 8 + 50) + 8
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_tensors_that_a_cast_has_untied_fill_a_tied_model(kv):
    model, masters = new_model(0), new_model(1).float().state_dict()
    cast = {n: t.bfloat16() if t.is_floating_point() else t for n, t in masters.items()}
    carry(kv, cast, out=model.state_dict())
    assert lists(model.state_dict()) == lists(masters)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"2.bias": torch.zeros(25, 2).bfloat16()}, r"'2.bias' is BF16\[25,2\], .* BF16\[50\]"),
        ({"2.bias": torch.zeros(50).half()}, r"version 2 of 'policy': .* is F16\[50\], but `out`"),
        ({"2.weight": torch.zeros(50, 8).bfloat16()}, "'2.weight' differ, but are tied in `out`"),
        ({"2.bias": None}, "2.bias"),
    ],
)
def test_a_version_that_does_not_fit_touches_nothing(kv, change, message):
    follower = carry(kv, new_model(1).state_dict(), out=new_model(0).state_dict())
    unfit = {n: t for n, t in (new_model(2).state_dict() | change).items() if t is not None}
    with pytest.raises(gradkv.MismatchError, match=message):
        carry(kv, unfit, follower)
    assert (follower.version, lists(follower.tensors)) == (1, lists(new_model(1).state_dict()))
    carry(kv, new_model(3).state_dict() | {"unwanted": np.ones(1)}, follower)
    assert lists(follower.tensors) == lists(new_model(3).state_dict())


def test_only_leaves_the_rest_of_out_alone(kv):
    out = {"a": np.zeros(1), "b": np.zeros(1)}
    carry(kv, {"a": np.arange(3.0), "b": np.ones(1)}, out=out, only=["a"], slices={"a": (0, 2, 3)})
    assert lists(out) == {"a": [2], "b": [0]}


def test_ctrl_c_in_an_apply_is_raised_once_the_tensors_are_whole(kv):
    class Interrupting(torch.Tensor):
        is_cpu, interrupts = False, [KeyboardInterrupt]

        def copy_(self, source):
            if self.interrupts:
                raise self.interrupts.pop()
            return super().copy_(source)

    out = {"a": torch.zeros(1), "b": torch.zeros(1).as_subclass(Interrupting), "c": torch.zeros(1)}
    follower = kv.follow("policy", out=out)
    with pytest.raises(KeyboardInterrupt):
        carry(kv, {name: torch.ones(1) for name in out}, follower)
    assert (follower.version, lists(out)) == (1, {"a": [1], "b": [1], "c": [1]})


def test_without_pytorch_a_dtype_that_numpy_lacks_is_refused(kv, monkeypatch):
    kv.publish("policy", {"w": torch.ones(2, dtype=torch.bfloat16)})
    for library in "torch", "ml_dtypes":
        monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(gradkv.UnsupportedError, match="no bfloat16: install PyTorch"):
        kv.follow("policy").update(PATIENCE_S)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (new_model(0), r"such as a model's state_dict\(\), not Sequential"),
        ({"w": [1.0]}, "'w': expected a NumPy array, .* not list"),
        ({"w": np.zeros(1, np.complex128)}, "'w': the dtype complex128 is not one of"),
        ({"w": torch.zeros(1, device="meta")}, "'w': .* on meta has no dense data"),
        ({"w": torch.eye(2).to_sparse()}, "'w': a torch.sparse_coo tensor"),
        ({"a\0b": np.zeros(1)}, "without a NUL"),
    ],
)
def test_what_cannot_be_published_is_explained(kv, tensors, message):
    with pytest.raises(gradkv.InvalidError, match=message):
        kv.publish("policy", tensors)
    assert kv.publish("policy", {}) == 1


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"out": new_model(0)}, "`out` is a mapping by tensors' names, not Sequential"),
        ({"out": {"w": b"ab"}}, "'w': the output is read-only"),
        ({"out": {"w": torch.ones(1).expand(2)}}, "'w': the output is expanded"),
        ({"out": {}, "only": ["w"]}, "`out` lacks the tensor 'w'"),
        ({"out": {}, "slices": {"w": (0, 0, 1)}}, "'w', which `out` lacks"),
        ({"only": "w"}, r"write \['w'\]"),
        ({"only": [], "slices": {"w": (0, 0, 1)}}, "'w', which `only` lacks"),
        ({"slices": {"w": (-1, 0, 1)}}, "none negative"),
        ({"slices": {"w": (0, 2, 1)}}, "start <= stop"),
        ({"slices": {"w": slice(0, 1)}}, r"a slice is \(dim, start, stop\)"),
    ],
)
def test_what_cannot_be_followed_is_explained(kv, how, message):
    with pytest.raises(gradkv.InvalidError, match=message):
        kv.follow("policy", **how)


def test_sharded_models_are_published_and_filled_with_no_gather(ps):
    variables = {f"GRADKV_{name.upper()}": value for name, value in ps.options.items()}
    output = torchrun(4, Path(publishing_ranks.__file__), **variables)
    assert output.count("all arrived") == 4, output
