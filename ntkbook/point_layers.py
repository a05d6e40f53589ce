"""Layers in which each unit is a point μ of the input space (Chapter 19). Follow them with an activation."""

import math
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from ntkbook._engine.inputs import Data, as_rows, require_memory, require_positive


class _Points(nn.Module):
    """The parameter `points`, (out_features, in_features), and the two ways to start it."""

    def __init__(self, in_features: int, out_features: int, *, radius: float = 0.3) -> None:
        super().__init__()
        require_positive(min(in_features, out_features), "Each size of a layer")
        require_positive(radius, "radius")
        self.in_features, self.out_features = in_features, out_features
        directions = functional.normalize(torch.randn(out_features, in_features), dim=1)
        self.points = nn.Parameter(radius * directions)

    @classmethod
    def from_points(cls, points: Data, *, dtype: torch.dtype | None = None) -> Self:
        """Return a layer that starts at a copy of `points`, (units, features), in the default or given dtype."""
        rows = as_rows(points, "points", dtype=dtype or torch.get_default_dtype())
        with torch.random.fork_rng(devices=[]):
            layer = cls(rows.shape[1], len(rows)).to(rows)
        layer.points = nn.Parameter(rows.clone())
        return layer

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}"


class PointPlane(_Points):
    """The point neuron, `μ · x − ‖μ‖²`: zero on the hyperplane through μ whose normal is μ.

    It has no hyperplane through the origin, and is never positive at the origin, so centre the inputs.
    The points start in random directions at distance `radius` from the origin; keep that below the
    inputs' spread along one direction, or a following ReLU is off for every input. `from_points` starts
    them at given places. A narrow layer of these learns to fire too rarely; `SignedDistance` does not.
    """

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.points, -self.points.square().sum(1))


class ScaledPointPlane(PointPlane):
    """A `PointPlane` times a learned number per unit, `gain * (μ · x − ‖μ‖²)`.

    The gain starts at one. It sets the slope and the positive side, and μ the hyperplane.
    """

    def __init__(self, in_features: int, out_features: int, *, radius: float = 0.3) -> None:
        super().__init__(in_features, out_features, radius=radius)
        self.gain = nn.Parameter(torch.ones(out_features))

    def forward(self, x: Tensor) -> Tensor:
        return self.gain * super().forward(x)


class SignedDistance(_Points):
    """The signed distance from the hyperplane of a `PointPlane`, `μ · x / ‖μ‖ − ‖μ‖`.

    A point at the origin defines no hyperplane. Its unit outputs zero, with a finite gradient.
    """

    def forward(self, x: Tensor) -> Tensor:
        length = _length(self.points)
        normals = self.points / torch.where(length == 0, 1, length)[:, None]
        return functional.linear(x, normals, -length)


class PointDistance(_Points):
    """The Euclidean distance to each point, `‖x − μ‖`, with a gradient of zero where x equals μ.

    Follow it with a function that falls with distance, such as `exp(−distance²)`, and use `from_points`
    to start at the centres of k-means. The differences x − μ are formed in full, which is accurate at any
    distance from the origin and takes memory for samples × units × features numbers.
    """

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1:] != (self.in_features,):  # A single feature would broadcast silently.
            raise ValueError(
                f"x has shape {tuple(x.shape)}, where the last axis needs {self.in_features} features."
            )
        shape = (2, math.prod(x.shape[:-1]), *self.points.shape)
        require_memory(shape, x.device, "The differences with their squares", self.points.dtype)
        return _length(x[..., None, :] - self.points)


def _length(vectors: Tensor) -> Tensor:
    """Return norms along the last axis, whose derivatives of every order are zero at the zero vector."""
    wide = torch.promote_types(vectors.dtype, torch.float32)  # In float16, 256² overflows.
    squared = vectors.to(wide).square().sum(-1)
    zero = squared == 0
    return squared.masked_fill(zero, 1).sqrt().masked_fill(zero, 0).to(vectors.dtype)
