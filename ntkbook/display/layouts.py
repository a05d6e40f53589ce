"""Lay one figure out twice: as its author drew it, and with its panels restacked for a phone."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.gridspec import GridSpec
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.legend import Legend
from matplotlib.offsetbox import VPacker

PHONE_WIDTH = 3.3  # In inches. On a screen of 375 px, the exponent of a 9.5 pt label is then 9 px.
WITH_CONTROLS = 3.7  # The inches of height that leave room for controls on a screen of 667 px.


def layouts(fig: Figure, phone_columns: int | None, room: float = math.inf) -> Iterator[None]:
    """Close `fig`, and pause once in each layout, with the axes held still. Then put it back as it was."""
    plt.close(fig)
    FigureCanvasAgg(fig)  # Measures the text.
    engine = fig.get_layout_engine()
    with ExitStack() as undo:
        _change(undo, fig, layout_engine="none")
        _settle(fig, engine)
        yield
        panels = [ax for ax in fig.axes if ax.get_label() != "<colorbar>"]
        grids = {ax.get_gridspec() for ax in panels}
        if isinstance(engine, ConstrainedLayoutEngine) and len(grids) == 1 and None not in grids:
            _restack(undo, fig, _lines(panels, phone_columns), room)
            _settle(fig, engine)
        yield


def _settle(fig: Figure, engine: Any) -> None:
    for _ in range(2 if engine else 0):  # The second pass sees the ticks that the first chose.
        engine.execute(fig)
        for ax in fig.axes:
            ax.apply_aspect()


def _change(undo: ExitStack, artist: Any, **properties: Any) -> None:
    for name, value in properties.items():
        setter = getattr(artist, f"set_{name}")
        undo.callback(setter, getattr(artist, f"get_{name}")())
        setter(value)


def _lines(panels: list[Any], columns: int | None) -> list[list[list[Axes]]]:
    """Wrap each row of the grid into lines of cells. A cell holds an axes and its twins."""
    rows: dict[int, dict[int, list[Axes]]] = {}
    for ax in panels:
        place = ax.get_subplotspec()
        rows.setdefault(place.rowspan.start, {}).setdefault(place.colspan.start, []).append(ax)
    lines = []
    for _, row in sorted(rows.items()):
        cells = [cell for _, cell in sorted(row.items())]
        count = columns or (1 if len(cells) <= 3 else min(5, math.ceil(len(cells) / 2)))
        for first in range(0, len(cells), count):
            line = cells[first : first + count]
            lines.append(line + [[]] * (min(count, len(cells)) - len(line)))
    return lines


def _restack(undo: ExitStack, fig: Figure, lines: list[list[list[Any]]], room: float) -> None:
    wrapped = len(lines) > len({line[0][0].get_subplotspec().rowspan.start for line in lines})
    for line in lines if wrapped else []:
        _label_shared_axes(undo, line[0][0])
    for legend in fig.legends:
        _narrow(undo, legend, PHONE_WIDTH - 0.1)
    for text in fig.texts:
        _change(undo, text, wrap=True)
    sizes = [_heights(line[0][0], len(line), len(lines)) for line in lines]
    heights, least, margins = np.transpose(sizes)
    around = (part.get_window_extent().height / fig.dpi + 0.1 for part in fig.legends + fig.texts)
    labels = margins.sum() + sum(around)
    heights = np.minimum(heights, np.maximum(least, heights * (room - labels) / heights.sum()))
    columns = math.lcm(*map(len, lines))
    grid = GridSpec(len(lines), columns, figure=fig, height_ratios=heights, hspace=0.04)
    for row, line in enumerate(lines):
        span = columns // len(line)
        for i, cell in enumerate(line):
            for ax in cell:
                if wrapped:
                    _change(undo, ax, subplotspec=grid[row, i * span : (i + 1) * span])
                for text in (ax.title, ax.xaxis.label):
                    _change(undo, text, wrap=True)
                if legend := ax.get_legend():
                    _narrow(undo, legend, PHONE_WIDTH - 0.6)
    _change(undo, fig, figwidth=PHONE_WIDTH, figheight=heights.sum() + labels)


def _heights(ax: Any, columns: int, lines: int) -> tuple[float, float, float]:
    """Return a panel's inches of height on a phone: the best, the least, and those of its labels."""
    outer, inner = ax.get_tightbbox(for_layout_only=True), ax.get_window_extent()
    dpi = ax.figure.dpi
    width = (PHONE_WIDTH - min(0.7, (outer.width - inner.width) / dpi)) / columns - 0.1
    if ax.get_aspect() == "auto" and ax.get_box_aspect() is None:
        height = min(inner.height / dpi, width * (0.68 if lines > 1 and columns == 1 else 0.9))
        least = 1.1
    else:
        height = min(width * inner.height / inner.width, 2.2 if lines > 1 else 2.8)
        least = 1.7  # A panel of fixed shape narrows as well.
    return height, least, (outer.height - inner.height) / dpi + 0.1


def _label_shared_axes(undo: ExitStack, ax: Axes) -> None:
    """Give a panel that now starts a line the labels for which it relied on a neighbour."""
    for name, shared in (("yaxis", ax.get_shared_y_axes()), ("xaxis", ax.get_shared_x_axes())):
        axis = getattr(ax, name)
        others = [getattr(other, name) for other in shared.get_siblings(ax) if other is not ax]
        if others and not axis.get_ticklabels():
            undo.callback(axis.set_tick_params, label1On=False)
            axis.set_tick_params(label1On=True)
            label = max((other.label.get_text() for other in [axis, *others]), key=len)
            _change(undo, axis.label, text=axis.label.get_text() or label, visible=True)


def _narrow(undo: ExitStack, legend: Legend, inches: float) -> None:
    """Repack a legend into fewer columns until it fits."""
    box: Any = legend.get_children()[0].get_children()[-1]
    columns = box.get_children()
    undo.callback(columns.__setitem__, slice(None), list(columns))
    entries = [entry for column in columns for entry in column.get_children()]
    while len(columns) > 1 and legend.get_window_extent().width > inches * box.figure.dpi:
        rows = len(columns[0].get_children()) + 1
        columns[:] = [
            VPacker(pad=0, sep=columns[0].sep, children=entries[first : first + rows])
            for first in range(0, len(entries), rows)
        ]
        box.set_figure(box.figure)
