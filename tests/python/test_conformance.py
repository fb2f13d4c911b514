"""Whatever works with torch.optim and torch.nn gives the same result here, or is refused."""

import copy
import inspect
import io

import conformance_models as models
import pytest
import torch
from conformance import PEERS, WIDTH, build, conform, exported, noise, on_gradkv
from conformance_models import batch_norm, linear, plain
from conftest import Job
from torch import nn
from torch.nn.utils import prune
from torch.optim import lr_scheduler, swa_utils
from torch.testing import assert_close

import gradkv


def public_methods(kind):
    return {name for name in dir(kind) if name[0] != "_" and inspect.isroutine(getattr(kind, name))}


def assert_same(got, expected):
    assert_close(got, dict(expected), rtol=0, atol=0, check_dtype=False, check_stride=False)


def unwrapped(model):
    return getattr(model, "_orig_mod", model)


def widened(state):
    """PyTorch compares no float8."""
    return {n: t.float() if t.dtype == torch.float8_e4m3fn else t for n, t in state.items()}


# ---- Families of models


@pytest.mark.parametrize("family", models.FAMILIES)
def test_a_family_trains_exports_and_resumes(ps, tmp_path, family):
    size = 1 if "compiled" in family.__name__ else 2  # the compiler does not expect threads
    options = {"kind": "sgd", "lr": 0.1, "momentum": 0.9}

    def script(rank):
        model = build(family)
        rank.train(model, rank.optimizer(model, **options), steps=3)
        return widened(unwrapped(model).state_dict())

    def resume(rank):
        model = build(family, seed=1 + rank.number)
        rank.optimizer(model, **options)
        return widened(unwrapped(model).state_dict())

    trained = conform(ps, script, size)
    fresh = unwrapped(build(family, seed=1))
    fresh.load_state_dict(exported(ps, tmp_path), strict=True)
    assert_same(widened(fresh.state_dict()), trained)
    for resumed in on_gradkv(ps, resume, size):
        assert_same(resumed, trained)


@pytest.mark.parametrize("family", [models.Tied, models.frozen, models.quantization_aware])
def test_a_family_trains_without_servers(family):
    def script(rank):
        model = build(family)
        return rank.train(model, rank.optimizer(model, kind="sgd", lr=0.1), steps=3)

    conform(Job(), script)


# ---- The methods of a module, between two steps


def load(model, **how):
    return model.load_state_dict(build(batch_norm, seed=5).state_dict(), **how)


def halve(_, *tensors):
    """A hook, for the last of its arguments."""
    last = tensors[-1]
    return tuple(t if t is None else t / 2 for t in last) if isinstance(last, tuple) else last / 2


def rename(_, state, *__):
    state["renamed"] = state.pop("3.bias")


def fill(module):
    if isinstance(module, nn.Linear):
        module.weight.data.fill_(0.25)


def through(method, *arguments):
    """Changes what one of the getters gives."""

    def change(model):
        given = getattr(model, method)(*arguments)
        if arguments:
            given = [given]
        for item in given.items() if isinstance(given, dict) else given:
            one = item[1] if isinstance(item, tuple) else item
            for tensor in one.parameters() if isinstance(one, nn.Module) else [one]:
                tensor.data += 1

    return change


def to_empty(model):
    load(model.to_empty(device="cpu"))


def compile_in_place(model):
    model[2].compile(backend="eager", disable=True)


def ignore(*_):
    pass


