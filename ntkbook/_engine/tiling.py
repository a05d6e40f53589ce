"""Build a kernel matrix from tiles."""


def chunks(n: int, size: int, *, start: int = 0) -> list[slice]:
    """Return consecutive slices of at most `size` that cover range(start, n)."""
    return [slice(first, min(first + size, n)) for first in range(start, n, size)]


def tiles(
    n1: int, n2: int, height: int, width: int | None = None, *, symmetric: bool
) -> list[tuple[slice, slice]]:
    """Return (rows, columns) of tiles that cover an (n1, n2) matrix, or its upper triangle.

    Tiles are square unless `width`, which is at least `height`, is given.
    """
    return [
        (rows, columns)
        for rows in chunks(n1, height)
        for columns in chunks(n2, width or height, start=rows.start if symmetric else 0)
    ]
