"""gradkv.torch.Embedding and EmbeddingBag, against PyTorch's own."""

import copy
import re

import pytest
from conftest import ROOT, in_threads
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


def test_ddp_averages_the_rest_of_the_model_as_the_table_does_its_rows(ps):
    dist = torch.distributed
    meeting, head = dist.HashStore(), torch.nn.Linear(DIM, 1)

    def train(model, ranks):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(3):
            optimizer.zero_grad()
            model(torch.cat([ids_of(rank, step) for rank in ranks])).sin().mean().backward()
            optimizer.step()

    def worker(kv):
        table = gradkv.torch.Embedding(kv, "e", DIM, scale=1, lr=0.1)
        model, initial = torch.nn.Sequential(table, copy.deepcopy(head)), table(torch.arange(ROWS))
        group = dist.ProcessGroup(meeting, kv.rank, 2)  # a process has only one default group
        gloo = dist.ProcessGroupGloo(meeting, kv.rank, 2)
        group._register_backend(torch.device("cpu"), group.BackendType.GLOO, gloo)
        group._set_default_backend(group.BackendType.GLOO)
        train(torch.nn.parallel.DistributedDataParallel(model, process_group=group), [kv.rank])
        return initial.detach(), [table(torch.arange(ROWS)), *model.parameters()]

    initial, trained = ps.run(2, worker)[1]
    twin = torch.nn.Sequential(torch.nn.Embedding(ROWS, DIM, _weight=initial), head)
    train(twin, [0, 1])
    torch.testing.assert_close(trained, [*twin.parameters()])


def modules(kv, names, **options):
    options = {"init": "zeros", "lr": 1, **options}
    return [gradkv.torch.Embedding(kv, name, 1, **options) for name in names]


@pytest.mark.parametrize("own", [True, False], ids=["their optimizers", "a dense Optimizer"])
def test_a_rank_that_leaves_a_module_out_stays_in_step_and_counts_in_the_mean(job, own):
    """Rank 1 leaves out `ad`, then both modules. Nobody uses `idle`, which takes no step."""
    one = torch.tensor(1)

    def worker(kv):
        user, ad, idle = modules(kv, ["user", "ad", "idle"])
        dense = gradkv.torch.Optimizer(kv, torch.nn.Linear(1, 1))
        seen = []
        for used in [user], [], [user, ad]:
            if used := used if kv.rank else [user, ad]:
                sum(module(one) for module in used).backward()
            for optimizer in (user.optimizer, ad.optimizer) if own else (dense,):
                optimizer.step()
            seen.append([module.table.pull(1).item() for module in (user, ad)])
        return seen, idle.table.pull([], wait=False).version, kv.stat("idle").steps

    assert job.run(2, worker) == [([[-1, -0.5], [-1.5, -1], [-2.5, -2]], 0, 0)] * 2


def test_frozen_deleted_and_asynchronous_tables_hold_nobody_up(job):
    def worker(kv):
        trained, frozen, _ = modules(kv, ["trained", "frozen", "deleted"])
        (free,) = modules(kv, ["free"], consistency="async")
        frozen.freeze = True
        kv.barrier()
        kv.delete("deleted")
        for _ in range(3 * kv.rank):
            free(torch.tensor(1)).backward()
        (trained(torch.tensor(1)) + frozen(torch.tensor(1))).backward()
        kv.barrier()
        return [module.table.pull(1).item() for module in (trained, frozen, free)]

    assert job.run(2, worker) == [[-1, 0, -3]] * 2


def test_threads_that_train_one_module_at_once_lose_no_gradient(ps):
    with ps.open() as kv:
        (module,) = modules(kv, ["t"], consistency="async", optimizer="sgd")
        in_threads(3, lambda i: [module(torch.arange(i + 1)).sum().backward() for _ in range(40)])
        assert module(torch.arange(3)).flatten().tolist() == [-120, -80, -40]


def test_threads_that_train_a_table_each_have_their_own_rounds(job):
    """The ranks' threads come in opposite orders. Each step of Adagrad shows in the row."""

    def worker(kv):
        tables = modules(kv, ["a", "b"], optimizer="adagrad")
        for module in tables[:: 1 - 2 * kv.rank]:
            in_threads(1, lambda _, module=module: module(torch.tensor(1)).backward())
        return [module.table.pull(1).item() for module in tables]

    assert job.run(2, worker) == [[-1, -1]] * 2


