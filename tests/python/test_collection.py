"""gradkv.torch.EmbeddingBagCollection, against PyTorch's own EmbeddingBags."""

import copy
import itertools
import re

import pytest
import torch
from conftest import ROOT, Job
from launch import torchrun
from torch import nn
from torch.testing import assert_close

import gradkv
from gradkv.torch import EmbeddingBagCollection

ROWS, SAMPLES = 30, 6
EVERY_ROW = torch.arange(ROWS)


def features(count):
    modes = ["sum", "mean", "max"]
    return {
        f"c{i}": {"dim": 2 + i % 4, "mode": modes[i % 3], "padding_idx": None if i % 5 else 3}
        for i in range(count)
    }


def clicks(count, rank, step, lacking=0.0):
    """A batch with bags of 0 or more ids, which lacks about that share of the features."""
    dice = torch.Generator().manual_seed(1000 * step + rank)
    batch = {}
    for i, name in enumerate(features(count)):
        ids = torch.randint(ROWS, (2 * SAMPLES,), generator=dice)
        offsets = torch.randint(len(ids), (SAMPLES,), generator=dice).sort().values
        offsets[0] = 0
        weights = torch.rand(len(ids), generator=dice) if i % 3 == 0 else None
        if torch.rand(1, generator=dice) >= lacking or i == 0:
            batch[name] = (ids.view(-1, 2),) if i % 4 == 1 and i % 3 else (ids, offsets, weights)
    return batch, torch.randint(2, (SAMPLES, 1), generator=dice).float()


def rows_of(bags):
    return {name: table.pull(EVERY_ROW) for name, table in bags.tables.items()}


