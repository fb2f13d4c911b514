"""gradkv.torch.Embedding and EmbeddingBag, against PyTorch's own."""

import re

import pytest
from conftest import ROOT
from launch import torchrun

import gradkv

torch = pytest.importorskip("torch")
pytest.importorskip("gradkv.torch")

ROWS, DIM = 60, 12


def ids_of(rank, step):
    return torch.randint(ROWS, (7, 3), generator=torch.Generator().manual_seed(100 * step + rank))


def loss_of(module, ids):
    """Calls the module twice, which must still make one round."""
    return (module(ids).sin().sum() + module(ids[:2]).square().sum()) / 10


def train_alone(module, optimizer, initial):
    module.weight.data.copy_(initial)
    for step in range(8):
        optimizer.zero_grad()
        (sum(loss_of(module, ids_of(rank, step)) for rank in range(2)) / 2).backward()
        with torch.sparse.check_sparse_tensor_invariants():
            optimizer.step()
    return module.weight.detach()


def train_together(job, make):
    def worker(kv):
        module = make(kv)
        initial = module.table.pull(torch.arange(ROWS))
        for step in range(8):
            loss_of(module, ids_of(kv.rank, step)).backward()
        assert module.table.pull([], wait=False).version == 8
        return initial, module.table.pull(torch.arange(ROWS))

    return job.run(2, worker)[0]


@pytest.mark.parametrize(
    ("name", "kind"),
    [("sgd", torch.optim.SGD), ("adagrad", torch.optim.Adagrad), ("adam", torch.optim.SparseAdam)],
)
def test_embedding_matches_a_sparse_one(job, name, kind):
    initial, trained = train_together(
        job, lambda kv: gradkv.torch.Embedding(kv, "e", DIM, scale=1, optimizer=name, lr=0.1)
    )
    twin = torch.nn.Embedding(ROWS, DIM, sparse=True)
    expected = train_alone(twin, kind(twin.parameters(), lr=0.1), initial)
    torch.testing.assert_close(trained, expected, atol=2e-3 if name == "adam" else 1e-5, rtol=0)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag_matches_pytorchs(job, mode):
    options = {"mode": mode, "padding_idx": 5}
    initial, trained = train_together(
        job, lambda kv: gradkv.torch.EmbeddingBag(kv, "e", DIM, scale=1, lr=0.1, **options)
    )
    twin = torch.nn.EmbeddingBag(ROWS, DIM, **options)
    torch.testing.assert_close(
        trained, train_alone(twin, torch.optim.SGD(twin.parameters(), lr=0.1), initial)
    )


def test_a_bag_takes_offsets_and_weights():
    with gradkv.open() as kv:
        bag = gradkv.torch.EmbeddingBag(kv, "e", 2, mode="sum", lr=1)
        bag.table.set([7, 2**62], torch.tensor([[1.0, 2], [10, 20]]))
        weights = torch.tensor([2.0, 1, 3], requires_grad=True)
        out = bag(torch.tensor([7, 2**62, 7]), torch.tensor([0, 2, 2]), weights)
        assert out.tolist() == [[12, 24], [0, 0], [3, 6]]
        out.sum().backward()
        assert weights.grad.tolist() == [3, 30, 3]
        assert bag.table.pull([7]).tolist() == [[-4, -3]]


def test_manual_steps_accumulate_and_padding_is_never_stored(job):
    def worker(kv):
        module = gradkv.torch.Embedding(
            kv, "e", 1, init="zeros", lr=1, auto_step=False, padding_idx=0
        )
        for _ in range(3 * kv.rank):
            (8 * module(torch.tensor([0, 4])).sum()).backward()
        module.step(scale=8)
        with torch.no_grad():
            return module(torch.tensor([0, 4])).tolist(), len(module.table)

    assert job.run(2, worker) == [([[0], [-3]], 1)] * 2


def test_the_example_learns_from_wordnet(daemon):
    """The largest of the categories has 12% of the definitions."""
    script = ROOT / "client/examples/torch_embedding.py"
    output = torchrun(2, script, "--steps", 30, GRADKV_SERVERS=daemon())
    assert float(re.search(r"test accuracy ([\d.]+)%", output)[1]) > 30
