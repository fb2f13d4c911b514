"""What the ranks of test_release.py do. It runs under the release's package as well as this tree's,
so it uses only what the release has.

As a script it takes a pickled list of (program, arguments, options) in hex, and calls each program
in a thread with a store. It writes their results or gradkv.Errors, pickled, to standard output.
"""

import os
import pickle
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import gradkv

LARGE = 140_003  # several chunks on every lane
LR, DIM = 0.01, 8
DENSE = {
    "adam": (LARGE, {"optimizer": "adam", "lr": LR}),
    "coded": (40_001, {"optimizer": "adam", "lr": LR, "codec": "1bit", "pull_codec": "int8"}),
}
IDS = np.arange(200, dtype=np.uint64) * np.uint64(0x0123456789ABCDE)


def noise(shape, *seed):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def initial(name):
    return noise(DENSE[name][0], 0)


def gradient(name, step, rank):
    return noise(DENSE[name][0], 1, step, rank)


def row_gradients(step, rank):
    """Places in IDS, some of them repeated, and a gradient for each."""
    places = np.random.default_rng([2, step, rank]).integers(len(IDS), size=60)
    return places, noise((len(places), DIM), 3, step, rank)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def contents(kv):
    """Each key's counts, and every array that the servers keep of it."""

    def read(key, array):
        if key.is_table:
            return kv.table(key.name).pull(IDS, array=array)
        return kv.pull(key.name, array=array)

    return {
        key.name: {"version": key.version, "steps": key.steps, "shape": key.shape}
        | {array: read(key, array) for array in key.arrays}
        for key in kv.stats()
    }


def train(kv, until, checkpoint_at=(), restore=True, dies=False):
    """Returns the state that was restored and what the job ends with, unless the rank `dies`."""
    for name, (_, options) in DENSE.items():
        kv.init(name, initial(name), **options)
    table = kv.table("table", DIM, init="zeros", optimizer="adagrad", lr=LR)
    state = kv.restore() if restore else None
    for step in range(kv.stat("adam").version, until):
        if step == 1:
            kv.configure("adam", lr=LR / 2)
        kv.pushpull(list(DENSE), [gradient(name, step, kv.rank) for name in DENSE])
        places, rows = row_gradients(step, kv.rank)
        table.push(IDS[places], rows)
        table.pull(IDS)
        if step + 1 in checkpoint_at:
            kv.checkpoint(b"step %d of rank %d" % (step + 1, kv.rank), range(kv.size))
    result = state, contents(kv)
    kv.barrier()
    if dies:
        die()
    kv.barrier()
    return result


def resume(kv, until):
    """Returns what `open` alone has left in the job, and what training then gives."""
    return contents(kv), train(kv, until)


def history(kv, stops):
    return {steps: train(kv, steps, restore=False)[1] for steps in stops}


def read(kv, key):
    return kv.pull(key)


def rewind(kv):
    """Restores in the middle of a run, from a checkpoint with one state, written meanwhile."""
    train(kv, 2)
    written = kv.checkpoint(b"shared", wait=False)
    train(kv, 4, restore=False)
    written.wait()
    return kv.restore(), contents(kv), train(kv, 6, restore=False)[1]


def collectives(kv):
    mine = np.arange(LARGE, dtype=np.float32) % 64 + kv.rank
    ragged = np.full(kv.rank * 40_000, kv.rank, np.int32)
    results = {
        "sum": kv.allreduce("sum", mine.copy()),
        "max": kv.allreduce("max", mine.astype(np.int64), reduce="max"),
        "mean": kv.allreduce("mean", mine.copy(), weight=kv.rank + 1, reduce="mean"),
        "bf16": kv.allreduce("bf16", mine + 2**-12, codec="bf16", zstd=True),
        "broadcast": kv.broadcast("broadcast", mine.copy(), root=1),
        "gather": kv.gather("gather", ragged, root=2),
        "allgather": kv.allgather("allgather", ragged),
        "allgather again": kv.allgather("allgather", b"rank %d" % kv.rank),
    }
    kv.barrier()
    if kv.rank:
        results["without rank 0"] = kv.allreduce("late", np.array([kv.rank]))
    kv.drain()
    return results


def elastic(kv, newcomer=False):
    """Rank 1 dies, and the others regroup. Returns who is who afterwards, and the counts seen."""
    kv.init("count", np.zeros(LARGE, np.float32), optimizer="add", reduce="sum")

    def step():
        return np.unique(kv.pushpull("count", np.ones(LARGE, np.float32))).tolist()

    name, counts = b"newcomer" if newcomer else b"was %d" % kv.rank, []
    if not newcomer:
        counts += step()
        kv.barrier()
        if kv.rank == 1:
            die()
        counts += step()
        kv.regroup()
    counts += step()
    return kv.rank, kv.allgather("names", name), counts


def edit(kv):
    """For an observer, between runs."""
    kv.set("adam", initial("adam"))
    kv.set("new", np.arange(6).reshape(2, 3))
    kv.delete("coded")
    kv.table("table").set(IDS[:2], np.ones((2, DIM), np.float32))


def survey(kv):
    """For an observer."""
    jobs = [(job.name, job.state, job.keys) for job in kv.jobs()]
    return jobs, [one.problem for one in kv.checkpoints(verify=True)], contents(kv)


def watch(kv, version):
    """For an observer: the distinct values of 'w' past that version, and the ranks' states."""
    values = np.unique(kv.pull("w", newer_than=version)).tolist()
    return values, [rank.state for rank in kv.jobs()[0].ranks]


def declare_sparse(kv):
    kv.init("w", np.zeros(LARGE, "f"), optimizer="add", reduce="sum", codec="topk", ratio=0.25)


def hold_back(kv):
    """Takes a checkpoint in which the codec has yet to send three quarters of each gradient."""
    declare_sparse(kv)
    kv.push("w", noise(LARGE, kv.rank))
    kv.checkpoint()


def fine_tune(kv, steps, seed=0, with_torch=False):
    """A model with all that the release did not name as its state_dict does."""
    import torch
    from torch import nn
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    from gradkv.torch import Optimizer

    torch.manual_seed(seed)
    layers = [nn.Linear(3, 3, bias=False) for _ in range(4)]
    layers[0].requires_grad_(False)
    layers[3].weight = layers[2].weight
    model = nn.Sequential(layers[0], checkpoint_wrapper(layers[1]), nn.BatchNorm1d(3), *layers[2:])
    if with_torch:
        optimizer = torch.optim.Adam(model.parameters(), lr=LR)
    else:
        saved = kv.restore()
        optimizer = Optimizer(kv, model, optimizer="adam", lr=LR)
        if saved:
            optimizer.load_state_dict(pickle.loads(saved))
    for step in steps:
        optimizer.zero_grad()
        model(torch.from_numpy(noise((5, 3), step))).sin().sum().backward()
        optimizer.step()
    if not with_torch:
        kv.checkpoint(pickle.dumps(optimizer.state_dict()))
    return {name: tensor.numpy() for name, tensor in model.state_dict().items()}


def origin(kv):
    return gradkv.__file__


def attempt(program, arguments, options):
    try:
        with gradkv.open(**options) as kv:
            return globals()[program](kv, **arguments)
    except gradkv.Error as error:
        return error


if __name__ == "__main__":
    orders = pickle.loads(bytes.fromhex(sys.argv[1]))
    with ThreadPoolExecutor(len(orders)) as pool:
        pickle.dump(list(pool.map(lambda order: attempt(*order), orders)), sys.stdout.buffer)
