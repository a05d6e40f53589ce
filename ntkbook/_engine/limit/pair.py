"""The Gaussian pair (z, z′) that an activation receives, and a way to differentiate its two expectations."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeAlias

import torch
from torch import Tensor

from ntkbook._engine.first_order import custom_vjp

PerSample: TypeAlias = Callable[[Tensor], list[Tensor]]
"""Maps all samples' variances to quantities that depend on them alone, and end in the same axes."""
Expectations: TypeAlias = tuple[Tensor, Tensor | None]
"""The value E[ψ(z) ψ(z′)], and the slope E[ψ̇(z) ψ̇(z′)], which may be None if nothing needs it."""
Formulas: TypeAlias = Callable[["Pair"], Expectations]
Gradients: TypeAlias = tuple[Tensor, Tensor | None, Tensor | None]
"""What the gradients of the value and the slope give to k (through the slope alone), to q1 and to q2."""


class NoLimitError(ValueError):
    """A layer, or an order of layers, has no infinite-width kernel that ntkbook can compute."""


@dataclass
class Pair:
    """One neuron's pre-activations z and z′ at the samples along a tile's rows and columns.

    Autograd follows `k`, `q1` and `q2`. It does not follow `per_sample` or the methods, so formulas that use
    those need `with_vjp`.

    Attributes:
        k: Their covariance.
        q1: The variance of z, which broadcasts against `k`.
        q2: The variance of z′.
        per_sample: Given a name and a function of a variance, returns that function of `q1` and of `q2`. It is
            worked out once for each sample, and then shared by all tiles.
        rounding: Correlations this close to ±1 count as ±1.
        wants_slope: Whether anything needs E[ψ̇(z) ψ̇(z′)].
        depth: The number of layers with weights so far.
        scratch: `k` itself if a formula may overwrite it, and otherwise None. It is meant for `out=`.
    """

    k: Tensor
    q1: Tensor
    q2: Tensor
    per_sample: Callable[[str, PerSample], tuple[list[Tensor], list[Tensor]]]
    rounding: float
    wants_slope: bool
    depth: int
    scratch: Tensor | None = None

    @cached_property
    def roots(self) -> tuple[list[Tensor], list[Tensor]]:
        """For z and for z′: s, then 1 / s or zero, and then a mask of the samples with no variance, if any."""
        return self.per_sample("roots", _roots)

    def minus_cos(self) -> Tensor:
        """Return −cos θ = −k / (s s′), in the place of `scratch`."""
        (_, inverse1, *silent1), (_, inverse2, *silent2) = self.roots
        minus_cos = torch.mul(self.k, -inverse1, out=self.scratch).mul_(inverse2)
        # A neuron with no variance sits on ReLU's corner, where PyTorch counts it as off. That is θ = π.
        for silent in (*silent1, *silent2):
            minus_cos.masked_fill_(silent.bool(), 1)
        # Depth can amplify the distance from θ = 0, so a sample that meets its copy is put back on it.
        return torch.threshold_(minus_cos, self.rounding - 1, -1)

    def sin_squared(self, cos: Tensor) -> Tensor:
        """Return 1 − cos² θ, or zero if that is rounding."""
        square = torch.addcmul(cos.new_ones(()), cos, cos, value=-1)
        return torch.threshold_(square, 2 * self.rounding, 0)

    def too_wide(self, std: float) -> str:
        """Return the words for inputs that are too large for an activation: where, and what to do."""
        where = f"in hidden layer {self.depth} the standard deviation"
        if self.depth == 1:
            return f"{where} is {std:.3g}. Standardise the data, or lower w_std"
        return f"{where} has grown to {std:.3g}. Lower w_std, or add nn.LayerNorm"


def _roots(q: Tensor) -> list[Tensor]:
    return [q.sqrt(), q.rsqrt()] if q.all() else [q.sqrt(), q.rsqrt().where(q > 0, 0), q == 0]


def with_vjp(formulas: Formulas, vjp: Callable[[Pair, Tensor, Tensor], Gradients]) -> Formulas:
    """Give formulas a gradient that was worked out on paper. Autograd sees neither, so both may work in place."""

    def expectations(pair: Pair) -> Expectations:
        if not torch.is_grad_enabled():
            return formulas(pair)

        def backward(value_grad: Tensor, slope_grad: Tensor) -> tuple[Tensor | None, ...]:
            k_grad, *q_grads = vjp(pair, value_grad, slope_grad)
            # By Price's theorem, the derivative of the value by k is the slope.
            return k_grad.addcmul_(saved_slope, value_grad), *q_grads

        forward = partial(formulas, replace(pair, wants_slope=True))
        value, slope = custom_vjp(forward, backward, pair.k, pair.q1, pair.q2)
        saved_slope = slope.detach()  # With its graph it would keep itself alive.
        return value, slope

    return expectations


def root(square: Tensor) -> Tensor:
    """Return a square root whose derivative at zero counts as zero."""
    return square.where(square > 0, 0).sqrt()


def polar(pair: Pair) -> tuple[Tensor, Tensor, Tensor]:
    """Return s, s′ and θ in float64, for autograd to follow. At θ = 0 and θ = π the derivative counts as zero."""
    s1, s2 = root(pair.q1.double()), root(pair.q2.double())
    cos = pair.k / (s1 * s2).where(s1 * s2 > 0, torch.inf)
    return s1, s2, torch.atan2(root(pair.sin_squared(cos)), cos)