MODULE_CALLS = {
    "add_module": lambda m: m.add_module("more", build(batch_norm)),
    "apply": lambda m: m.apply(fill),
    "compile": compile_in_place,
    "cpu": lambda m: m.cpu(),
    "eval": lambda m: m.eval(),
    "extra_repr": repr,
    "float": lambda m: m.float(),
    "forward": lambda m: m.forward(noise(3, WIDTH)),
    "get_buffer": through("get_buffer", "1.running_mean"),
    "get_parameter": through("get_parameter", "0.weight"),
    "get_submodule": through("get_submodule", "3"),
    "load_state_dict": load,
    "register_backward_hook": lambda m: m[2].register_backward_hook(ignore),
    "register_buffer": lambda m: m.register_buffer("late", noise(2)),
    "register_forward_hook": lambda m: m[2].register_forward_hook(halve),
    "register_forward_pre_hook": lambda m: m[2].register_forward_pre_hook(halve),
    "register_full_backward_hook": lambda m: m[2].register_full_backward_hook(halve),
    "register_full_backward_pre_hook": lambda m: m[2].register_full_backward_pre_hook(halve),
    "register_load_state_dict_post_hook": lambda m: (
        m.register_load_state_dict_post_hook(lambda m, _: fill(m[0])),
        load(m),
    ),
    "register_load_state_dict_pre_hook": lambda m: (
        m.register_load_state_dict_pre_hook(lambda _, state, *__: state["3.bias"].zero_()),
        load(m),
    ),
    "register_module": lambda m: m[2].register_module("more", build(linear)),
    "register_parameter": lambda m: m.register_parameter("late", nn.Parameter(noise(2))),
    "register_state_dict_post_hook": lambda m: m.register_state_dict_post_hook(ignore),
    "register_state_dict_pre_hook": lambda m: m.register_state_dict_pre_hook(ignore),
    "requires_grad_": lambda m: m[0].requires_grad_(False),
    "set_submodule": lambda m: m.set_submodule("3", build(linear, seed=5)),
    "share_memory": lambda m: m.share_memory(),
    "to": lambda m: m.to("cpu", torch.float32),
    "to_empty": to_empty,
    "train": lambda m: m[1].train(False),
    "zero_grad": lambda m: m.zero_grad(set_to_none=False),
    **{
        name: through(name)
        for kind in ("buffers", "children", "modules", "parameters")
        for name in (kind, f"named_{kind}", "state_dict")
    },
}
OTHER_CHANGES = {
    "assigned": lambda m: load(m, assign=True),
    "clamped": lambda m: [p.data.clamp_(-0.1, 0.1) for p in m.parameters()],
    "inserted": lambda m: m.insert(0, build(linear, seed=5)),
    "pruned": lambda m: prune.l1_unstructured(m[0], "weight", 0.5),
    "removed": lambda m: m.pop(1),
    "tied": lambda m: setattr(m[3], "weight", m[0].weight),
}
CASTS = {"bfloat16": (), "double": (), "half": (), "type": (torch.float64,)}
NEED_A_DEVICE = {"cuda", "ipu", "mtia", "xpu"}
EXTRA_STATE = {"get_extra_state", "set_extra_state"}


def test_every_method_of_a_module_is_accounted_for():
    assert public_methods(nn.Module) == {*MODULE_CALLS, *CASTS, *NEED_A_DEVICE, *EXTRA_STATE}


@pytest.mark.filterwarnings("ignore:.*backward hook")
@pytest.mark.parametrize("name", MODULE_CALLS | OTHER_CHANGES)
def test_a_change_of_the_module_between_steps(ps, tmp_path, name):
    def script(rank):
        model = build(batch_norm)
        optimizer = rank.optimizer(model, kind="sgd", lr=0.1, momentum=0.9)
        rank.train(model, optimizer, steps=1)
        (MODULE_CALLS | OTHER_CHANGES)[name](model)
        return rank.train(model, optimizer)

    trained = conform(ps, script)
    assert_same(exported(ps, tmp_path), trained)


@pytest.mark.parametrize("name", CASTS)
def test_a_cast_is_refused_until_there_is_a_new_optimizer(ps, name):
    def script(rank):
        model = build(plain)
        optimizer = rank.optimizer(model, kind="sgd", lr=0.1)
        before = copy.deepcopy(getattr(model, name)(*CASTS[name]).state_dict())
        with pytest.raises(gradkv.InvalidError, match=r"'0.weight' was torch.float32.*make a new"):
            rank.train(model, optimizer)
        optimizer = rank.optimizer(model, kind="sgd", lr=0.5)
        for parameter in model.parameters():
            parameter.grad = 2 * parameter.detach()
        optimizer.step()
        assert_same(model.state_dict(), {n: torch.zeros_like(t) for n, t in before.items()})

    on_gradkv(ps, script)


def test_what_no_key_can_hold_stays_with_its_rank(ps, caplog):
    class Odd(nn.Linear):
        def get_extra_state(self):
            return {"vocabulary": "small"}

    def script(rank):
        model = build(lambda: Odd(WIDTH, WIDTH))
        model.register_buffer("graph", torch.eye(3).to_sparse())
        model.register_buffer("positions", torch.arange(3).expand(2, 3))
        trained = rank.train(model, rank.optimizer(model))
        assert trained.pop("_extra_state") == {"vocabulary": "small"}
        return trained

    conform(ps, script, size=1)
    assert caplog.text.count("no key can hold 'graph', '_extra_state' of the state_dict") == 1


def test_hooks_that_rename_the_state_dict_are_followed(ps, tmp_path):
    def script(rank):
        model = build(batch_norm)
        model.register_state_dict_post_hook(rename)
        return rank.train(model, rank.optimizer(model))

    trained = conform(ps, script)
    assert "renamed" in trained
    assert_same(exported(ps, tmp_path), trained)


# ---- The methods of an optimizer


def numbers(state_dict):
    """What torch.optim's state_dict and ours have in common."""
    common = "params", "lr", "weight_decay", "betas", "momentum", "eps", "maximize"
    groups = [
        {name: torch.as_tensor(group[name]).float() for name in common if name in group}
        for group in state_dict["param_groups"]
    ]
    return copy.deepcopy([state_dict["state"], groups])


