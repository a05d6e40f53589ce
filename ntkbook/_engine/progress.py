"""Report progress on long loops."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")


def progress(items: Sequence[T], label: str) -> Iterable[T]:
    """Iterate over `items`, with a progress bar once the loop has run for two seconds."""
    bar = _InNotebook if type(sys.stderr).__module__.startswith("ipykernel") else tqdm
    return bar(items, desc=label, delay=2, leave=False) if len(items) > 1 else items


class _InNotebook(tqdm):
    """Keeps one output up to date, and empties it at the end. Text on stderr could not be taken back."""

    handle: Any = None

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        from IPython.display import display

        self.handle = self.handle or display({"text/plain": ""}, raw=True, display_id=True)
        self.handle.update({} if msg == "" else {"text/plain": str(self)}, raw=True)