@pytest.mark.parametrize("auto_step", [True, False])
def test_a_second_module_of_a_name_trains_the_same_rows_with_a_warning(job, caplog, auto_step):
    one = torch.tensor(1)

    def worker(kv):
        first, second = modules(kv, "tt", auto_step=auto_step)
        seen = []
        for used in [first], [second], [first, second], [first, second][kv.rank :]:
            sum(module(one) for module in used).backward()
            if not auto_step:
                first.step()
                second.step()
            seen.append(first.table.pull(1).item())
        second.freeze = True
        return seen, first.freeze

    # By hand, a rank with no gradient for a module does not count in its mean.
    assert job.run(2, worker) == [([-1, -2, -4, -5.5 if auto_step else -6], False)] * 2
    assert caplog.text.count("another module already trains table 't'") == 2


def test_modules_share_a_table_or_read_it_until_it_is_deleted(caplog):
    one = torch.tensor([[1]])
    with gradkv.open() as kv:
        (first,) = modules(kv, ["t"], optimizer="adagrad")
        with pytest.raises(gradkv.MismatchError, match="the same auto_step"):
            modules(kv, ["t"], optimizer="adagrad", share=True, auto_step=False)
        (reader,) = modules(kv, ["t"], optimizer="adagrad", freeze=True)
        tied = gradkv.torch.EmbeddingBag(
            kv, "t", 1, init="zeros", lr=1, optimizer="adagrad", share=True
        )
        (first(one) + tied(one) + reader(one)).sum().backward()
        assert reader(one).item() == -1  # Adagrad's first step, and no second one

        kv.delete("t")
        (new,) = modules(kv, ["t"])
        assert new(one).item() == 0
        with pytest.raises(gradkv.InvalidError, match="outlived its table"):
            first(one).backward()
    assert not caplog.text


@pytest.mark.parametrize("kind", ["Optimizer", "DiLoCo"])
def test_a_loss_scaler_beside_auto_step_is_warned_of_and_refused(kind, caplog):
    head, scaler = torch.nn.Linear(1, 1), torch.amp.GradScaler("cpu", init_scale=2)

    def step():
        for _ in range(2):
            with torch.autocast("cpu", torch.float16):
                loss = head(module(torch.tensor([1]))).sum()
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    with gradkv.open() as kv:
        inner = [torch.optim.SGD(head.parameters())] * (kind == "DiLoCo")
        optimizer = getattr(gradkv.torch, kind)(kv, head, *inner)
        (module,) = modules(kv, ["t"], auto_step=False)
        step()
        assert not caplog.text
        module.auto_step = True
        with pytest.raises(gradkv.InvalidError, match=r"'t' steps after.*auto_step=False"):
            step()
        assert caplog.text.count("would take a loss scaler's gradients as they are") == 1


def test_an_observers_module_reads_and_cannot_be_thawed(ps):
    with ps.open() as kv, ps.observe() as observer:
        (trained,), (reader,) = modules(kv, ["t"]), modules(observer, ["t"])
        trained(torch.tensor(1)).backward()
        trained.table.pull([])
        rows = reader(torch.tensor(1))
        assert (rows.item(), rows.requires_grad) == (-1, False)
        with pytest.raises(gradkv.InvalidError, match="observer cannot train"):
            reader.requires_grad_()


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [("sgd", torch.optim.SGD, {"momentum": 0.5}), ("adam", torch.optim.Adam, {})],
)
def test_a_scheduler_cycles_the_momentum_too(name, kind, options):
    """Every step uses every row, so that the table's lazy updates are PyTorch's dense ones."""

    def train(module, optimizer):
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=8)
        for _ in range(7):
            optimizer.zero_grad()
            module(torch.arange(3)).sin().sum().backward()
            optimizer.step()
            scheduler.step()
        return module(torch.arange(3))

    with gradkv.open() as kv:
        ours = gradkv.torch.Embedding(kv, "e", 2, scale=1, optimizer=name, **options)
        twin = torch.nn.Embedding(3, 2, _weight=ours.table.pull(torch.arange(3)))
        torch.testing.assert_close(
            train(ours, ours.optimizer), train(twin, kind(twin.parameters(), **options))
        )


def test_the_rate_after_a_restore_is_the_schedulers_or_else_the_checkpoints(tmp_path):
    with gradkv.open(job="j", data_dir=tmp_path) as kv:
        scheduled, by_hand = both = modules(kv, ["scheduled", "by hand"])
        by_hand.table.configure(lr=3)
        kv.checkpoint()
        scheduled.optimizer.param_groups[0]["lr"] = 5
        for _ in range(2):
            sum(module(torch.tensor(1)) for module in both).backward()
            assert [module.table.pull(1).item() for module in both] == [-5, -3]
            kv.restore()


def test_the_example_learns_from_wordnet(daemon):
    """The largest of the categories has 12% of the definitions."""
    script = ROOT / "client/examples/torch_embedding.py"
    output = torchrun(2, script, "--steps", 30, GRADKV_SERVERS=daemon())
    assert float(re.search(r"test accuracy ([\d.]+)%", output)[1]) > 30
