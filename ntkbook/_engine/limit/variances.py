"""Each sample's variance at every layer, worked out once and then shared by all tiles.

A first pass sends every sample against itself through the same rules as the tiles, and records the
variances that the rules ask about. Rules ask in the same order on every pass, so a count is the key.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ntkbook._engine.inputs import require_finite
from ntkbook._engine.limit.pair import Pair, PerSample
from ntkbook._engine.limit.tile import TileState

_OVERFLOW = "A layer's variance is too large for float64; scale down the inputs or w_std."


@dataclass
class Table:
    """The variances, each (..., 1, samples) in float64, and what rules have derived from them in `dtype`."""

    variances: list[Tensor] = field(default_factory=list)
    dtype: torch.dtype = torch.float64  # That of the tiles.
    derived: dict[tuple[int, str], list[Tensor]] = field(default_factory=dict)


@dataclass
class Lookup:
    """Serves the tile between the samples `rows` and `columns` of a table.

    If `rows` is None, the tile has the shape (..., 1, n), and its pairs are n samples against themselves.
    The variances are then the tile's own, and are recorded if the table does not have them yet.

    Attributes:
        constant: Whether no gradient is wanted for the variances of the rows, and for those of the columns.
        served: The variances, at each layer that has asked so far.
    """

    table: Table
    rows: slice | None
    columns: slice
    constant: tuple[bool, bool] = (False, False)
    served: list[Tensor] = field(default_factory=list)

    def pair(self, tile: TileState) -> Pair:
        table, index, rows, columns = self.table, len(self.served), self.rows, self.columns
        dtype, all_pairs = tile.nngp.dtype, tile.pixel_axes == 4

        def laid_out(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
            """Where every pixel meets every other, give each side its own two pixel axes."""
            if all_pairs:
                return left[..., None, None, :, :], right[..., None, None, :, :, :, :]
            return left, right

        def cut(whole: Tensor) -> tuple[Tensor, Tensor]:
            right = whole[..., columns]
            return laid_out(right if rows is None else whole[..., rows].mT, right)

        def per_sample(name: str, derive: PerSample) -> tuple[list[Tensor], list[Tensor]]:
            if (index, name) not in table.derived:
                derived = derive(table.variances[index].detach())
                table.derived[index, name] = [part.to(table.dtype) for part in derived]
            left, right = zip(*map(cut, table.derived[index, name]), strict=True)
            return list(left), list(right)

        if rows is None:
            q = tile.same_pixel(tile.nngp)
            # Rounding can go below zero. The gradient of `clamp` at zero depends on PyTorch's version.
            q = q.masked_fill(q < 0, 0)
            q1, q2 = laid_out(q, q)
            if index == len(table.variances):
                table.variances.append(require_finite(q, _OVERFLOW))
        else:
            q1, q2 = cut(q := table.variances[index])
            q1 = (q1.detach() if self.constant[0] else q1).to(dtype)
            q2 = (q2.detach() if self.constant[1] else q2).to(dtype)
        self.served.append(q)
        rounding, wants_slope = tile.rounding * torch.finfo(dtype).eps, tile.ntk is not None
        return Pair(tile.nngp, q1, q2, per_sample, rounding, wants_slope, tile.depth)
