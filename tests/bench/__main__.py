"""Compares gradkv with its peers in one run, and holds the figures against its targets.

The exit status is 1 if a measurement failed. A missed target or an absent peer is only reported.
"""

import argparse
import dataclasses
import json
import math
import os
import platform
import re
import shlex
import signal
import sys
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from .results import Table, attempt, format_table, format_targets
from .sections import SECTIONS
from .systems import FAMILIES, Setup


def parse_arguments() -> argparse.Namespace:
    listing = "\n".join(f"  {name:10} {section.__doc__}" for name, (section, _) in SECTIONS.items())
    parser = argparse.ArgumentParser(
        prog="make bench BENCH_FLAGS=",
        description=__doc__,
        epilog=f"sections:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help="those to run (default: all)")
    add("--quick", action="store_true", help="one round, and fewer steps")
    add("--only", default=",".join(FAMILIES), help="the systems to run (default: %(default)s)")
    for axis in ("row", "column"):
        only = f"only the {axis}s with that in their names; may be repeated"
        add(f"--{axis}", action="append", default=[], metavar="TEXT", help=only)
    add("-o", action="append", default=[], metavar="NAME=VALUE", help="an option of gradkv")
    add("--daemon-flags", default="", metavar="FLAGS", help="more flags for gradkvd")
    add("--build", type=Path, default=Path("build"), help="the build directory")
    add("--out", type=Path, help="where the JSON and the plots go (default: BUILD/bench)")
    beside_ours = Path(sys.prefix).with_name("mxnet") / "bin" / "python"
    add("--mxnet-python", type=Path, default=beside_ours, help="a Python that has MXNet")
    args = parser.parse_args()
    for names, known in ((args.sections, list(SECTIONS)), (args.only.split(","), FAMILIES)):
        for name in set(names) - set(known):
            parser.error(f"'{name}' is not one of {', '.join(known)}")
    if not all("=" in option for option in args.o):
        parser.error("-o takes NAME=VALUE")
    return args


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"


def stolen_s() -> float:
    """The time so far for which a hypervisor has kept the cores from this machine, per core."""
    ticks = int(Path("/proc/stat").read_text().split()[8])
    return ticks / os.sysconf("SC_CLK_TCK") / (os.cpu_count() or 1)


def save(tables: Sequence[Table], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    machine = describe_machine()
    for table in tables:
        record = dataclasses.asdict(table) | {"machine": machine, "command": sys.argv[1:]}
        record["targets"] = [
            {k: None if isinstance(v, float) and math.isnan(v) else v for k, v in vars(t).items()}
            | {"verdict": t.verdict}
            for t in table.targets
        ]
        (folder / f"{table.name}.json").write_text(json.dumps(record, indent=1) + "\n")
        if table.samples and find_spec("matplotlib"):
            from .plots import draw

            draw(table, machine, folder)
    report = [machine, *map(format_table, tables), format_targets(tables)]
    (folder / "report.txt").write_text("\n\n".join(report) + "\n")


def main() -> int:
    args = parse_arguments()
    setup = Setup(
        build=args.build.resolve(),
        quick=args.quick,
        families=args.only.split(","),
        rows=args.row,
        columns=args.column,
        options=dict(option.split("=", 1) for option in args.o),
        daemon_flags=shlex.split(args.daemon_flags),
        mxnet_python=args.mxnet_python,
    )
    for ending in (signal.SIGTERM, signal.SIGHUP):  # unwind, which removes the namespaces
        signal.signal(ending, signal.default_int_handler)

    tables = []
    for name in args.sections or SECTIONS:
        section, unit = SECTIONS[name]
        table = Table(name, section.__doc__ or "", unit)
        start, stolen_before = time.monotonic(), stolen_s()
        with attempt(table, "the section"):
            section(setup, table)
        took = time.monotonic() - start
        cost = f"{took:.0f} s, {(stolen_s() - stolen_before) / took:.0%} of it stolen by the host"
        print(f"{format_table(table)}\n  ({cost})\n", flush=True)
        tables.append(table)

    folder = args.out or setup.build / "bench"
    print(format_targets(tables))
    save(tables, folder)
    print(f"\nThe figures and plots are in {folder}")
    return any(table.failed for table in tables)


if __name__ == "__main__":
    sys.exit(main())
