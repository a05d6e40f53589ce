"""Show a matplotlib figure with its caption and alt text, alike on the site and in JupyterLab."""

import base64
import gzip
import html
import io
import json
import re
import zlib
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from IPython.core.getipython import get_ipython
from IPython.display import display
from matplotlib.figure import Figure

from ntkbook.display.layouts import layouts

WEB = Path(__file__).with_name("web")
RASTER_DPI = 200  # For the artists that are drawn with `rasterized=True`.
NUMBERS: dict[int, str] = {}
"""Each figure's number, by the CRC of its caption. A reader's copy of a chapter fills this in."""


def show(
    fig: Figure,
    *,
    caption: str,
    alt: str,
    label: str | None = None,
    phone_columns: int | None = None,
) -> None:
    """Show `fig` as a vector picture, restacked on a phone, and close it.

    Args:
        fig: The figure. Its panels are restacked if they share one grid, under constrained layout.
        caption: Plain text that states the conclusion.
        alt: Plain text that describes the picture.
        label: A name such as `fig-06-modes`, by which the prose refers to the figure's number.
        phone_columns: The most panels that stand side by side on a phone. By default a row of up to
            three becomes a column, and a longer row wraps.
    """
    stills = [render(fig, caption) for _ in layouts(fig, phone_columns)]
    publish(picture(stills, alt) + script("frame"), caption=caption, kind="Figure", label=label)


def render(fig: Figure, salt: str) -> str:
    """Return the figure as compact SVG. The salt keeps its ids apart from those of other figures."""
    file = io.StringIO()
    with plt.rc_context({"svg.hashsalt": salt, "svg.fonttype": "path"}):
        fig.savefig(file, format="svg", dpi=RASTER_DPI)
    svg = "<svg" + file.getvalue().partition("<svg")[2]
    svg = re.sub(r"<(metadata|style)\b.*?</\1>|<!--.*?-->", "", svg, flags=re.S)
    svg = re.sub(r'<g id="(?!ntk-)[^"]*"', "<g", svg)
    svg = re.sub(r' [dxy]="[^"]*"', lambda found: re.sub(r"(\.\d\d)\d+", r"\1", found[0]), svg)
    svg = re.sub(r"\s+", " ", svg).replace("> <", "><")
    svg = re.sub(r' d="[^"]*"', lambda found: re.sub(r" ?([MLQCz]) ", r"\1", found[0]), svg)
    return svg.replace("<svg ", '<svg stroke-linejoin="round" ', 1)


def picture(stills: list[str], alt: str) -> str:
    """Return an image of the wide still, or on a phone of the narrow one. It needs no script or trust."""
    wide, narrow = ("data:image/svg+xml;base64," + _base64(svg.encode()) for svg in stills)
    return (
        f'<div class="ntk-stage"><picture><source media="screen and (max-width: 600px)" srcset="{narrow}">'
        f'<img src="{wide}" alt="{html.escape(alt)}" style="width:100%"></picture></div>'
    )


def script(*names: str, data: object = None, style: str = "figure") -> str:
    """Return the named files of `web/` as one script, in which `STYLE` and `DATA` are defined."""
    packed = _base64(gzip.compress(json.dumps(data, separators=(",", ":")).encode(), mtime=0))
    rules, *sources = (
        re.sub(r"(?m)^ *(//.*\n|/\*.*\n)?", "", (WEB / name).read_text(encoding="utf-8"))
        for name in [f"{style}.css", *(f"{name}.js" for name in names)]
    )
    constants = f'const STYLE = `{rules}`, DATA = "{packed}";'
    return f"<script>(async () => {{\n{constants}\n{''.join(sources)}}})()</script>"


def publish(
    content: str, *, caption: str, kind: str, label: str | None = None, **metadata: Any
) -> None:
    """Send markup to the notebook above a caption, which alone makes up the plain-text form."""
    classes = "ntk-figure ntk-live" if "live" in metadata else "ntk-figure"
    anchor = f' id="{html.escape(label)}"' if label else ""
    number = NUMBERS.get(zlib.crc32(caption.encode()))
    words = f"<b>Figure {number}.</b> " * bool(number) + html.escape(caption)
    markup = (
        f'<figure class="{classes} tex2jax_ignore mathjax_ignore"{anchor} style="margin:0.6em 0;max-width:760px">'
        f'{content}<figcaption style="font-size:0.9em;text-align:left">{words}</figcaption></figure>'
    )
    if get_ipython() is None:  # A script would print the markup too.
        return print(f"{kind}: {caption}")
    display({"text/plain": f"{kind}: {caption}", "text/html": markup}, metadata=metadata, raw=True)


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
