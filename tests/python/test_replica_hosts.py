"""Replicas on hosts made of network namespaces: relays, and links that are cut without a word."""

import contextlib
import itertools

import numpy as np
import pytest
from conftest import until
from hosts import Network, Processes, assert_same, forks
from replicated import (
    Cluster,
    checkpoints,
    collectives,
    counting,
    running_etcd,
    table,
    training,
)

import gradkv

# The first three hosts have a server each, the next two have workers, and etcd is at the switch.
NAMES = ["s0", "s1", "s2", "w0", "w1"]
TIMEOUT_S = 2
NOBODYS_LINK_ADDRESS = "02:00:00:00:00:01"


class Site:
    def __init__(self, network, job):
        self.job = job
        self.hosts = dict(zip(NAMES, network.hosts, strict=False)) | {"etcd": network.switch}
        self.workers = [self.hosts["w0"], self.hosts["w1"]]
        self._cuts = []

    def _neighbour(self, verb, source, sink):
        device = "switch" if source == "etcd" else "eth0"
        where = f"{self.hosts[sink].address} dev {device} lladdr {NOBODYS_LINK_ADDRESS}"
        self.hosts[source].ip(f"neighbour {verb} {where}")

    def cut(self, cuts):
        """After "a b>c" nothing from a or b reaches c. "a b|c" cuts both ways."""
        for cut in cuts.split(","):
            sources, sinks = (side.split() for side in cut.replace("|", ">").split(">"))
            for pair in itertools.product(sources, sinks):
                self._cuts += [pair, pair[::-1]] if "|" in cut else [pair]
        for pair in self._cuts:
            self._neighbour("replace", *pair)

    def heal(self):
        while self._cuts:
            self._neighbour("delete", *self._cuts.pop())

    def on(self, name, program):
        with Processes([self.hosts[name]], lambda _: program()) as process:
            return process.results()[0]


@pytest.fixture
def site(tmp_path):
    with Network(tmp_path) as network, running_etcd(tmp_path, network.switch) as etcd:
        job = Cluster(tmp_path, etcd, network.hosts[:3], insecure=True, peer_timeout=TIMEOUT_S)
        job.options |= {"slots": 3, "timeout": TIMEOUT_S}
        for daemon in job.daemons:
            daemon.flags["peers"] = job.options["servers"]
        with contextlib.closing(job):
            job.start()
            yield Site(network, job)


def test_hosts_that_sum_for_their_ranks_outlive_a_server(site):
    how = {"host_reduce": "auto", "deterministic": False}
    with training(site.job, [counting, collectives, table], hosts=site.workers * 2, **how) as run:
        site.job.daemons[0].kill()
        run.until(lambda: site.job.is_redundant_without(site.job.daemons[0]))
        run.go_on()
        run.finish()


@pytest.mark.parametrize(
    "cuts",
    [
        "s0 | s1 s2 w0 w1 etcd",
        "s0 > s1 s2 w0 w1 etcd",
        "s1 s2 w0 w1 etcd > s0",
        "s0 | s1",
        "s0 > s1 etcd",
    ],
)
def test_a_run_goes_on_while_a_server_is_cut_off_and_after(site, cuts):
    """`counting` checks every sum."""
    with training(site.job, [counting, checkpoints], hosts=site.workers) as run:
        site.cut(cuts)
        run.until(lambda: not site.job.is_settled())
        run.go_on()
        site.heal()
        run.until(site.job.is_settled)
        run.go_on()
        run.finish()


@pytest.mark.parametrize("cuts", ["w0 > s0", "s0 w0 | s1 s2 w1 etcd"])
def test_a_run_ends_by_name_when_a_worker_cannot_reach_a_primary(site, cuts):
    with training(site.job, [counting], hosts=site.workers, stall_timeout=3 * TIMEOUT_S) as run:
        site.cut(cuts)
        cut_off, other = run.outcomes()
    assert isinstance(cut_off.error, gradkv.LostError)
    assert isinstance(other.error, gradkv.LostError)
    assert "rank 0" in str(other.error)


def test_a_primary_that_is_cut_off_with_a_client_acknowledges_nothing_that_is_lost(site):
    """Clients on both sides write keys of their own, some of which are in the cut-off slot."""
    job, written, ends = site.job, forks.RawArray("i", 2), forks.RawValue("i")

    def write(side):
        with contextlib.suppress(gradkv.LostError), job.observe(reconnect=False) as kv:
            while not ends.value:
                kv.set(f"{side}-{written[side]}", np.array([written[side]], np.float32))
                written[side] += 1

    def check():
        with job.observe(connect_timeout=30) as kv:
            for side, count in enumerate(written):
                assert_same(
                    np.concatenate(kv.pull([f"{side}-{i}" for i in range(count)])), range(count)
                )

    site.on("w1", lambda: job.open().close())
    until(job.is_settled)
    with Processes(site.workers, write) as writers:
        until(lambda: min(written) > 10)
        site.cut("s0 w0 | s1 s2 w1 etcd")
        until(lambda: job.is_redundant_without(job.daemons[0]))
        before = written[1]
        until(lambda: written[1] > before + 10)
        ends.value = True
        site.heal()
        writers.results()
    site.on("w1", check)
