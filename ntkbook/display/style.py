"""One look for every figure. A colour means the same thing in every chapter, and theory is always dashed.

The capitalised dictionaries are keyword arguments for `Axes.plot`: `ax.plot(x, f, **style.NETWORK)`.
"""

from pathlib import Path
from typing import Any

import matplotlib as mpl
import matplotlib.style
import numpy as np
from matplotlib.colors import LinearSegmentedColormap

BLUE, ORANGE, GREEN = "#0072b2", "#e69f00", "#009e73"
PURPLE, RED, SKY = "#cc79a7", "#d55e00", "#56b4e9"
BLACK, GREY, TEAL = "#222222", "#999999", "#117788"

NETWORK: dict[str, Any] = {"color": BLUE}
"""A real, finite network, and anything measured on one."""
TANGENT: dict[str, Any] = {"color": ORANGE}
"""The linearised network, or a machine built on the NTK."""
KERNEL: dict[str, Any] = {"color": GREEN}
"""Any other kernel method, such as a classic kernel or the NNGP."""
VARIANT: dict[str, Any] = {"color": PURPLE}
"""A modified network that is compared with the plain one."""
FAILURE: dict[str, Any] = {"color": RED}
"""The case that breaks, such as divergence or a bad minimum."""
BASELINE: dict[str, Any] = {"color": GREY}
"""Context, such as the starting point or the true function."""
THEORY: dict[str, Any] = {"color": BLACK, "linestyle": "--", "linewidth": 1.4}
"""A prediction from a formula. Nothing else is dashed."""
DATA: dict[str, Any] = {
    "color": BLACK,
    "marker": "o",
    "linestyle": "",
    "markersize": 7,
    "markeredgecolor": "white",
    "zorder": 5,
}
"""Training points."""
POSITIVE: dict[str, Any] = DATA | {"color": "#882255", "marker": "^"}
"""Points of class +1."""
NEGATIVE: dict[str, Any] = DATA | {"color": TEAL}
"""Points of class −1."""

SIGNED = LinearSegmentedColormap.from_list(
    "signed", [NEGATIVE["color"], "white", POSITIVE["color"]]
)
"""Colour map for signed values, in the colours of the two classes. Centre it on zero."""
MAGNITUDE = mpl.colormaps["GnBu"]
"""Colour map for unsigned values, such as a kernel matrix or a loss surface. More ink means more."""


def use() -> None:
    """Apply the book's style to all later figures."""
    matplotlib.style.use(Path(__file__).with_name("book.mplstyle"))


def shades(n: int, color: str = BLUE) -> np.ndarray:
    """Return n shades of a colour from light to dark, for an ordered family such as widths."""
    ramp = LinearSegmentedColormap.from_list("shades", ["white", color, "black"])
    return ramp(np.linspace(0.22, 0.72, n))
