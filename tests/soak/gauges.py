"""Whether a process's memory and descriptors stay flat."""

import os
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

# What the last quarter may have over the third, by their medians.
MEMORY_SLACK_MIB = 1
DESCRIPTOR_SLACK = 4


@dataclass
class Gauge:
    """What a process that is never killed has held, second by second."""

    name: str
    pid: int | None
    heap_log: Path | None = None  # of heap.c, which then counts in place of the resident memory
    memory_mib: list[float] = field(default_factory=list)
    descriptors: list[float] = field(default_factory=list)

    def sample(self) -> None:
        pages = int(Path(f"/proc/{self.pid}/statm").read_text().split()[1])
        self.memory_mib.append(pages * os.sysconf("SC_PAGE_SIZE") / 2**20)
        self.descriptors.append(len(os.listdir(f"/proc/{self.pid}/fd")))

    def report(self) -> bool:
        """Prints a figure for each quarter, and says whether they are flat."""
        if self.heap_log:
            # Rounds and checkpoints come and go. A leak is what raises the troughs.
            heap_mib = [int(line) / 2**20 for line in self.heap_log.read_text().split()[:-1]]
            memory = by_quarter(heap_mib, min)
        else:
            memory = by_quarter(self.memory_mib, statistics.median)
        descriptors = by_quarter(self.descriptors, statistics.median)
        flat = (
            memory[3] <= max(memory[1:3]) + MEMORY_SLACK_MIB
            and descriptors[3] <= descriptors[2] + DESCRIPTOR_SLACK
        )
        print(
            f"{self.name:16}",
            *(f"{mib:5.1f}" for mib in memory),
            "MiB ",
            *(f"{count:3.0f}" for count in descriptors),
            "descriptors" if flat else "descriptors  GROWS",
        )
        return flat


def by_quarter(samples: list[float], figure: Callable[[list[float]], float]) -> list[float]:
    size = len(samples) // 4
    return [figure(samples[i * size : (i + 1) * size]) for i in range(4)]
