"""The systems under comparison. Each takes trials and gives the median step of each, in µs."""

import os
import shutil
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

from .crew import Absent, Crew, Failed, Member
from .network import Network, free_ports
from .trials import KIB, MIB, Trial

PEER_SCRIPT = Path(__file__).with_name("peer.py")
MPI_AGENT = Path(__file__).resolve().with_name("mpi_agent")

# The baseline's chunk and window: the best that a sweep found on each kind of link.
SERVER_PACING, ALLREDUCE_PACING = (512 * KIB, MIB), (256 * KIB, 512 * KIB)
SHAPED_PACING = (32 * KIB, 64 * KIB)


@dataclass(frozen=True)
class Setup:
    """What the command line chose."""

    build: Path
    quick: bool
    families: Sequence[str]
    rows: Sequence[str]  # parts of names; none means all
    columns: Sequence[str]
    options: Mapping[str, str]  # for every gradkv worker
    daemon_flags: Sequence[str]
    mxnet_python: Path

    def wants(self, row: str | None = None, column: str | None = None) -> bool:
        return all(
            name is None or not parts or any(part in name for part in parts)
            for name, parts in ((row, self.rows), (column, self.columns))
        )

    def helper(self, name: str) -> Path:
        return self.build / "tests" / "bench" / name

    def program(self, name: str) -> Path:
        return self.build / "bin" / name

    @property
    def python_path(self) -> str:
        """For a rank that imports gradkv and this package."""
        return f"{self.build / 'python'}:{Path(__file__).parents[1]}"


def require_torch() -> None:
    if not find_spec("torch"):
        raise Absent("PyTorch is not installed")


@dataclass(frozen=True)
class Stage:
    """Where one measurement takes place."""

    setup: Setup
    network: Network
    crew: Crew
    workers: int

    @property
    def gloo_variables(self) -> dict[str, object]:
        return {
            "STORE": (self.crew.folder / "store").as_uri(),
            "GLOO_SOCKET_IFNAME": self.network.interface,
            "OMP_NUM_THREADS": 1,  # as torchrun sets it
        }

    def start_ranks(
        self, argv: Sequence[object], env: Mapping[str, object], variable: str = "RANK"
    ) -> list[Member]:
        """Each runs on its host, and has its number in that variable."""
        return [
            self.crew.start(
                f"rank {rank}", self.network.worker(rank).run(*argv), {**env, variable: rank}
            )
            for rank in range(self.workers)
        ]


@dataclass(frozen=True)
class System(ABC):
    family: ClassVar[str]
    title: ClassVar[str]
    servers: int = 0  # none means an allreduce among the workers

    @property
    def label(self) -> str:
        plural = "s" if self.servers > 1 else ""
        role = f"{self.servers} server{plural}" if self.servers else "allreduce"
        return f"{self.title}, {role}"

    @abstractmethod
    def measure(self, stage: Stage, trials: Sequence[Trial]) -> list[float]: ...


def _medians(first_rank: Member) -> list[float]:
    return [line["p50_us"] for line in first_rank.json_lines()]


@dataclass(frozen=True)
class Deployment:
    """gradkv's daemons, running, and the options with which workers find them."""

    stage: Stage
    daemons: Sequence[Member]
    options: Mapping[str, object]

    def run_workers(self, *argv: object) -> Member:
        stage = self.stage
        env = {f"GRADKV_{name.upper()}": value for name, value in self.options.items()}
        env["GRADKV_SIZE"] = stage.workers
        if not self.daemons or self.options.get("mode") == "hybrid":
            env["GRADKV_ROOT"] = f"{stage.network.worker(0).address}:{free_ports(1)[0]}"
        return stage.crew.join(stage.start_ranks(argv, env, "GRADKV_RANK"))

    def bench(self, trial: Trial) -> Any:
        size = trial.tensor_bytes[0]
        what = ("--workload", trial.workload) if trial.workload else ("-b", size, "-e", size)
        compressed = {"codec", "pull_codec", "zstd"} & set(self.options)
        how = () if compressed else ("--in-place",)
        command = ("bench", "--json", "-w", trial.warmup, "-n", trial.steps, *what, *how)
        (row,) = self.run_workers(self.stage.setup.program("gradkv"), *command).json()
        if row["wrong"] or row["bytes"] != sum(trial.tensor_bytes):
            raise Failed(f"{trial.label}: {row['wrong']} wrong values in {row['bytes']} bytes")
        return row