def test_a_click_model_of_26_tables_trains_as_with_pytorchs_bags(job):
    """Batches lack features: on one rank, or on both, which is then no step of Adagrad."""
    adagrad, steps = {"lr": 0.2, "lr_decay": 0.3, "initial_accumulator_value": 0.01}, 6
    batches = [[clicks(26, rank, step, 0.4) for step in range(steps)] for rank in range(2)]
    dims = {name: own["dim"] for name, own in features(26).items()}
    first_head = nn.Sequential(nn.Linear(sum(dims.values()), 8), nn.Tanh(), nn.Linear(8, 1))

    def loss(head, pooled, labels):
        joined = torch.cat([pooled.get(n, torch.zeros(SAMPLES, dim)) for n, dim in dims.items()], 1)
        return nn.functional.binary_cross_entropy_with_logits(head(joined), labels)

    def worker(kv):
        bags = EmbeddingBagCollection(kv, features(26), scale=1, optimizer="adagrad", **adagrad)
        head, initial = copy.deepcopy(first_head), rows_of(bags)
        dense = gradkv.torch.Optimizer(kv, head, lr=0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(bags.optimizer, 0.9)
        for step, (batch, labels) in enumerate(batches[kv.rank]):
            bags.prefetch(batches[kv.rank][(step + 1) % steps][0])
            dense.zero_grad()
            loss(head, bags(batch), labels).backward()
            dense.step()
            scheduler.step()
        return initial, rows_of(bags), head.state_dict()

    results = job.run(2, worker)
    bags = nn.ModuleDict(
        {
            name: nn.EmbeddingBag(ROWS, own.pop("dim"), _weight=results[0][0][name], **own)
            for name, own in features(26).items()
        }
    )
    sparse = torch.optim.Adagrad(bags.parameters(), **adagrad)
    dense = torch.optim.SGD(first_head.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(sparse, 0.9)
    for both in zip(*batches, strict=True):
        sparse.zero_grad()
        dense.zero_grad()
        for batch, labels in both:
            pooled = {name: bags[name](*given) for name, given in batch.items()}
            (loss(first_head, pooled, labels) / 2).backward()
        sparse.step()
        dense.step()
        scheduler.step()
    for _, rows, head in results:
        assert_close(rows, {name: bag.weight for name, bag in bags.items()})
        assert_close(head, first_head.state_dict())


def test_a_step_is_one_request_to_pull_and_one_to_push(monkeypatch):
    with gradkv.open() as kv:
        bags, requests, run = EmbeddingBagCollection(kv, features(26)), [], kv._run
        monkeypatch.setattr(kv, "_run", lambda ops, *rest: requests.append(ops) or run(ops, *rest))
        batch, _ = clicks(26, 0, 0, lacking=0.5)
        sum(rows.sum() for rows in bags(batch).values()).backward()
        assert [len(ops) for ops in requests] == [len(batch), 26]


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_last_offset_and_a_feature_with_no_ids(mode):
    options = {"mode": mode, "include_last_offset": True}
    with gradkv.open() as kv:
        bags = EmbeddingBagCollection(kv, {"a": {}}, dim=2, **options)
        twin = nn.EmbeddingBag.from_pretrained(rows_of(bags)["a"], **options)
        for ids, offsets in ([], [0, 0, 0]), ([4, 1, 4], [0, 0, 3]):
            given = torch.tensor(ids, dtype=torch.int32), torch.tensor(offsets, dtype=torch.int32)
            assert_close(pooled := bags({"a": given})["a"], twin(*given))
            (0 * pooled).sum().backward()


def test_weights_of_ranks_and_features_that_are_frozen_or_not_in_the_loss(job):
    def worker(kv):
        given = {"a": {}, "b": {}, "c": {"freeze": True}}
        bags = EmbeddingBagCollection(
            kv, given, prefix="m.", auto_step=False, dim=1, mode="sum", init="zeros", lr=1
        )
        per_sample = torch.tensor([[2.0]], requires_grad=True)
        pooled = bags(dict.fromkeys(given, (torch.tensor([[7]]), None, per_sample)))
        (pooled["a"] + pooled["c"] + (pooled["b"] if kv.rank else 0)).backward()
        bags.step(weight=1 + 2 * kv.rank)
        return [kv.table(f"m.{name}").pull(7).item() for name in given]

    assert job.run(2, worker) == [[-2, -1.5, 0]] * 2


def test_mistakes_are_refused_by_name_and_the_remedies_work(ps):
    def worker(kv):
        for words, given in [
            ("needs a feature", {}),
            ("'b' needs dim", {"a": {"dim": 1}, "b": {}}),
            ("mode is sum", {"a": {"dim": 1, "mode": "min"}}),
            ("whole collection", {"a": {"dim": 1, "auto_step": False}}),
            (
                "max_norm",
                {"a": {"dim": 1, "init": "zeros", "lr": 1}, "b": {"dim": 1, "max_norm": 1}},
            ),
        ]:
            with pytest.raises(gradkv.InvalidError, match=words):
                EmbeddingBagCollection(kv, given)
        bags = EmbeddingBagCollection(kv, {"a": {"dim": 1}}, init="zeros", lr=1)
        ids = torch.tensor([5] * kv.rank, dtype=torch.int64)
        for words, batch in [
            ("'b' is not one of a", {"b": ids}),
            ("'a' takes tensors", {"a": [1, 2]}),
            ("a feature with no ids", {}),
        ]:
            with pytest.raises(gradkv.InvalidError, match=words):
                bags(batch)
        bags({"a": (ids, torch.tensor([0]))})["a"].backward()
        return bags.tables["a"].pull(5).item()

    assert ps.run(2, worker) == [-0.5] * 2


# ---- Prefetching. Each of these comes between a batch's prefetch and its forward pass.


def another_batch(kv, bags, batch):
    return clicks(3, kv.rank, 77)[0]


def ids_changed_in_place(kv, bags, batch):
    batch["c1"][0].add_(1).remainder_(ROWS)


def fewer_features(kv, bags, batch):
    return {"c0": batch["c0"]} if kv.rank else None


def an_evaluation(kv, bags, batch):
    with torch.inference_mode():
        bags.eval()(batch if kv.rank else clicks(3, 5, 5)[0])
    bags.train()


def by_one_rank(kv, change):
    kv.table("c0").pull([])  # waits for the last round, so that the change comes after it
    kv.barrier()
    if kv.rank == 1:
        change()
    kv.barrier()


def rows_set(kv, bags, batch):
    by_one_rank(kv, lambda: bags.tables["c0"].set(EVERY_ROW, torch.ones(ROWS, 2)))


def rows_deleted(kv, bags, batch):
    by_one_rank(kv, lambda: bags.tables["c0"].delete(EVERY_ROW))


def pass_the_old_version(table, rounds):
    """While the table keeps track of changes, so that it would take that version at its word."""
    version = table.pull(EVERY_ROW, rows := torch.empty(ROWS, table.dim), wait=False).version
    table.pull(EVERY_ROW, rows, changed_since=version)
    for _ in range(rounds):
        table.push([], torch.ones(0, table.dim))


def a_restore(kv, bags, batch):
    assert kv.restore() is not None
    pass_the_old_version(bags.tables["c0"], 20)


def a_table_replaced(kv, bags, batch):
    bags.freeze = True
    by_one_rank(kv, lambda: kv.delete("c0"))
    pass_the_old_version(kv.table("c0", 2, seed=5, optimizer="sgd"), 30)
    bags.freeze = False


def a_regrouping(kv, bags, batch):
    kv.regroup()


MISHAPS = [
    *(another_batch, ids_changed_in_place, fewer_features, an_evaluation, rows_set, rows_deleted),
    *(a_restore, a_table_replaced, a_regrouping),
]


@pytest.mark.parametrize("options", [{}, {"max_rows": 16, "admit_after": 2, "pull_codec": "int8"}])
def test_prefetching_changes_no_bit_whatever_comes_between(options, daemon, tmp_path):
    """Pulls in full, made just before each forward pass, say what it must give."""
    servers = [daemon(threads=2, data_dir=tmp_path).address]

    def worker(kv):
        given = {name: {**own, "padding_idx": None} for name, own in features(3).items()}
        bags = EmbeddingBagCollection(kv, given, scale=1, lr=0.5, **options)
        kv.checkpoint()
        plan = [each for mishap in MISHAPS for each in (mishap, None)]
        batches = [clicks(3, kv.rank, step)[0] for step in range(len(plan) + 1)]
        for step, mishap in enumerate(plan):
            batch = (mishap and mishap(kv, bags, batches[step])) or batches[step]
            rows = rows_of(bags)
            if kv.rank == 0:  # the ranks differ in which comes first
                bags.prefetch(batches[step + 1])
            pooled = bags(batch)
            if kv.rank == 1:
                with torch.inference_mode():
                    bags.prefetch(batches[step + 1])
            for name, (ids, *rest) in batch.items():
                bag = nn.EmbeddingBag.from_pretrained(rows[name], mode=given[name]["mode"])
                assert torch.equal(pooled[name], bag(ids, *rest)), (step, mishap, name)
            sum(each.sin().sum() for each in pooled.values()).backward()

    Job(servers).run(2, worker)


@pytest.mark.parametrize("early", [False, True], ids=["after forward", "before forward"])
def test_a_prefetched_pass_receives_only_the_rows_that_have_changed(daemon, early):
    """Each batch has 10 of its 500 ids in common with the one before."""
    row_bytes = 4 * 64
    batches = [{"a": torch.arange(490 * i, 490 * i + 500).view(1, -1)} for i in range(7)]
    with Job([daemon(threads=1).address]).open(shared_memory="off") as kv:
        bags, received = EmbeddingBagCollection(kv, {"a": {"dim": 64}}, lr=1), []
        bags.prefetch({"a": torch.tensor([[-1]])})  # which never comes, and must not jam the rest
        pull_rows = kv.pull_rows

        def measured(*arguments, wait=True, **options):
            before = kv.bytes_received
            result = pull_rows(*arguments, wait=wait, **options)
            received.append(kv.bytes_received - before) if wait else result.wait()
            return result

        kv.pull_rows = measured
        for batch, following in itertools.pairwise(batches):
            if early:
                bags.prefetch(following)
            pooled = bags(batch)
            if not early:
                bags.prefetch(following)
            pooled["a"].sum().backward()
    assert received[0] > 500 * row_bytes
    assert all(10 * row_bytes < each < 50 * row_bytes for each in received[3:]), received


def test_the_example_learns(daemon):
    script = ROOT / "client/examples/torch_clicks.py"
    output = torchrun(2, script, "--steps", 25, GRADKV_SERVERS=daemon())
    assert float(re.search(r"test AUC ([\d.]+)", output)[1]) > 0.6
