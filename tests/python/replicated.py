"""A job on daemons that share an etcd, and training that goes on while a test harms them."""

import contextlib
import io
import logging
import os
import signal
import struct
import subprocess
import tempfile
import zlib
from dataclasses import dataclass

import numpy as np
from cli_support import environment
from conftest import BIN, PATIENCE_S, Job, free_port, until
from etcd_keys import get_from_etcd, put_in_etcd
from etcd_server import Etcd
from hosts import LOOPBACK, Processes, assert_same, data, forks, total

import gradkv


@contextlib.contextmanager
def running_etcd(folder, host=LOOPBACK):
    etcd = Etcd(folder, host)
    try:
        etcd.restart()
        yield etcd
    finally:
        etcd.kill()


class Daemon:
    """A gradkvd that keeps its address and its data directory from one start to the next."""

    def __init__(self, folder, host, flags):
        self.host, self.address = host, f"{host.address}:{free_port()}"
        self.data_dir, self._log = folder / self.address, folder / f"{self.address}.log"
        self.flags = {"listen": self.address, "data_dir": self.data_dir, "threads": 1, **flags}
        self.process = None

    def start(self):
        words = [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
            for name, value in self.flags.items()
            if value is not None
        ]
        with self._log.open("a") as log:
            command = self.host.command(BIN / "gradkvd", *words)
            env = os.environ if self.host is LOOPBACK else environment()
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=env)
        assert self.process.stdout.readline().startswith(b"listening on"), self.log

    @property
    def log(self):
        return self._log.read_text()

    def kill(self):
        if self.process:
            with self.process:
                self.process.kill()

    def stop(self):
        self.process.terminate()
        assert self.process.wait(PATIENCE_S) == 0, self.log
        self.process.stdout.close()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOWAIT)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def __str__(self):
        return self.address


@dataclass
class Slot:
    primary: str
    backup: str | None
    is_in_place: bool


def parse_map(value):
    """The slots of a map as etcd has it, which no frozen or mistaken daemon can misreport."""
    stream = io.BytesIO(value)

    def take(layout):
        return struct.unpack(layout, stream.read(struct.calcsize(layout)))

    server_count, slot_count = take("<20xBHx")
    names = dict(enumerate(take(f"<{take('<I')[0]}s2x")[0].decode() for _ in range(server_count)))
    slots = []
    for (word,) in (take("<I16x") for _ in range(slot_count)):
        primary, backup, *wanted = (names.get(word >> 7 * i & 127) for i in range(4))
        backup = None if word >> 28 & 3 else backup
        slots.append(Slot(primary, backup, [primary, backup] == wanted))
    return slots


class Cluster(Job):
    """A job with replicas=2 on a daemon for each of `hosts`. Its daemons are not yet started."""

    def __init__(self, folder, etcd, hosts=(LOOPBACK,) * 3, **flags):
        self.folder, self.etcd = folder, etcd
        self.daemons = [Daemon(folder, host, flags) for host in hosts]
        super().__init__(self.daemons)
        self.options["replicas"] = 2
        self._map_key = f"/gradkv/{self.name}/{self.name}"
        for daemon in self.daemons:
            daemon.flags |= {"etcd": etcd.urls, "cluster": self.name}

    def start(self):
        for daemon in self.daemons:
            daemon.start()
        return self

    def close(self):
        for daemon in self.daemons:
            daemon.kill()
            if daemon.process:
                print(f"---- {daemon}\n{daemon.log}")  # which pytest shows if the test fails

    def read_map(self):
        return get_from_etcd(self.etcd, self._map_key)

    def write_map(self, value):
        put_in_etcd(self.etcd, self._map_key, value)

    def _read_slots(self, _=None):
        return parse_map(value) if (value := self.read_map()) else []

    def slots(self):
        if self.etcd.host is LOOPBACK:
            return self._read_slots()
        with Processes([self.etcd.host], self._read_slots) as reader:
            return reader.results()[0]

    def primary_of(self, slot):
        address = self.slots()[slot].primary
        return next(daemon for daemon in self.daemons if daemon.address == address)

    def is_redundant_without(self, *daemons):
        absent, slots = {None, *map(str, daemons)}, self.slots()
        return slots and all(not {slot.primary, slot.backup} & absent for slot in slots)

    def is_settled(self):
        slots = self.slots()
        return slots and all(slot.is_in_place for slot in slots)


# A workload declares its keys, and returns a function that does a step and gives its results.

LENGTH = 150_001


def noise(kv, step, count):
    """Gradients whose sums depend on the order."""
    return data(kv.rank, count, step=step) * np.float32(0.37) - np.float32(2.7)


def lossy_adam(kv, max_grad_norm=None):
    shapes = {"w": (LENGTH, "int8", "1bit"), "v": (9001, "topk", "int8"), "b": (7, "bf16", "none")}
    weights = [
        kv.init(key, np.ones(count, np.float32), optimizer="adam", codec=up, pull_codec=down)
        for key, (count, up, down) in shapes.items()
    ]

    def step(number):
        gradients = [noise(kv, number, w.size) + w for w in weights]
        return kv.pushpull([*shapes], gradients, out=weights, max_grad_norm=max_grad_norm)

    return step


