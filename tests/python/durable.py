"""Jobs that keep checkpoints, and a small training whose every bit depends on what they keep."""

import functools

import numpy as np
from conftest import Job, free_address
from mishaps import addresses, kill

LARGE = 300_007  # several chunks on every lane

# Between them, these keys use each array that a server keeps, and a worker's residuals.
MODEL = {
    "adam": ("float32", (LARGE,), {"optimizer": "adam", "lr": 0.01, "amsgrad": True}),
    "half": ("float16", (70, 1000), {"optimizer": "sgd", "lr": 0.01, "momentum": 0.9}),
    "coded": ("float32", (5000,), {"optimizer": "sgd", "codec": "1bit", "pull_codec": "int4"}),
    "summed": ("float32", (5000,), {"pull_codec": "2bit"}),
    "count": ("int64", (), {"optimizer": "add"}),
    "empty": ("float64", (0, 3), {"optimizer": "adagrad"}),
}


def filled(value, shape=LARGE):
    return np.full(shape, value, np.float32)


def noise(name, *seed):
    dtype, shape, _ = MODEL[name]
    values = np.random.default_rng([len(name), *seed]).standard_normal(shape, np.float32)
    return np.asarray(values * (100 if dtype == "int64" else 1), dtype)


def train(kv, until, checkpoint_at=(), **checkpoint_options):
    """Goes on from the last checkpoint, if any, and returns the bits that it ends with."""
    for name, (_, _, options) in MODEL.items():
        kv.init(name, noise(name), **options)
    kv.restore()
    return take_steps(kv, until, checkpoint_at, **checkpoint_options)


def take_steps(kv, until, checkpoint_at=(), **checkpoint_options):
    for step in range(kv.stat("adam").version, until):
        if step == 2:
            kv.configure("adam", lr=0.003, weight_decay=0.1)
            kv.configure("half", momentum=0.5)
        kv.pushpull(list(MODEL), [noise(name, step, kv.rank) for name in MODEL])
        if step + 1 in checkpoint_at:
            kv.checkpoint(f"step {step + 1}".encode(), **checkpoint_options)
    return bits(kv)


def bits(kv):
    return {
        key.name: (key.version, key.steps, key.options, key.shape, kv.pull(key.name).tobytes())
        for key in kv.stats()
    }


@functools.cache
def unbroken(steps):
    return Job().run(2, lambda kv: train(kv, steps))


class DurableJob(Job):
    """A job with its data in `root`: on daemons of its own, or with none in allreduce mode."""

    def __init__(self, start_daemon, root, servers, **flags):
        self.root, self.daemons, self._start_daemon = root, [None] * servers, start_daemon
        super().__init__(["nowhere"] * servers)
        self.start(**flags)
        if not servers:
            self.options["data_dir"] = root

    def start(self, *which, threads=2, **flags):
        for index in which or range(len(self.daemons)):
            self.daemons[index] = self._start_daemon(
                data_dir=self.root and self.root / f"rank-{index}", threads=threads, **flags
            )
            self.options["servers"] = addresses(self.daemons)

    def stop(self, *which):
        for index in which or range(len(self.daemons)):
            self.daemons[index].stop()

    def kill(self, *which):
        for index in which or range(len(self.daemons)):
            kill(self.daemons[index])

    def files(self, generation):
        """Those of one checkpoint, or of "saved", on all servers."""
        return sorted(self.root.glob(f"*/*/{generation}/*.gkv"))

    def generations(self):
        """The checkpoints of which any server has anything, the newest first."""
        return sorted({path.name for path in self.root.glob("*/*/*-*")}, reverse=True)


class RestartingJob(DurableJob):
    """On two daemons that come back at the same addresses, with their data if there is a `root`."""

    def __init__(self, start_daemon, root=None):
        self._addresses = [free_address() for _ in range(2)]
        super().__init__(start_daemon, root, 2)

    def start(self, *which, **flags):
        for index in which or range(2):
            super().start(index, listen=self._addresses[index], **flags)


def flip_bit(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 0x10
    path.write_bytes(data)
