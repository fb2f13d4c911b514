"""Ranks find those of their own launch, and no others, whatever their hosts are called."""

import logging.handlers
import os

import numpy as np
import pytest
from conftest import PATIENCE_S, compile_library, free_port, in_threads, until
from hosts import Processes, forks, use_names
from mishaps import preloading

import gradkv

HOST_OF_RANK = [0, 0, 1]


@pytest.fixture
def across(network, tmp_path):
    """across(program) runs program(rank) on two hosts, of which the first is called `first`."""

    def run(program, here="127.0.1.1", there=network.hosts[0].address):
        for host, address in enumerate([here, there]):
            (tmp_path / str(host)).write_text(f"127.0.0.1 localhost\n{address} first\n")

        def one_rank(rank):
            use_names(tmp_path / str(HOST_OF_RANK[rank]))
            return program(rank)

        with Processes([network.hosts[host] for host in HOST_OF_RANK], one_rank) as ranks:
            return ranks.results()

    return run


def count_ranks(**options):
    with gradkv.open(**{"connect_timeout": PATIENCE_S / 2} | options) as kv:
        return kv.allreduce("ones", np.ones(10_000))[-1]


def set_variables(**variables):
    os.environ.update({name: str(value) for name, value in variables.items()})


def as_under_torchrun(rank, address, hosts=HOST_OF_RANK):
    set_variables(RANK=rank, WORLD_SIZE=len(hosts), LOCAL_WORLD_SIZE=hosts.count(hosts[rank]))
    set_variables(MASTER_ADDR=address, MASTER_PORT=29500, TORCHELASTIC_RUN_ID="none")


# ---- Names


@pytest.mark.parametrize(
    ("mode", "has_root"), [("allreduce", True), ("hybrid", True), ("hybrid", False)]
)
def test_ranks_meet_on_a_host_whose_own_name_is_loopback(network, across, mode, has_root):
    options = {"mode": mode, "size": 3, "job": "demo", "insecure": True}
    if has_root:
        options["root"] = f"first:{next(network.ports)}"
    if mode == "hybrid":
        address = network.start_server(0, listen="0.0.0.0").address
        options["servers"] = address.replace(network.hosts[0].address, "first")
    assert across(lambda rank: count_ranks(rank=rank, **options)) == [3] * 3


def test_a_root_whose_name_has_only_an_ipv6_address(network, across):
    if not os.path.exists("/proc/net/if_inet6"):
        pytest.skip("this kernel has no IPv6")
    for number, host in enumerate(network.hosts[:2], 1):
        host.ip(f"address add fd78::{number}/64 dev eth0 nodad")
    options = {"size": 3, "root": f"first:{next(network.ports)}", "key_file": str(network.key_file)}
    counts = across(lambda rank: count_ranks(rank=rank, **options), "fd78::1", "fd78::1")
    assert counts == [3] * 3


def test_without_a_key_rank_0_stays_on_loopback_and_says_so(network, across):
    root = f"first:{next(network.ports)}"

    def program(rank):
        said = logging.handlers.BufferingHandler(10)
        logging.getLogger("gradkv").addHandler(said)
        assert rank == 2 or count_ranks(rank=rank, size=2, root=root) == 2
        return [record.getMessage() for record in said.buffer]

    [warning], [], [] = across(program)
    assert "listens on 127.0.1.1:" in warning and "key_file" in warning


def test_a_busy_resolver_is_asked_again_and_a_daemon_warns_of_loopback(tmp_path, daemon, python):
    with preloading(compile_library("busy_resolver", tmp_path)):
        server = daemon(listen="busy.invalid:0", threads=2)
        options = {"servers": server.address.replace("127.0.0.1", "busy.invalid"), "size": 2}
        options |= {"mode": "hybrid", "job": "demo", "root": f"busy.invalid:{free_port()}"}
        ranks = [python(f"gradkv.open(rank={rank}, **{options}).close()") for rank in range(2)]
    outputs = [process.communicate(timeout=PATIENCE_S)[0] for process in ranks]
    assert [process.returncode for process in ranks] == [0, 0], outputs
    assert "--listen: 'busy.invalid' resolves to the loopback address 127.0.0.1" in server.log


# ---- Run ids


def test_torchruns_with_the_same_port_on_two_hosts_stay_apart(network):
    servers, all_have_opened = network.server(2).address, forks.Barrier(4)

    def program(index):
        as_under_torchrun(index % 2, "127.0.0.1", hosts=[0, 0])
        with gradkv.open(servers=servers, connect_timeout=PATIENCE_S / 2) as kv:
            all_have_opened.wait(PATIENCE_S)
            return kv.allreduce("x", np.array([10.0**index]))[0]

    with Processes([network.hosts[index // 2] for index in range(4)], program) as ranks:
        assert ranks.results() == [11, 11, 1100, 1100]


@pytest.mark.parametrize(("mode", "spelling"), [("ps", "first"), ("allreduce", "localhost")])
def test_agents_that_spell_the_address_differently_are_told_a_remedy_that_works(
    network, across, mode, spelling
):
    options = {"insecure": True, "servers": network.server(2).address if mode == "ps" else None}

    def complaint():
        with pytest.raises(gradkv.Error) as caught:
            gradkv.open(connect_timeout=0.1, **options)
        return str(caught.value)

    def program(rank):
        as_under_torchrun(rank, [spelling, network.hosts[0].address][HOST_OF_RANK[rank]])
        until(lambda: "GRADKV_RUN_ID" in complaint())  # on a busy machine it may not get that far
        set_variables(GRADKV_RUN_ID=f"{mode}-{spelling}")
        return count_ranks(**options)

    assert across(program) == [3] * 3


@pytest.mark.parametrize(
    ("options", "warnings"), [({}, 1), ({"job": "named"}, 0), ({"run_id": "mine"}, 0)]
)
def test_ranks_with_no_job_and_no_run_id_are_warned(daemon, caplog, options, warnings):
    servers = daemon().address
    in_threads(2, lambda rank: count_ranks(servers=servers, rank=rank, size=2, **options))
    assert ["GRADKV_RUN_ID" in message for message in caplog.messages] == [True] * warnings


@pytest.mark.parametrize("tasks", ["", "2"])
def test_a_program_in_a_batch_script_runs_alone(monkeypatch, tasks):
    for name, value in {"JOB_ID": "7", "PROCID": "0", "NTASKS": tasks, "NNODES": "2"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert count_ranks() == 1


def test_ranks_that_a_batch_script_numbers_itself_still_meet(monkeypatch):
    variables = {"JOB_ID": str(free_port()), "PROCID": "0", "NTASKS": "2", "NNODES": "1"}
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert in_threads(2, lambda rank: count_ranks(rank=rank)) == [2, 2]
