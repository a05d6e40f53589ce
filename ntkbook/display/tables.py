"""Show measured numbers in a table, whose digits may differ from one machine to the next."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

from pandas import DataFrame

from ntkbook.display.figures import publish

CELL = "text-align:left;padding:0.25em 0.7em;border-bottom:1px solid #8884"


def table(header: Sequence[str], rows: Iterable[Sequence[object]], *, caption: str) -> None:
    """Show `rows`, which may be a data frame with its index, under `header`.

    Floats get three significant digits; format anything else as a string. The plain-text form holds the
    caption alone, so check what matters in the table with `claim`.
    """

    def line(cells: Sequence[Any], tag: str) -> str:
        if isinstance(cells, str):
            raise TypeError(f"A row is a sequence of cells, not the string {cells!r}.")
        if len(cells) != len(header):
            raise ValueError(f"A row has {len(cells)} cells under a header of {len(header)}.")
        plain = (cell.item() if getattr(cell, "ndim", None) == 0 else cell for cell in cells)
        texts = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in plain)
        markup = "".join(f'<{tag} style="{CELL}">{html.escape(text)}</{tag}>' for text in texts)
        return f"<tr>{markup}</tr>"

    # Iterating over a frame gives the names of its columns.
    if isinstance(frame := rows, DataFrame):
        if any(frame.index.names) or frame.index.dtype.kind != "i":  # It is more than row numbers.
            names = [name or "" for name in frame.index.names]
            header = [*names, *header] if len(header) == frame.shape[1] else header
            frame = frame.reset_index(allow_duplicates=True)
        rows = frame.itertuples(index=False)
    body = "".join(line(row, "td") for row in rows)
    markup = f"<table><thead>{line(header, 'th')}</thead><tbody>{body}</tbody></table>"
    publish(f'<div style="overflow-x:auto">{markup}</div>', caption=caption, kind="Table")