def add_param_group(rank, model, optimizer):
    model[0].requires_grad_(True)
    optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.2})
    model.append(build(linear))
    optimizer.add_param_group({"params": model[-1].parameters(), "betas": (0.5, 0.6)})


def load_state_dict(rank, model, optimizer):
    saved = copy.deepcopy(optimizer.state_dict())
    optimizer.param_groups[0]["lr"] = 0.3
    rank.train(model, optimizer)
    optimizer.load_state_dict(saved)


def step(rank, model, optimizer):
    def closure():
        optimizer.zero_grad()
        (loss := rank.loss(model)).backward()
        return loss.detach()

    return optimizer.step(closure)


def zero_grad(rank, model, optimizer):
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    optimizer.zero_grad()
    optimizer.step()


def on_step(method):
    def register(rank, model, optimizer):
        getattr(optimizer, method)(lambda *_: fill(model[2]))

    return register


def on_state(method):
    def hook(optimizer, state_dict=None):
        for entry in (state_dict["state"] if state_dict else optimizer.state).values():
            entry["exp_avg"] = entry["exp_avg"] / 2

    def register(rank, model, optimizer):
        getattr(optimizer, method)(hook)
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))

    return register


def edit_state(rank, model, optimizer):
    optimizer.state[model[2].weight]["exp_avg"].neg_()
    optimizer.state[model[2].bias]["step"] += 5


def wrapper_state(rank, model, optimizer):
    """As Lookahead and SAM do."""
    optimizer.state[model[2].bias]["slow"] = noise(2)


OPTIMIZER_CALLS = {
    **{call.__name__: call for call in (add_param_group, load_state_dict, step, zero_grad)},
    "state_dict": lambda rank, model, optimizer: numbers(optimizer.state_dict()),
    **{name: on_step(name) for name in ("register_step_pre_hook", "register_step_post_hook")},
    **{
        (name := f"register_{what}_{when}_hook"): on_state(name)
        for what in ("state_dict", "load_state_dict")
        for when in ("pre", "post")
    },
}
OTHER_USES = {
    "edit_state": edit_state,
    "wrapper_state": wrapper_state,
    "clear_state": lambda rank, model, optimizer: optimizer.state.clear(),
    "delete_state": lambda rank, model, optimizer: optimizer.state.pop(model[2].bias) and None,
    "tensor_lr": lambda _, __, optimizer: optimizer.param_groups[0].update(lr=torch.tensor(0.2)),
    "deepcopy": lambda _, __, optimizer: numbers(copy.deepcopy(optimizer).state_dict()),
}


def test_every_method_of_an_optimizer_is_accounted_for():
    # The one that is left wraps `step` in the hooks.
    assert public_methods(torch.optim.Optimizer) == {*OPTIMIZER_CALLS, "profile_hook_step"}


@pytest.mark.parametrize("name", OPTIMIZER_CALLS | OTHER_USES)
def test_a_use_of_the_optimizer_between_steps(ps, name):
    def script(rank):
        model = build(plain)
        model[0].requires_grad_(False)
        optimizer = rank.optimizer(model, lr=0.05)
        rank.train(model, optimizer)
        returned = (OPTIMIZER_CALLS | OTHER_USES)[name](rank, model, optimizer)
        return returned, rank.train(model, optimizer), numbers(optimizer.state_dict())

    conform(ps, script)