def clipping(kv):
    return lossy_adam(kv, max_grad_norm=1.0)


def table(kv):
    rows = kv.table("rows", 16, optimizer="adam", codec="int8")

    def step(number):
        ids = np.random.default_rng([kv.rank, number]).integers(0, 3000, 600)
        pulled = rows.pull(ids)
        rows.push(ids, pulled + noise(kv, number, pulled.size).reshape(pulled.shape))
        return [pulled]

    return step


def counting(kv):
    """In place, so that a frame that is sent again cannot come from the caller's tensor."""
    count = kv.init("count", np.zeros(LENGTH, np.float32), optimizer="add", reduce="sum").copy()

    def step(number):
        count[:] += total(range(kv.size), LENGTH, step=number)
        assert_same(kv.pushpull("count", data(kv.rank, LENGTH, step=number)), count)
        return [count]

    return step


def async_key(kv):
    ones = np.ones(LENGTH, np.float32)
    kv.init("tally", 0 * ones, optimizer="add", reduce="sum", consistency="async")

    def step(number):
        kv.pushpull("tally", ones.copy())
        kv.barrier()
        assert_same(kv.pull("tally"), ones * kv.size * (number + 1))
        kv.barrier()
        return []

    return step


def collectives(kv):
    def step(number):
        own, ranks = data(kv.rank, 60_000, step=number), range(kv.size)
        everyones, sums = [data(r, own.size, step=number) for r in ranks], own.copy()
        assert_same(kv.allreduce("sum", sums), sum(everyones))
        assert_same(kv.reduce_scatter("share", own), np.split(sums, kv.size)[kv.rank])
        assert_same(kv.allgather("all", own), everyones)
        assert_same(kv.broadcast("last", own, root=kv.size - 1), everyones[-1])
        return []

    return step


def checkpoints(kv):
    def step(number):
        kv.checkpoint(b"%d" % (number + 1))
        return []

    return step


def publication(kv):
    tensors = {"w": np.zeros(LENGTH, np.float32)}
    follower = kv.follow("policy", out=tensors) if kv.rank else None

    def step(number):
        if follower:
            follower.update()
            assert_same(tensors["w"], data(0, LENGTH, step=number))
        else:
            assert kv.publish("policy", {"w": data(0, LENGTH, step=number)}) == number + 1
        return []

    return step


@dataclass
class Outcome:
    steps: int = 0
    digest: int = 0  # of every step's results
    error: gradkv.Error | None = None


class Training:
    """A rank on each of `hosts` does the workloads' steps: so many, or until `finish`."""

    def __init__(self, job, workloads, hosts=(LOOPBACK,) * 2, steps=None, **options):
        self._job, self._workloads, self._size = job, workloads, len(hosts)
        self._options = {"deterministic": async_key not in workloads, "host_reduce": "off"}
        self._options |= options
        self._steps = steps
        self._done, self._ends, self._has_ended = (forks.RawValue("i") for _ in range(3))
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115 (__exit__ closes it)
        self._ranks = Processes(hosts, self._rank)

    def _train(self, kv, outcome):
        stages = [workload(kv) for workload in self._workloads]
        while outcome.steps != self._steps:
            for result in (each for stage in stages for each in stage(outcome.steps)):
                outcome.digest = zlib.crc32(result, outcome.digest)
            outcome.steps += 1
            self._done.value = outcome.steps
            if kv.allreduce("ends", np.array(self._ends.value), reduce="max"):
                break

    def _rank(self, rank):
        outcome = Outcome()
        logging.getLogger("gradkv").addHandler(logging.StreamHandler(self._log))
        try:
            with self._job.open(rank, self._size, **self._options) as kv:
                self._train(kv, outcome)
        except gradkv.Error as error:
            outcome.error = error
        finally:
            self._has_ended.value = True
        return outcome

    @property
    def steps_done(self):
        return self._done.value

    @property
    def warnings(self):
        return os.pread(self._log.fileno(), 1 << 20, 0).decode()

    def until(self, condition):
        """Fails at once if a rank does."""
        until(lambda: self._has_ended.value or condition())
        assert not self._has_ended.value, self.outcomes()

    def go_on(self, steps=3):
        goal = self.steps_done + steps
        self.until(lambda: self.steps_done >= goal)

    def outcomes(self):
        return self._ranks.results()

    def finish(self):
        """Lets the ranks end after their step. None of them may have failed."""
        self._ends.value = self._steps is None
        outcomes = self.outcomes()
        assert not any(outcome.error for outcome in outcomes), outcomes
        return outcomes

    def finish_as_on(self, servers):
        """The same, and every step must have given the bits that it does with no replicas."""
        outcomes = self.finish()
        hosts, steps = (LOOPBACK,) * self._size, outcomes[0].steps
        workloads = [each for each in self._workloads if each is not checkpoints]
        with Training(Job(servers), workloads, hosts, steps) as undisturbed:
            assert [o.digest for o in outcomes] == [o.digest for o in undisturbed.finish()]
        return outcomes

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with self._log:
            self._ranks.__exit__(*exception)


@contextlib.contextmanager
def training(job, workloads, **options):
    """A Training that begins once every slot has its backup."""
    with Training(job, workloads, **options) as run:
        run.go_on()
        run.until(job.is_settled)
        yield run
