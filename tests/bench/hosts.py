"""Hosts of several ranks, and spare servers beside them: the time of a step, and its bytes."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass

from . import network
from .crew import hire
from .results import Table, attempt
from .systems import Gloo, Metered, OpenMpiOnHosts, OpenMpiRing, Setup, Stage, System
from .trials import MIB, one_tensor

RATE_MBIT, MODEL_BYTES = 200, 4 * MIB

SERVED, ALLREDUCE, GLOO = "gradkv, servers", "gradkv, allreduce", "Gloo"
COLLECTIVE, STORED = "gradkv, hybrid collective", "gradkv, hybrid stored key"


@dataclass(frozen=True)
class Layout:
    hosts: int
    ranks_per_host: int
    servers: int  # each on a host of its own

    def __str__(self) -> str:
        return f"{self.hosts}x{self.ranks_per_host}"

    @property
    def caption(self) -> str:
        ranks = f"{self.ranks_per_host} ranks" if self.ranks_per_host > 1 else "one rank"
        return f"{self.hosts} hosts of {ranks}"

    # A load is what the busiest link must carry each way in a step, over the model's size.

    @property
    def served_load(self) -> float:
        return max(1, self.hosts / self.servers)

    @property
    def allreduce_load(self) -> float:
        return 2 * (self.hosts - 1) / self.hosts

    @property
    def split_load(self) -> float:
        """With the sums shared out among hosts and servers as BytePS does it."""
        n, k = self.hosts, self.servers
        return 2 * n * (n - 1) / (n * n + k * n - 2 * k)

    @property
    def stored_load(self) -> float:
        """With the hosts reducing among themselves first, where that is less."""
        return min((2 * self.hosts - 1) / self.hosts, self.served_load)


@dataclass(frozen=True)
class Column:
    """The systems on one layout."""

    table: Table
    name: str

    def cell(self, row: str) -> str:
        return f"{self.name}, {row}"

    def measure(self, setup: Setup, layout: Layout, systems: Mapping[str, System]) -> None:
        trial = one_tensor(MODEL_BYTES, 3 if setup.quick else 5)
        with network.shaped(layout.hosts + layout.servers, RATE_MBIT) as links:
            net = dataclasses.replace(links, ranks_per_host=layout.ranks_per_host)
            for row, system in systems.items():
                if system.family not in setup.families or not setup.wants(row, self.name):
                    continue
                with attempt(self.table, self.cell(row)), hire() as crew:
                    stage = Stage(setup, net, crew, layout.hosts * layout.ranks_per_host)
                    if isinstance(system, Metered):
                        time_us, link_bytes = system.meter(stage, trial)
                        self.table.loads[self.cell(row)] = [b / MODEL_BYTES for b in link_bytes]
                    else:
                        (time_us,) = system.measure(stage, [trial])
                    self.table.add(row, self.name, time_us)

    def aim(self, row: str, what: str, figure: float, relation: str, bound: float | None) -> None:
        """A row that was not chosen has no targets, and one that failed misses them."""
        failed = self.cell(row) in self.table.failed
        if failed or not math.isnan(self.table[row, self.name]):
            what = f"{self.name}, {row.removeprefix('gradkv, ')}, {what}"
            self.table.aim(what, figure, relation if bound else None, bound or math.nan, failed)

    def against_line(self, row: str, load: float, most: float | None) -> None:
        line_us = network.line_time_us(MODEL_BYTES * load, RATE_MBIT)
        self.table.add(row.replace("gradkv", "line rate"), self.name, line_us)
        self.aim(row, "time over line rate", self.table[row, self.name] / line_us, "<=", most)
        busiest = max(self.table.loads.get(self.cell(row), [math.nan]))
        self.aim(row, "busiest link's bytes over the model's", busiest, "about", round(load, 3))

    def against(self, row: str, other: str, least: float | None = None) -> None:
        lead = self.table[other, self.name] / self.table[row, self.name]
        self.aim(row, f"speed over {other.removeprefix('gradkv, ')}", lead, ">=", least)


def hosts(setup: Setup, table: Table) -> None:
    """a step of 4 MiB, every host on a link of 200 Mbit/s"""
    # The most time over line rate, and the least speed over Gloo.
    targets = {
        Layout(4, 2, 4): (1.1, None),
        Layout(2, 4, 2): (1.1, None),
        Layout(2, 8, 2): (None, 1.4),
        Layout(4, 1, 4): (1.05, None),
    }
    for layout, (excess, lead) in targets.items():
        column = Column(table, str(layout))
        if not setup.wants(column=column.name):
            continue
        table.captions[column.name] = layout.caption
        systems = {
            SERVED: Metered(layout.servers, call="pushpull"),
            ALLREDUCE: Metered(),
            GLOO: Gloo(),
            "Open MPI": OpenMpiOnHosts(),
            "Open MPI, ring": OpenMpiRing(),
        }
        column.measure(setup, layout, systems)
        for row, load in ((SERVED, layout.served_load), (ALLREDUCE, layout.allreduce_load)):
            column.against_line(row, load, excess)
            column.against(row, GLOO, lead)


def hybrid(setup: Setup, table: Table) -> None:
    """a step of 4 MiB with few servers, every host on a link of 200 Mbit/s"""
    mode = {"mode": "hybrid"}
    for layout in (Layout(4, 1, 1), Layout(4, 1, 2), Layout(4, 1, 3), Layout(4, 2, 1)):
        column = Column(table, f"{layout}+{layout.servers}")
        if not setup.wants(column=column.name):
            continue
        plural = "s" if layout.servers > 1 else ""
        table.captions[column.name] = f"{layout.caption}, {layout.servers} server{plural}"
        systems = {
            COLLECTIVE: Metered(layout.servers, options=mode),
            ALLREDUCE: Metered(),
            STORED: Metered(layout.servers, options=mode, call="pushpull"),
            SERVED: Metered(layout.servers, call="pushpull"),
        }
        column.measure(setup, layout, systems)
        column.against_line(COLLECTIVE, layout.split_load, 1.1)
        column.against(COLLECTIVE, ALLREDUCE, 1)
        column.against_line(STORED, layout.stored_load, 1.1)
        column.against(STORED, SERVED, 0.97)