VARIANTS = [
    ("sgd", {}),
    ("sgd", {"momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1}),
    ("sgd", {"momentum": 0.9, "nesterov": True, "maximize": True}),
    ("adam", {"amsgrad": True, "foreach": True}),
    ("adamw", {"betas": (0.8, 0.9), "fused": False}),
    ("adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5}),
    ("rmsprop", {"momentum": 0.5, "centered": True}),
]


@pytest.mark.parametrize(("kind", "options"), VARIANTS)
def test_state_goes_from_torch_to_gradkv_and_back(job, kind, options):
    def move(source, target):
        torch.save(source.state_dict(), file := io.BytesIO())
        target.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        return target

    def script(rank):
        model = build(plain)
        before, after = (PEERS[kind](model.parameters(), lr=lr, **options) for lr in (0.02, 1))
        ours = rank.optimizer(model, kind=kind, lr=1, **options)
        rank.train(model, before)
        rank.train(model, move(before, ours))
        return numbers(ours.state_dict()), rank.train(model, move(ours, after))

    conform(job, script, size=1)


@pytest.mark.parametrize(("kind", "options"), VARIANTS)
def test_a_fresh_state_dict_starts_the_state_again(ps, kind, options):
    """As a search for the learning rate does."""

    def script(rank):
        model = build(plain)
        optimizer = rank.optimizer(model, kind=kind, lr=0.05, **options)
        for fresh in optimizer, PEERS[kind](model.parameters(), lr=0.02, **options):
            saved = copy.deepcopy(fresh.state_dict())
            rank.train(model, optimizer)
            optimizer.load_state_dict(saved)
        return rank.train(model, optimizer)

    conform(ps, script)


def test_a_second_optimizer_starts_afresh(ps, tmp_path):
    def script(rank):
        model = build(models.frozen)
        rank.train(model, rank.optimizer(model, lr=0.05))
        rank.train(model, rank.optimizer(model, lr=0.05))
        model.requires_grad_(True)[3].requires_grad_(False)
        optimizer = rank.optimizer(model, kind="sgd", lr=0.1, momentum=0.5)
        fill(model[3])
        return rank.train(model, optimizer)

    trained = conform(ps, script)
    assert_same(exported(ps, tmp_path), trained)


@pytest.mark.parametrize("limit", [0.3, torch.inf])
def test_clipping_is_by_the_norm_of_the_mean_over_all_groups(job, limit):
    def script(rank):
        model = build(lambda: nn.Sequential(batch_norm(), models.Recurrent()))
        groups = [{"params": part.parameters()} for part in model]
        optimizer = rank.optimizer(model, groups, "sgd", lr=0.5, max_grad_norm=limit)
        return [(rank.train(model, optimizer, steps=1), optimizer.grad_norm) for _ in range(3)]

    assert conform(job, script)[0][1] > 0.3


@pytest.mark.parametrize("prefix", ["", "second."])
def test_two_optimizers_take_turns_on_one_model(job, prefix):
    """Under two prefixes they may both train a parameter."""

    def script(rank):
        model = build(plain)
        first = rank.optimizer(model, model[0].parameters(), lr=0.05)
        second = rank.optimizer(model, (model if prefix else model[2]).parameters(), prefix=prefix)
        return [rank.train(model, optimizer, steps=1) for optimizer in [first, second] * 2]

    conform(job, script)


@pytest.mark.parametrize("stepped", [0, 2])
def test_autograd_hears_of_the_parameters_that_a_step_updates_and_no_others(ps, stepped):
    def script(rank):
        model = build(plain)
        model.register_buffer("mask", torch.ones(WIDTH))
        optimizer = rank.optimizer(model)
        inputs = noise(WIDTH).requires_grad_()
        output = (model[0](inputs) * model.mask).sum()
        model[stepped].weight.grad = noise(WIDTH, WIDTH)
        optimizer.step()
        if stepped == 0:
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                output.backward()
            return None
        return torch.autograd.grad(output, inputs)

    conform(ps, script)


# ---- Schedulers

SCHEDULERS = {
    "ChainedScheduler": lambda o: [[lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)]],
    "ConstantLR": lambda o: [o, 0.5, 2],
    "CosineAnnealingLR": lambda o: [o, 5],
    "CosineAnnealingWarmRestarts": lambda o: [o, 2],
    "CyclicLR": lambda o: [o, 0.01, 0.1, 2],
    "ExponentialLR": lambda o: [o, 0.5],
    "LambdaLR": lambda o: [o, [lambda step: step / 5, lambda step: 1 / (1 + step)]],
    "LinearLR": lambda o: [o],
    "MultiStepLR": lambda o: [o, [1, 3]],
    "MultiplicativeLR": lambda o: [o, lambda _: 0.7],
    "OneCycleLR": lambda o: [o, 0.1, 8],
    "PolynomialLR": lambda o: [o, 3],
    "ReduceLROnPlateau": lambda o: [o, "min", 0.5, 0],
    "SequentialLR": lambda o: [o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 1)], [2]],
    "StepLR": lambda o: [o, 2],
    "SWALR": lambda o: [o, 0.01, 3],
}


def test_every_scheduler_is_accounted_for():
    assert {*lr_scheduler.__all__, "SWALR"} == {*SCHEDULERS, "LRScheduler"}


@pytest.mark.parametrize("kind", ["sgd", "adamw"])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler(name, kind):
    def script(rank):
        model = build(plain)
        groups = [{"params": model[0].parameters(), "lr": 0.1}, {"params": model[2].parameters()}]
        optimizer = rank.optimizer(model, groups, kind, lr=0.05)
        scheduler = getattr(lr_scheduler, name, swa_utils.SWALR)(*SCHEDULERS[name](optimizer))
        for step in range(5):
            trained = rank.train(model, optimizer, steps=1)
            scheduler.step(*[step] * (name == "ReduceLROnPlateau"))
        return trained, optimizer.defaults["lr"]

    conform(Job(), script, size=1)
