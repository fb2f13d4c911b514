"""Figures, the targets that they are held to, and both as text."""

import contextlib
import math
import operator
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from .crew import Absent, Failed


def _about(figure: float, bound: float) -> bool:
    """For a link's bytes, to which headers and acknowledgements add a few percent."""
    return 0.98 * bound <= figure <= 1.05 * bound


RELATIONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "about": _about,
}


@dataclass
class Target:
    """A figure that could not be measured is NaN, and so is all that is worked out from it."""

    what: str
    figure: float
    relation: str | None = None  # None: for information
    bound: float = math.nan
    failed: bool = False  # gradkv was tried, and gave no figure

    @property
    def verdict(self) -> str:
        if self.failed and self.relation:
            return "MISSED"
        if math.isnan(self.figure):
            return "skipped"
        if not self.relation:
            return ""
        return "met" if RELATIONS[self.relation](self.figure, self.bound) else "MISSED"


@dataclass
class Table:
    name: str
    title: str
    unit: str  # "us" is shown in whichever unit of time suits each figure
    samples: dict[str, dict[str, list[float]]] = field(default_factory=dict)  # by row and column
    skipped: dict[str, str] = field(default_factory=dict)  # why, by row
    failed: dict[str, str] = field(default_factory=dict)
    targets: list[Target] = field(default_factory=list)
    captions: dict[str, str] = field(default_factory=dict)  # in the plot, by column
    loads: dict[str, list[float]] = field(default_factory=dict)  # of each link, by cell

    def add(self, row: str, column: str, sample: float) -> None:
        self.samples.setdefault(row, {}).setdefault(column, []).append(sample)

    def __getitem__(self, cell: tuple[str, str]) -> float:
        row, column = cell
        return statistics.median(self.samples.get(row, {}).get(column, [math.nan]))

    def ratio(self, above: tuple[str, str], below: tuple[str, str]) -> float:
        """The median of the ratios within each turn."""
        over, under = (self.samples.get(row, {}).get(column, []) for row, column in (above, below))
        return statistics.median([a / b for a, b in zip(over, under, strict=False)] or [math.nan])

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.samples.values() for column in row))

    def aim(
        self,
        what: str,
        figure: float,
        relation: str | None = None,
        bound: float = math.nan,
        failed: bool = False,
    ) -> None:
        self.targets.append(Target(what, figure, relation, bound, failed))

    def spell(self, figure: float) -> str:
        if math.isnan(figure):
            return "-"
        unit = self.unit
        if unit == "us":
            unit, figure = ("µs", figure) if figure < 1000 else ("ms", figure / 1000)
        return f"{figure:.{0 if figure >= 100 else 1 if figure >= 10 else 2}f} {unit}".strip()


@contextlib.contextmanager
def attempt(table: Table, row: str) -> Iterator[None]:
    """Notes why a row has no figures, and lets the others go on."""
    try:
        yield
    except Absent as why:
        table.skipped[row] = str(why)
    except Failed as why:
        table.failed[row] = str(why)


def _align(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(["", row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    ]


def format_table(table: Table) -> str:
    cells = [[row, *(table.spell(table[row, c]) for c in table.columns)] for row in table.samples]
    lines = [f"{table.name}: {table.title}"]
    lines += _align([["", *table.columns], *cells]) if cells else []
    if table.loads:
        lines.append("  each link's bytes in a step over the model's, with the servers' last:")
        width = max(map(len, table.loads))
        for cell, loads in table.loads.items():
            lines.append(f"    {cell:{width}}  {' '.join(f'{load:5.2f}' for load in loads)}")
    lines += [f"  {row}: skipped: {why}" for row, why in table.skipped.items()]
    lines += [f"  {row}: FAILED: {why}" for row, why in table.failed.items()]
    return "\n".join(lines)


def format_targets(tables: Iterable[Table]) -> str:
    rows = [
        [
            f"{table.name}: {target.what}",
            "-" if math.isnan(target.figure) else f"{target.figure:.3g}",
            f"{target.relation} {target.bound:g}" if target.relation else "",
            target.verdict,
        ]
        for table in tables
        for target in table.targets
    ]
    verdicts = [row[-1] for row in rows]
    tally = ", ".join(f"{verdicts.count(v)} {v.lower()}" for v in ("met", "MISSED", "skipped"))
    return "\n".join(["targets", *_align([["", "figure", "target", ""], *rows]), f"  {tally}"])
