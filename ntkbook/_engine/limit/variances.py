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
class Lookup:
    """Serves the tile between the samples `rows` and `columns` of a table.

    If `rows` is None, the tile has the shape (..., 1, n), and its pairs are n samples against themselves.
    The variances are then the tile's own, and are recorded if the table does not have them yet.

    Attributes:
        table: The variances at each layer that asks, (..., 1, samples) in float64.
        derived: What rules have derived from them, also in float64, by layer and name.
        constant: Whether no gradient is wanted for the variances of the rows, and for those of the columns.
        served: The variances, at each layer that has asked so far.
    """

    table: list[Tensor]
    derived: dict[tuple[int, str], list[Tensor]]
    rows: slice | None
    columns: slice
    constant: tuple[bool, bool] = (False, False)
    served: list[Tensor] = field(default_factory=list)

    def pair(self, tile: TileState) -> Pair:
        # Autograd's nodes keep the functions below. If those held `self`, `served` would keep its graph for ever.
        table, derived, index, rows = self.table, self.derived, len(self.served), self.rows
        dtype, all_pairs = tile.nngp.dtype, tile.pixel_axes == 4

        def sides(whole: Tensor, columns: slice = self.columns) -> tuple[Tensor, Tensor]:
            right = whole[..., columns].to(dtype=dtype)
            left = right if rows is None else whole[..., rows].mT.to(dtype=dtype)
            if all_pairs:  # Every pixel meets every other, so each side has its own two axes.
                return left[..., None, None, :, :], right[..., None, None, :, :, :, :]
            return left, right

        def per_sample(name: str, derive: PerSample) -> tuple[list[Tensor], list[Tensor]]:
            if (index, name) not in derived:
                derived[index, name] = derive(table[index].detach())
            left, right = zip(*map(sides, derived[index, name]), strict=True)
            return list(left), list(right)

        if rows is None:
            # Rounding can go below zero. The gradient of `clamp` at zero depends on PyTorch's version.
            q = tile.same_pixel(tile.nngp).relu()
            q1, q2 = sides(q, slice(None))
            if index == len(table):
                table.append(require_finite(q, _OVERFLOW))
        else:
            q1, q2 = sides(q := table[index])
            q1 = q1.detach() if self.constant[0] else q1
            q2 = q2.detach() if self.constant[1] else q2
        self.served.append(q)
        rounding, wants_slope = tile.rounding * torch.finfo(dtype).eps, tile.ntk is not None
        return Pair(tile.nngp, q1, q2, per_sample, rounding, wants_slope, tile.depth)
