"""The hyperplanes behind a nearest-centre rule such as k-means, and networks made from them (Chapter 18)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ntkbook._engine import inputs
from ntkbook._engine.inputs import Data, as_batch, as_rows
from ntkbook._engine.tiling import chunks

_CHUNK_ENTRIES = 2**18  # Keeps the (samples, centres, features) differences in the CPU's cache.


@dataclass(frozen=True)
class Bisectors:
    """The k(k − 1)/2 hyperplanes `weight @ x + bias = 0` that lie halfway between two centres.

    For the pair (i, j), `weight @ x + bias` is (‖x − μ_j‖² − ‖x − μ_i‖²) / 2, positive on the side of i.

    Attributes:
        weight: The normals μ_i − μ_j, (planes, features), in float64.
        bias: −(μ_i − μ_j) · (μ_i + μ_j) / 2, (planes,), in float64.
        pairs: The indices i < j, (planes, 2), in the order (0, 1), (0, 2), ..., (k − 2, k − 1).
    """

    weight: Tensor
    bias: Tensor
    pairs: Tensor


def bisectors(centers: Data) -> Bisectors:
    """Return the perpendicular bisector of each pair of rows of `centers`, (k, features).

    Two equal centres have no bisector; their weight and bias are zero.
    """
    mu = as_rows(centers, "centers")
    k, features = mu.shape
    inputs.require_memory((3, k * (k - 1) // 2, features), mu.device, "Building the bisectors")
    i, j = pairs = torch.triu_indices(k, k, offset=1, device=mu.device)
    weight = mu[i] - mu[j]
    bias = -(weight * (mu[i] + mu[j])).sum(1) / 2  # ‖μ_j‖² − ‖μ_i‖² would cancel far from zero.
    inputs.require_finite(bias, "The centres are too large for float64; rescale them.", ValueError)
    return Bisectors(weight, bias, pairs.T)


class KMeansNetwork(nn.Module):
    """The module that `kmeans_network` returns. Its only state is `centers`, in float64."""

    def __init__(self, centers: Data) -> None:
        super().__init__()
        # Not a buffer, which `model.float()` would round, changing the votes.
        self.centers = as_rows(centers, "centers").clone()
        self.columns = _column_names(centers)

    def get_extra_state(self) -> Tensor:
        return self.centers

    def set_extra_state(self, state: Tensor) -> None:
        self.centers = as_rows(state, "centers", shape=self.centers.shape).clone()

    def forward(self, x: Data) -> Tensor:
        points = as_rows(x, "x", features=self.centers.shape[1])
        _require_columns(x, self.columns)
        mu = self.centers.to(points.device)
        inputs.require_memory((len(points), len(mu)), mu.device, "The table of votes", torch.long)
        votes = points.new_empty(len(points), len(mu), dtype=torch.long)
        # Measuring in a power of two rounds nothing, and keeps the squares within range.
        unit = math.ldexp(0.5, math.frexp((mu - mu[0]).abs().max().item())[1])
        for rows in chunks(len(points), max(1, _CHUNK_ENTRIES // mu.numel())):
            scores = _scores(points[rows] / unit, mu / unit)
            # A centre beats exactly those ranked after it, and a stable sort ranks ties by index.
            ranks = scores.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
            votes[rows] = len(mu) - 1 - ranks
        return votes

    def extra_repr(self) -> str:
        return f"k={len(self.centers)}, in_features={self.centers.shape[1]}"


def _scores(x: Tensor, mu: Tensor) -> Tensor:
    """Return each centre's bisector against a centre near x, (n, k); differences give all bisectors.

    Measured from that centre, the result is accurate both far from the origin, where products with x
    cancel, and far from every centre, where the distances round to the same number.
    """
    anchor = mu[torch.cdist(x, mu, compute_mode="donot_use_mm_for_euclid_dist").argmin(1), None]
    normals = mu - anchor
    scores = (normals * (x[:, None] - anchor - normals / 2)).sum(2)
    message = "x is too far from the centres to compare them in float64; rescale both."
    return inputs.require_finite(scores, message, ValueError)


def kmeans_network(centers: Data) -> KMeansNetwork:
    """Return a module that maps inputs (n, features) to each centre's votes, (n, k) integers.

    The bisector of centres i < j gives one vote to the centre on whose side the input lies. **A tie
    goes to the lower index**, i. The counts are then always 0, 1, ..., k − 1 in some order, and
    `votes.argmax(1)`, the centre with k − 1 votes, is the nearest one: the label of `KMeans.predict`.

    Hyperplanes rounded one by one can vote in a circle. So each is evaluated as the difference of two
    scores, one per centre, in float64 whatever the inputs' dtype. That also takes time proportional to
    k, apart from a sort, and not k². Votes have no gradient; for a trainable layer see `hyperplane_layer`.

    Args:
        centers: (k, features), such as `KMeans.cluster_centers_` or any other prototypes. They are copied.
    """
    return KMeansNetwork(centers)


def hyperplane_layer(
    weight: Data, bias: Data, *, x: Data | None = None, dtype: torch.dtype | None = None
) -> nn.Linear:
    """Return a trainable layer whose units start as the hyperplanes `weight @ x + bias = 0`.

    Args:
        weight: Normals, (units, features), from `bisectors` or a linear classifier's `coef_`. A vector
            is one unit.
        bias: Offsets, (units,), such as its `intercept_`, or one number for all units.
        x: Inputs, (n, features). If given, each unit is rescaled to a standard deviation of one on
            them. That moves no hyperplane.
        dtype: The layer's dtype; torch's default unless given. As with any `nn.Linear`, centre data that
            lies far from the origin before fitting the hyperplanes, or use float64.
    """
    normals = as_rows(torch.atleast_2d(as_batch(weight, "weight")), "weight")
    offsets = inputs.as_tensor(bias, "bias").to(normals)
    offsets = offsets if offsets.ndim else offsets.repeat(len(normals))
    offsets = inputs.as_shape(offsets, "bias", (len(normals),))
    if x is not None:
        _require_columns(x, _column_names(weight))
        spread = _spread(normals, as_batch(x, "x", device=normals.device))
        normals, offsets = normals / spread[:, None], offsets / spread
    dtype = dtype or torch.get_default_dtype()
    layer = nn.Linear(normals.shape[1], len(normals), device="meta")  # Draws no random numbers.
    layer.weight = nn.Parameter(as_batch(normals, "weight", dtype=dtype).clone())
    layer.bias = nn.Parameter(as_batch(offsets, "bias", dtype=dtype).clone())
    return layer


def _spread(normals: Tensor, x: Tensor) -> Tensor:
    """Return each unit's standard deviation on x, and refuse one that is no more than x's rounding."""
    points = as_rows(x, "x", features=normals.shape[1])
    spread = ((points - points[0]) @ normals.T).std(0, correction=0)
    inputs.require_finite(spread, "x is too large to measure its spread; rescale it.", ValueError)
    eps = torch.finfo(x.dtype if x.is_floating_point() else torch.float64).eps
    constant = spread <= 2 * (eps * points.abs().amax(0) * normals).norm(dim=1)
    if constant.any():
        raise ValueError(
            f"Units {constant.nonzero().flatten().tolist()} are constant on x, up to its rounding, and "
            "cannot be rescaled; drop them, or pass more varied inputs."
        )
    return spread


def _require_columns(x: Data, expected: list[str]) -> None:
    names = _column_names(x)
    if names and expected and names != expected:
        raise ValueError(f"x has the columns {names}, where {expected} are needed.")


def _column_names(value: Data) -> list[str]:
    """Return a data frame's column names. Columns that are merely numbered have none."""
    return [name for name in getattr(value, "columns", []) if isinstance(name, str)]
