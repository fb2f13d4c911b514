"""Each script runs on torch.nn's embedding modules and on gradkv's, and must give the same."""

import copy
import inspect
import io
import sys

import pytest

import gradkv

torch = pytest.importorskip("torch")
pytest.importorskip("gradkv.torch")

from torch import nn  # noqa: E402
from torch.optim import lr_scheduler  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

ROWS, DIM = 12, 4
KINDS = ["Embedding", "EmbeddingBag", "EmbeddingBagCollection"]
# Under these, a round too many or too few shows in the rows, and so does a gradient's scale.
ADAGRAD = {"lr": 0.3, "lr_decay": 0.5, "initial_accumulator_value": 1}


def initial(seed):
    return torch.randn(ROWS, DIM, generator=torch.Generator().manual_seed(seed))


def ids(step=0):
    return torch.randint(ROWS, (3, 2), generator=torch.Generator().manual_seed(step))


class Bags(nn.ModuleDict):
    def forward(self, batch):
        return {name: self[name](*given) for name, given in batch.items()}


class Net(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.sparse, self.head = sparse, nn.Linear(DIM, 1, bias=False)
        self.head.weight.data.copy_(initial(9)[:1])

    def embed(self, x):
        if not isinstance(self.sparse, Bags | gradkv.torch.EmbeddingBagCollection):
            return self.sparse(x)
        pooled = self.sparse({"a": (x,), "b": (x.flatten(), torch.tensor([0, 1, 4]))})
        return pooled["a"] * pooled["b"]

    def forward(self, x):
        return self.head(self.embed(x)).sin().sum()


class Theirs:
    """What a script works on: `net`, its module `m`, and that module's `optimizer`."""

    def __init__(self, kind):
        def new(kind, seed):
            return getattr(nn, kind).from_pretrained(initial(seed), freeze=False)

        bags = Bags({name: new("EmbeddingBag", seed) for seed, name in enumerate("ab")})
        self.m = bags if kind.endswith("Collection") else new(kind, 0)
        self.net = Net(self.m)
        self.optimizer = torch.optim.Adagrad(self.m.parameters(), **ADAGRAD)

    def rows(self):
        return [weight.detach().float().clone() for weight in self.m.parameters()]

    def train(self, steps=2, net=None):
        for step in range(steps):
            self.optimizer.zero_grad()
            (self.net if net is None else net)(ids(step)).backward()
            self.optimizer.step()


class Ours(Theirs):
    def __init__(self, kind, kv, **options):
        options = {"optimizer": "adagrad", **ADAGRAD, **options}
        if kind.endswith("Collection"):
            self.m = gradkv.torch.EmbeddingBagCollection(kv, {"a": {}, "b": {}}, dim=DIM, **options)
            self.tables = list(self.m.tables.values())
        else:
            self.m = getattr(gradkv.torch, kind)(kv, "a", DIM, **options)
            self.tables = [self.m.table]
        for seed, table in enumerate(self.tables):
            table.set(range(ROWS), initial(seed))
        self.net, self.optimizer = Net(self.m), self.m.optimizer

    def rows(self):
        return [table.pull(torch.arange(ROWS)) for table in self.tables]


SCRIPTS = []


def script(*, auto_step=(True, False), tolerance=1e-5):
    def add(function):
        for auto in auto_step:
            name = f"{function.__name__}-{'auto' if auto else 'manual'}"
            SCRIPTS.append(pytest.param(function, auto, tolerance, id=name))
        return function

    return add


MANUAL = (False,)

# ---- nn.Module's methods


@script()
def modes(s):
    s.net.eval()
    seen = [s.m.training, s.m.train().training, s.m.eval() is s.m]
    s.train()  # eval() does not stop gradients
    return seen


@script()
def freezing(s):
    s.m.requires_grad_(False)
    seen = [s.net.embed(ids()).requires_grad]
    s.train()
    s.m.requires_grad_()
    s.train()
    s.optimizer.zero_grad()
    loss = s.net(ids())
    s.net.apply(lambda module: module.requires_grad_(module is s.net.head))
    loss.backward()
    s.optimizer.step()
    return seen


@script(auto_step=MANUAL)
def a_dropped_batch(s):
    for forget in s.m.zero_grad, s.optimizer.zero_grad, lambda: s.m.zero_grad(set_to_none=False):
        s.net(ids(7)).backward()
        forget()
        s.net(ids(1)).backward()
        s.optimizer.step()


@script()
def casts(s):
    seen = []
    for cast in (
        s.net.double,
        lambda: s.net.to("cpu").cpu().share_memory(),
        s.net.float,
        lambda: s.net.type(torch.float64),
    ):
        cast()
        seen.append(s.net.embed(ids()).detach())
    s.optimizer.load_state_dict(s.optimizer.state_dict())  # which casts PyTorch's state
    s.train()
    return seen


@script(tolerance=2e-2)
def casts_to_16_bits(s):
    """The table keeps float32, so only the outputs are rounded."""
    with torch.no_grad():
        return [s.net.half().embed(ids()), s.net.bfloat16().embed(ids())]


@script()
def saving_and_loading(s):
    s.train()
    saved = copy.deepcopy(s.net.state_dict())
    head = s.net.head.weight.detach().clone()
    s.net.head.weight.data.zero_()
    outcome = s.net.load_state_dict(saved)
    s.train()
    return [head, s.net.head.weight.detach(), len(outcome.missing_keys + outcome.unexpected_keys)]


@script()
def copies(s):
    s.train()
    average, deep = torch.optim.swa_utils.AveragedModel(s.net), copy.deepcopy(s.net)
    average.update_parameters(s.net)
    deep.sparse.requires_grad_(False)
    deep(ids()).backward()
    with torch.no_grad():
        seen = [average(ids()), deep(ids())]
    s.net.sparse = copy.copy(s.m)  # which shares the weight
    s.train()
    return seen


@script()
def hooks(s):
    calls = []

    def note(number):
        return lambda *_: calls.append(number)

    def double(_, __, out):
        return {n: 2 * rows for n, rows in out.items()} if isinstance(out, dict) else 2 * out

    s.m.register_forward_pre_hook(note(1))
    s.m.register_forward_hook(double)
    s.m.register_state_dict_pre_hook(note(2))
    s.m.register_state_dict_post_hook(note(3))
    s.m.register_load_state_dict_pre_hook(note(4))
    s.m.register_load_state_dict_post_hook(note(5))
    s.net.load_state_dict(s.net.state_dict())
    s.train()
    return calls


@script()
def backward_hooks(s):
    seen = []
    with (
        s.m.register_full_backward_pre_hook(lambda _, of_out: tuple(3 * g for g in of_out)),
        s.m.register_full_backward_hook(lambda _, __, of_out: seen.append(of_out[0])),
        pytest.warns(UserWarning),  # that the ids have no gradient, or the output is a dict
    ):
        s.train()
    s.net.register_backward_hook(lambda *_: seen.append(1))
    return seen


@script()
def members_of_its_own(s):
    """As a subclass or a wrapper would add them."""
    m = s.m
    m.register_buffer("count", torch.ones(1))
    m.register_parameter("gain", nn.Parameter(torch.ones(1)))
    m.add_module("first", nn.ReLU())
    m.register_module("second", nn.ReLU())
    m.set_submodule("second", nn.Tanh())
    m.get_parameter("gain").sum().backward()
    m.zero_grad()
    m.requires_grad_(False).double()
    seen = [
        m.gain.grad is None,
        m.gain.requires_grad,
        m.get_buffer("count"),
        [*m.buffers(), *dict(m.named_buffers()).values()],
        dict(m.named_parameters())["gain"] is m.gain and any(p is m.gain for p in m.parameters()),
        m.get_submodule("second") in [*m.children()] and m.second in [*m.modules()],
        dict(m.named_children())["first"] is dict(m.named_modules())["first"],
        m.extra_repr() in repr(m),
    ]
    del m.gain
    for call in m.get_extra_state, lambda: m.set_extra_state(None):
        with pytest.raises(RuntimeError, match="should never be called"):
            call()
    return seen


# ---- Autograd


@script()
def without_gradients(s):
    seen = []
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            seen += [s.net.embed(ids()).clone(), s.net.embed(ids()).requires_grad]
        s.net(ids(5))  # and a forward pass that nothing follows
        s.train()
    return seen


@script()
def shapes_of_ids(s):
    x = ids().int().T.contiguous().T
    s.net(x).backward()
    s.optimizer.step()
    if isinstance(s.m, nn.Embedding | gradkv.torch.Embedding):
        return [s.m.forward(odd).detach() for odd in (x[0, 0], x[:0], x[None, None])]
    return None


@script()
def changes_in_place(s):
    x = ids()
    s.net.embed(x).mul_(3).relu_().sum().backward()
    x.zero_()
    s.optimizer.step()


@script(auto_step=MANUAL)
def accumulation(s):
    for step in range(2):
        s.optimizer.zero_grad()
        loss = s.net(ids(step))
        loss.backward(retain_graph=True)
        (loss + s.net(ids(3))).backward()
        s.net(ids(4)).backward()
        s.optimizer.step()


@script()
def gradients_of_other_things(s):
    """These reach no weight, and a penalty's gradient does."""
    rows = s.net.embed(ids())
    loss = s.net.head(rows).sin().sum()
    seen = torch.autograd.grad(loss, [rows, s.net.head.weight], retain_graph=True)
    loss.backward(inputs=[s.net.head.weight], retain_graph=True)
    (slope,) = torch.autograd.grad(loss, rows, create_graph=True)
    (loss + slope.square().sum()).backward()
    s.optimizer.step()
    return seen


@script()
def a_backward_pass_that_raises(s):
    def out_of_memory(_):
        raise torch.OutOfMemoryError

    def segment(h):
        return h * s.net(ids(7))

    for run in segment, lambda h: checkpoint(segment, h, use_reentrant=True):
        earlier = torch.ones(1, requires_grad=True) * 1
        earlier.register_hook(out_of_memory)
        with pytest.raises(torch.OutOfMemoryError):
            run(earlier).backward()
        s.net.zero_grad()
        s.net(ids(1)).backward()
        s.optimizer.step()


@script()
def activation_checkpoints(s):
    def segment(h, depth, reentrant):
        h = (h + s.net(ids(depth))).tanh()
        return checkpoint(segment, h, depth - 1, reentrant, use_reentrant=reentrant) if depth else h

    for reentrant, outside_too in (True, False), (True, True), (False, False):
        s.optimizer.zero_grad()
        h = torch.zeros(1, requires_grad=True) + (s.net(ids(5)) if outside_too else 0)
        for depth in 0, 1, 0:
            h = checkpoint(segment, h, depth, reentrant, use_reentrant=reentrant)
        h.backward()
        s.optimizer.step()


@script()
def autocast(s):
    with torch.autocast("cpu"):
        seen = s.net.embed(ids()).detach()
        loss = s.net(ids())
    loss.backward()
    s.optimizer.step()
    return seen


@script(auto_step=MANUAL)
def loss_scaling_and_clipping(s):
    scaler, seen = torch.amp.GradScaler("cpu", init_scale=256), []
    parameters = [p for group in s.optimizer.param_groups for p in group["params"]]
    for step, (factor, clips) in enumerate(
        [(1, False), (3e38, False), (1, True), (3e38, True)] * 2
    ):
        s.optimizer.zero_grad()
        scaler.scale(factor * (s.net(ids(step)) + s.net(ids(step + 1)))).backward()
        if clips:
            scaler.unscale_(s.optimizer)
            norm = nn.utils.clip_grad_norm_(parameters, 0.1)
            seen.append(norm if factor == 1 else norm.isfinite())
        scaler.step(s.optimizer)
        scaler.update()
        seen.append(scaler.get_scale())
    return seen


@script()
def a_closure(s):
    def closure():
        (loss := s.net(ids())).backward()
        return loss.detach()

    return s.optimizer.step(closure)


@script()
def schedulers(s):
    warmup = lr_scheduler.LinearLR(s.optimizer, 0.1, total_iters=2)
    cosine = lr_scheduler.CosineAnnealingLR(s.optimizer, 5)
    scheduler = lr_scheduler.SequentialLR(s.optimizer, [warmup, cosine], [2])
    for step in range(6):
        s.train(1)
        scheduler.step()
        if step == 2:
            s.optimizer.load_state_dict(copy.deepcopy(s.optimizer.state_dict()))
    plateau = lr_scheduler.ReduceLROnPlateau(s.optimizer, patience=0)
    for _ in range(3):
        plateau.step(1)
        s.train(1)
    return s.optimizer.param_groups[0]["lr"]


# ---- Wrappers


@script(auto_step=(True,))
def compiled(s):
    s.train(net=torch.compile(s.net, backend="eager"))
    s.m.compile(backend="eager")
    s.train()


@script()
def under_ddp(s):
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        for options in {}, {"find_unused_parameters": True}:
            s.train(net=nn.parallel.DistributedDataParallel(s.net, **options))
    finally:
        torch.distributed.destroy_process_group()
    return s.net.head.weight.grad


@pytest.fixture
def kv():
    with gradkv.open() as store:
        yield store


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.filterwarnings("ignore:None of the inputs")  # of a checkpoint within another
@pytest.mark.parametrize(("run", "auto_step", "tolerance"), SCRIPTS)
def test_a_script_gives_what_it_does_with_torch_nn(kv, kind, run, auto_step, tolerance):
    ours, theirs = Ours(kind, kv, auto_step=auto_step), Theirs(kind)
    torch.testing.assert_close(
        [run(ours), ours.rows()], [run(theirs), theirs.rows()], atol=tolerance, rtol=tolerance
    )


def test_the_scripts_call_every_public_method_of_a_module():
    source = inspect.getsource(sys.modules[__name__])
    public = {name for name, _ in inspect.getmembers(nn.Module, callable) if name[0] != "_"}
    unused = {name for name in public if f".{name}" not in source}
    assert unused <= {"T_destination", "cuda", "ipu", "mtia", "xpu"}


@pytest.mark.parametrize("kind", KINDS)
def test_what_follows_from_having_no_parameters(kv, kind):
    """A parent's methods that go over its parameters pass the module by."""
    s, theirs = Ours(kind, kv, auto_step=False), Theirs(kind)
    assert [*s.net.state_dict()] == [*dict(s.net.named_parameters())] == ["head.weight"]
    s.net.requires_grad_(False)(ids(0)).backward()
    s.net.zero_grad()
    s.m.step()
    theirs.train(1)
    torch.testing.assert_close(s.rows(), theirs.rows())

    before = s.net.embed(ids())
    s.m.to("meta").to_empty(device="cpu")
    assert torch.equal(s.net.embed(ids()), before)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_what_cannot_work_is_refused_with_the_reason(kv, kind, caplog):
    s, scaler = Ours(kind, kv), torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(1))
    twin = copy.deepcopy(s.net)
    assert "not copied or averaged" in caplog.text
    with_moments = {**s.optimizer.state_dict(), "state": {0: {"sum": initial(0)}}}
    for error, words, call in [
        (AttributeError, "rows are in a table", lambda: s.m.weight),
        (RuntimeError, "Unexpected key", lambda: s.m.load_state_dict({"weight": initial(0)})),
        (gradkv.InvalidError, "pickled", lambda: torch.save(s.net, io.BytesIO())),
        (gradkv.UnsupportedError, "a trace cannot", lambda: torch.jit.trace(s.net, ids())),
        (gradkv.InvalidError, "integers", lambda: s.net(ids().float())),
        (gradkv.InvalidError, "is a copy", lambda: twin(ids()).backward()),
        (gradkv.InvalidError, "already trained", twin.sparse.requires_grad_),
        (gradkv.InvalidError, "auto_step=False", s.m.step),
        (gradkv.InvalidError, "auto_step=False", lambda: scaler.step(s.optimizer)),
        (gradkv.InvalidError, "only its tables", lambda: s.optimizer.add_param_group({})),
        (gradkv.InvalidError, "in the job", lambda: s.optimizer.load_state_dict(with_moments)),
    ]:
        with pytest.raises(error, match=words):
            call()
    torch.testing.assert_close(s.rows(), Theirs(kind).rows())