@dataclass(frozen=True)
class Gradkv(System):
    family = title = "gradkv"
    tls: bool = False
    options: Mapping[str, object] = field(default_factory=dict)
    daemon_flags: Sequence[object] = ()
    note: str = ""
    shares_memory: bool = False  # loopback stands in for a network, unless a section is of one host

    @property
    def label(self) -> str:
        return ", ".join(filter(None, [super().label, "TLS" if self.tls else "", self.note]))

    def deploy(self, stage: Stage) -> Deployment:
        setup, crew = stage.setup, stage.crew
        options: dict[str, object] = {**setup.options, **self.options}
        if not self.shares_memory:
            options["shared_memory"] = "off"
        flags: list[object] = [*setup.daemon_flags, *self.daemon_flags]
        if self.tls:
            keys = crew.join([crew.start("keygen", [setup.program("gradkv"), "keygen"])]).out
            keys.chmod(0o600)
            options["key_file"] = keys
            flags += ["--keys", keys]
        elif stage.network.rate_mbit:
            options["insecure"] = "true"
            flags.append("--insecure")

        daemons = [
            crew.start(
                "gradkvd",
                host.run(setup.program("gradkvd"), "--listen", f"{host.address}:0", *flags),
            )
            for host in map(stage.network.server, range(self.servers))
        ]
        addresses = [crew.await_output(daemon, r"listening on (\S+)\n")[1] for daemon in daemons]
        options["servers"] = ",".join(addresses)
        return Deployment(stage, daemons, options)

    def measure(self, stage: Stage, trials: Sequence[Trial]) -> list[float]:
        deployment = self.deploy(stage)
        return [deployment.bench(trial)["p50_us"] for trial in trials]


@dataclass(frozen=True)
class Metered(Gradkv):
    """On shaped links, whose bytes it counts."""

    shares_memory: bool = True
    call: str = "allreduce"  # or "pushpull"

    def meter(self, stage: Stage, trial: Trial) -> tuple[float, list[float]]:
        """The median step, and what each host's link carries in one, in its busier direction."""
        argv = (stage.setup.helper("metered"), self.call, stage.network.hub.namespace_path)
        times, *links = self.deploy(stage).run_workers(*argv, trial.spelling).json_lines()
        return times["p50_us"], [max(link.values()) for link in links]


@dataclass(frozen=True)
class Bare(System):
    family, title = "bare", "bare sockets"
    tls: bool = False

    @property
    def label(self) -> str:
        return super().label + (", TLS" if self.tls else "")

    def measure(self, stage: Stage, trials: Sequence[Trial]) -> list[float]:
        network = stage.network
        servers = [network.server(index) for index in range(self.servers)]
        workers = [network.worker(rank) for rank in range(stage.workers)]
        owners = servers or workers
        addresses = ",".join(
            f"{host.address}:{port}"
            for host, port in zip(owners, free_ports(len(owners)), strict=True)
        )
        pacing = (
            SHAPED_PACING if network.rate_mbit else SERVER_PACING if servers else ALLREDUCE_PACING
        )
        shared = (stage.workers, addresses, *pacing, "tls" if self.tls else "plain")
        members = [
            stage.crew.start(
                f"bare {role} {index}",
                host.run(
                    stage.setup.helper("bare"), role, index, *shared, *(t.spelling for t in trials)
                ),
            )
            for role, hosts in (
                ("worker" if servers else "allreduce", workers),
                ("server", servers),
            )
            for index, host in enumerate(hosts)
        ]
        return _medians(stage.crew.join(members))


@dataclass(frozen=True)
class BareInMemory(System):
    family, title = "bare", "bare shared memory"

    def measure(self, stage: Stage, trials: Sequence[Trial]) -> list[float]:
        if len(os.sched_getaffinity(0)) < stage.workers:
            raise Absent("its ranks spin, so each needs a core")
        argv = [stage.setup.helper("bare_memory"), *(trial.spelling for trial in trials)]
        return _medians(stage.crew.join([stage.crew.start("bare_memory", argv)]))


