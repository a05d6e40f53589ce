"""The matplotlib artists that a live figure can move: their data for the still, and their look for the page."""

from typing import Any

import matplotlib as mpl
import numpy as np
import torch
from matplotlib.collections import PolyCollection
from matplotlib.colors import Normalize, to_hex, to_rgba
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D
from matplotlib.markers import MarkerStyle
from matplotlib.text import Text
from torch import Tensor

DASHES = {"--": "dashed", ":": "dotted", "-.": "dashdot"}


def arrange(artist: Any, value: Any) -> Tensor:
    """Return an artist's data as one tensor. That of a line is (x, y, shown) by curves by points."""
    if isinstance(artist, str):
        return torch.as_tensor(value).reshape(()).double()
    _require_plain(artist)
    if isinstance(artist, AxesImage):
        shape = np.shape(artist.get_array())  # type: ignore[arg-type]
        if len(shape) != 2 or (value.squeeze().ndim > 1 and value.squeeze().shape != shape):
            raise ValueError(f"An image of shape {shape} cannot show values of {[*value.shape]}.")
        return value.reshape(shape).double()
    # One tensor stands for a tuple of its rows only if it cannot be a column or a list of points.
    marked = isinstance(artist, Line2D) and artist.get_marker() != "None"
    point = marked or isinstance(artist, Text)
    rows = not isinstance(value, Tensor) or value[0].numel() > 2 or (point and value.numel() == 2)
    if not rows or len(value) not in ([3] if isinstance(artist, PolyCollection) else [2, 3]):
        raise ValueError(f"Give {artist} a tuple: (x, y), or for a band (x, low, high).")
    parts = [torch.as_tensor(part).double() for part in (*value, 1.0)[:3]]
    parts = [part[:, 0] if part.shape[1:] == (1,) else part for part in parts]
    return torch.stack(torch.broadcast_tensors(*map(torch.atleast_2d, parts))).flatten(1, -2)


def _require_plain(artist: Any) -> None:
    if not isinstance(artist, Line2D | PolyCollection | AxesImage | Text):
        raise TypeError(f"A live figure moves lines, bands, images and texts, not {artist}.")
    if artist.axes is None or artist.get_transform() is not artist.axes.transData:
        raise ValueError(
            f"{artist} is not in data coordinates. Use `plot`, not `axvline` or the like."
        )
    if isinstance(artist, Line2D) and (
        artist.get_drawstyle() != "default" or artist.get_markevery()
    ):
        raise ValueError(
            f"The page cannot draw steps or `markevery` for {artist}. Plot each point."
        )


def set_data(artist: Any, data: Tensor) -> None:
    """Give an artist what `arrange` returned."""
    values = data.numpy()
    if isinstance(artist, AxesImage):
        artist.set_data(values)
    elif isinstance(artist, Text):
        artist.set_position(tuple(values[:2, 0, 0]))
    elif isinstance(artist, PolyCollection):
        x, low, high = values
        artist.set_verts(list(np.dstack([np.c_[x, x[:, ::-1]], np.c_[low, high[:, ::-1]]])))
    elif isinstance(artist, Line2D):
        points = np.where(values[2] != 0, values[:2], np.nan)
        apart = np.pad(points, [(0, 0), (0, 0), (0, 1)], constant_values=np.nan)
        artist.set_data(*apart.reshape(2, -1))


def corners(artist: Any, data: Tensor) -> np.ndarray:
    """Return the (n, 2) points at which a line, a band or a text is drawn."""
    x, y, third = data.flatten(1).numpy()
    if isinstance(artist, PolyCollection):
        return np.r_[np.c_[x, y], np.c_[x, third]]
    return np.c_[x, y][third != 0]


def hollow(line: Any, off: Tensor) -> None:
    """Draw some of a line's markers hollow in the still. The page takes this cover away."""
    x, y = line.get_xydata()[off.numpy()].T
    size, zorder = 0.65 * line.get_markersize(), line.get_zorder()
    cover = Line2D(x, y, ls="", marker=line.get_marker(), ms=size, mew=0, c="white", zorder=zorder)
    line.axes.add_artist(cover).set_gid("ntk-cover")


def look(artist: Any, *, handled: bool) -> dict[str, Any]:
    """Return the kind of an artist, and the SVG attributes with which the page draws it."""
    if isinstance(artist, str):
        return {"kind": "readout", "label": artist}
    if isinstance(artist, Text):
        return {"kind": "text", "at": [float(value) for value in artist.get_position()]}
    if isinstance(artist, PolyCollection):
        return {"kind": "band", "fill": _color(artist.get_facecolor()[0])}
    if isinstance(artist, Line2D):
        points = np.nan_to_num(artist.get_xydata()).ravel().tolist() if handled else None
        stroke, marker = _stroke(artist), _marker(artist)
        return {"kind": "line", "stroke": stroke, "marker": marker, "points": points}
    if type(artist.norm) is not Normalize:
        raise ValueError("A live image needs a linear colour scale: transform its values instead.")
    return {
        "kind": "image",
        "extent": [float(edge) for edge in artist.get_extent()],
        "upright": artist.origin == "upper",
        "range": [float(end) for end in artist.get_clim()],
        "colors": artist.cmap(np.linspace(0, 1, 256), artist.get_alpha(), bytes=True).tolist(),
        "smooth": artist.get_interpolation() not in ("none", "nearest"),
    }


def place(artist: Any) -> dict[str, Any] | None:
    """Return where an artist's axes lie in the figure's SVG, as it is now laid out, and their scales."""
    if isinstance(artist, str):
        return None
    ax = artist.axes
    scales = [ax.get_xscale(), ax.get_yscale()]
    if ax.name != "rectilinear" or not {"linear", "log"}.issuperset(scales):
        raise ValueError(f"A live figure needs flat axes with linear or log scales, not {scales}.")
    box, (width, height) = ax.get_position(), 72 * ax.figure.get_size_inches()
    ends = [(box.x0 * width, box.x1 * width), ((1 - box.y0) * height, (1 - box.y1) * height)]
    limits = np.array([ax.get_xlim(), ax.get_ylim()], dtype=float).tolist()
    return {"ends": ends, "limits": limits, "log": [scale == "log" for scale in scales]}


def _color(color: Any, alpha: float | None = None) -> str:
    return to_hex(to_rgba(color, alpha), keep_alpha=True)


def _stroke(line: Any) -> dict[str, Any] | None:
    if line.get_linestyle() == "None":
        return None
    dashes = DASHES.get(line.get_linestyle())
    pattern = mpl.rcParams[f"lines.{dashes}_pattern"] if dashes else []  # type: ignore[index]
    return {
        "fill": "none",
        "stroke": _color(line.get_color(), line.get_alpha()),
        "stroke-width": line.get_linewidth(),
        "stroke-dasharray": " ".join(str(dash * line.get_linewidth()) for dash in pattern),
    }


def _marker(line: Any) -> dict[str, Any] | None:
    marker, size = MarkerStyle(line.get_marker()), line.get_markersize()
    if not marker:
        return None
    # Flattened at ten times the size, so that a circle stays round on a projector.
    scaled = marker.get_transform().frozen().scale(10 * size, -10 * size)  # type: ignore[attr-defined]
    outlines = marker.get_path().to_polygons(scaled, closed_only=False)
    return {
        "outlines": [(np.asarray(outline) / 10).round(2).tolist() for outline in outlines],
        "paint": {
            "fill": _color(line.get_markerfacecolor(), line.get_alpha()),
            "stroke": _color(line.get_markeredgecolor(), line.get_alpha()),
            "stroke-width": line.get_markeredgewidth(),
        },
    }
