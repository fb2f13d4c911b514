"""A picture of each table: a panel of bars for each column, on a scale of its own."""

import math
from pathlib import Path

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .results import Table

INK, FAINT = "#1f2933", "#7b8794"
COLOURS = {"bare": "#b8c2cc", "line rate": "#e4e7eb", "iperf3": "#b8c2cc"}
PEER_COLOURS = {"Open MPI": "#e8a33d", "Gloo": "#d9663f", "MXNet": "#8e6bb0", "Redis": "#b5493f"}
OUR_COLOUR = "#1668c1"
PANELS_PER_ROW = 3


def _colour(row: str) -> str:
    others = COLOURS | PEER_COLOURS
    return next((colour for name, colour in others.items() if row.startswith(name)), OUR_COLOUR)


def _panel(axes: Axes, table: Table, column: str) -> None:
    rows = list(table.samples)
    figures = [table[row, column] for row in rows]
    lengths = [0 if math.isnan(figure) else figure for figure in figures]
    bars = axes.barh(rows, lengths, height=0.72, color=[_colour(row) for row in rows])
    labels = axes.bar_label(bars, [table.spell(figure) for figure in figures], padding=4)
    for row, tick in zip(rows, axes.get_yticklabels(), strict=False):
        tick.set_fontweight("bold" if row.startswith("gradkv") else "normal")
    for row, label in zip(rows, labels, strict=True):
        label.set_fontweight("bold" if row.startswith("gradkv") else "normal")
    axes.set_title(table.captions.get(column, column), loc="left", fontsize=10.5, fontweight="bold")
    axes.set_xlim(0, max(lengths) * (1.4 if len(table.columns) > 1 else 1.15))
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_xticks([])
    axes.tick_params(axis="y", length=0, labelcolor=INK)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.spines["left"].set_color(FAINT)


def draw(table: Table, machine: str, folder: Path) -> None:
    down = math.ceil(len(table.columns) / PANELS_PER_ROW)
    across = math.ceil(len(table.columns) / down)
    with mpl.rc_context({"font.size": 9.5, "text.color": INK, "svg.hashsalt": "gradkv"}):
        height = down * (0.27 * len(table.samples) + 0.45) + 0.8
        figure = Figure(figsize=(9.5, height), layout="constrained")
        panels = list(figure.subplots(down, across, sharey=True, squeeze=False).flat)
        for axes, column in zip(panels, table.columns, strict=False):
            _panel(axes, table, column)
        for axes in panels[len(table.columns) :]:
            axes.remove()
        better = "Shorter" if table.unit in ("us", "MiB") else "Longer"
        title = table.title[0].upper() + table.title[1:]
        figure.suptitle(title, x=0.01, ha="left", fontsize=13, fontweight="bold")
        footer = f"{better} is better. Medians, on {machine}."
        figure.supxlabel(footer, x=0.01, ha="left", fontsize=8.5, color=FAINT)
        figure.savefig(folder / f"{table.name}.svg", metadata={"Date": None})
        figure.savefig(folder / f"{table.name}.png", dpi=130)