@dataclass(frozen=True)
class OpenMpi(System):
    family, title = "mpi", "Open MPI over TCP"
    transport: ClassVar[str] = "tcp"

    def placement(self, stage: Stage, command: Sequence[object]) -> list[object]:
        """mpirun's arguments. It takes all these ranks to be on one host."""
        argv: list[object] = []
        for rank in range(stage.workers):
            argv += ["-n", 1, *stage.network.worker(rank).run(*command), ":"]
        return argv[:-1]

    def measure(self, stage: Stage, trials: Sequence[Trial]) -> list[float]:
        network, program = stage.network, stage.setup.helper("mpi")
        mpirun = shutil.which("mpirun.openmpi") or shutil.which("mpirun")
        if not mpirun or not program.exists():
            raise Absent("Open MPI is not installed")
        env = {
            "OMPI_MCA_pml": "ob1",
            "OMPI_MCA_btl": f"{self.transport},self",
            "OMPI_MCA_btl_tcp_if_include": network.interface,
        }
        if network.rate_mbit:  # the ranks must reach mpirun from other namespaces
            env["PMIX_MCA_ptl_tcp_remote_connections"] = "1"
            env["PMIX_MCA_ptl_tcp_if_include"] = network.subnet
        ranks = self.placement(stage, [program, *(trial.spelling for trial in trials)])
        argv = network.hub.run(mpirun, "--allow-run-as-root", "--oversubscribe", *ranks)
        launcher = stage.crew.start("mpirun", argv, env)
        return _medians(stage.crew.join([launcher]))


@dataclass(frozen=True)
class OpenMpiInMemory(OpenMpi):
    title, transport = "Open MPI in shared memory", "vader"


@dataclass(frozen=True)
class OpenMpiOnHosts(OpenMpi):
    """With a daemon on each host, so that ranks share memory within it and only there."""

    title, transport = "Open MPI", "vader,tcp"
    tuning: ClassVar[Mapping[str, object]] = {}

    def placement(self, stage: Stage, command: Sequence[object]) -> list[object]:
        settings = {
            "plm_rsh_agent": MPI_AGENT,
            "plm_rsh_no_tree_spawn": 1,
            "orte_leave_session_attached": 1,
            "orte_tmpdir_base": stage.crew.folder,
            "if_base_do_not_resolve": 1,
            "mpi_yield_when_idle": 1,  # it cannot tell that the hosts share their cores
            **self.tuning,
        }
        hosts = ",".join(str(stage.network.worker(rank).namespace) for rank in range(stage.workers))
        flags = [word for setting in settings.items() for word in ("--mca", *setting)]
        return [*flags, "--bind-to", "none", "--host", hosts, "-n", stage.workers, *command]


@dataclass(frozen=True)
class OpenMpiRing(OpenMpiOnHosts):
    """Faster on 4 hosts than the algorithm that it chooses itself, and slower on 2."""

    tuning: ClassVar[Mapping[str, object]] = {
        "coll_tuned_use_dynamic_rules": 1,
        "coll_tuned_allreduce_algorithm": "ring",
    }


@dataclass(frozen=True)
class Gloo(System):
    family, title = "gloo", "Gloo"

    def measure(self, stage: Stage, trials: Sequence[Trial]) -> list[float]:
        require_torch()
        # Under the default policy its threads preempt each other, and small steps are far slower.
        argv = ("chrt", "-b", 0, sys.executable, PEER_SCRIPT, "gloo", *(t.spelling for t in trials))
        env = stage.gloo_variables | {
            "WORLD_SIZE": stage.workers,
            "RANKS_PER_HOST": stage.network.ranks_per_host,
        }
        ranks = [
            stage.crew.start(
                f"Gloo's rank {rank}", stage.network.worker(rank).run(*argv), env | {"RANK": rank}
            )
            for rank in range(0, stage.workers, stage.network.ranks_per_host)
        ]
        return _medians(stage.crew.join(ranks))


@dataclass(frozen=True)
class MXNet(System):
    family, title = "mxnet", "MXNet dist_sync"

    def measure(self, stage: Stage, trials: Sequence[Trial]) -> list[float]:
        network, python = stage.network, stage.setup.mxnet_python
        if not python.exists():
            raise Absent("MXNet is not installed")
        argv = (python, PEER_SCRIPT, "mxnet", *(trial.spelling for trial in trials))
        env = {
            "DMLC_PS_ROOT_URI": network.hub.address,
            "DMLC_PS_ROOT_PORT": free_ports(1)[0],
            "DMLC_NUM_SERVER": self.servers,
            "DMLC_NUM_WORKER": stage.workers,
            "OMP_NUM_THREADS": 1,
        }
        cast = [("scheduler", network.hub)]
        cast += [("server", network.server(index)) for index in range(self.servers)]
        cast += [("worker", network.worker(rank)) for rank in range(stage.workers)]
        members = [
            stage.crew.start(
                f"MXNet's {role}",
                host.run(*argv),
                env | {"DMLC_ROLE": role, "DMLC_NODE_HOST": host.address},
            )
            for role, host in cast
        ]
        stage.crew.join(members)
        return max(map(_medians, members), key=len)  # the scheduler chooses who is rank 0


FAMILIES = [system.family for system in (Gradkv, Bare, OpenMpi, Gloo, MXNet)] + ["redis"]
