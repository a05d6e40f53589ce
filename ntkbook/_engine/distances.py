"""Squared distances between rows, each accurate to its own size."""

import math

from torch import Tensor

from ntkbook._engine.inputs import Setting, require_finite


def squared_distances(a: Tensor, b: Tensor, unit: Setting) -> Tensor:
    """Return ‖x − x′‖² / unit² for every pair of rows, from the matrix product in ‖x‖² + ‖x′‖² − 2 x·x′.

    The terms cancel when two points are much closer to each other than to the origin. So the origin moves
    into the data, and pairs that still cancel are subtracted directly.
    """
    centre = b.detach()[:: 1 + len(b) // 15].median(0).values  # A mean would follow an outlier.
    left = (a - centre) / unit
    right = left if b is a else (b - centre) / unit
    left_squares, right_squares = left.square().sum(1, keepdim=True), right.square().sum(1)
    too_large = "The inputs are too large to square in float64 at this length_scale; rescale them."
    require_finite(4 * left_squares.sum() + 4 * right_squares, too_large)
    squares = (left_squares + right_squares).addmm_(left, right.mT, alpha=-2)
    # A pair above this floor has lost no more than about four of its sixteen digits.
    close = (squares < 1e-4 * left_squares).nonzero()
    for i, j in close.mT.split(math.ceil(2**22 / a.shape[1]), dim=1):
        squares[i, j] = ((a[i] - b[j]) / unit).square().sum(1)
    return squares
