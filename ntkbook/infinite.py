"""The kernels of infinitely wide networks, by the recursion of Chapter 7.

Start from Σ = xᵀx′ / d and Θ = 0, and go through the layers. Each has a rule that updates the two:

    an activation ψ      Σ ← E[ψ(z) ψ(z′)]     Θ ← E[ψ̇(z) ψ̇(z′)] Θ
    a layer of weights   Σ ← σ_w² Σ + σ_b²     Θ ← σ_w² Θ + the new Σ

Here (z, z′) is a Gaussian pair with covariance Σ. In the code Σ is `tile.nngp` and Θ is `tile.ntk`, since the
engine cuts the result into tiles and runs these rules on each. A method that ends in an underscore, like an
`out=`, overwrites a tensor that is done with, which keeps a tile in the processor's cache.
"""

import math

import torch
from torch import Tensor, nn

from ntkbook._engine.inputs import Data
from ntkbook._engine.limit import closed_forms, linear
from ntkbook._engine.limit.kernel import limit_kernel
from ntkbook._engine.limit.pair import Expectations, NoLimitError, Pair, with_vjp
from ntkbook._engine.limit.tile import TileState, multiply_add, rule, separate, spare
from ntkbook.layers import Conv, Dense, Erf, Residual

__all__ = ["NoLimitError", "Tile", "infinite_nngp", "infinite_ntk", "rule"]


def infinite_ntk(
    model: nn.Module, x1: Data, x2: Data | None = None, *, dtype: torch.dtype = torch.float64
) -> Tensor:
    """Return Θ∞, the neural tangent kernel of one output as the widths go to infinity: (n1, n2).

    This is the recursion of Chapter 7, Θ ← Σ + σ_w² E[ψ̇(z) ψ̇(z′)] Θ, with one step for each hidden layer.

    For `Dense` and `Conv`, hidden widths and the values of the weights play no part. The kernel of `nn.Linear`
    and `nn.Conv2d` grows with the widths, so for them this is the kernel that a model of these widths
    approaches if it is drawn afresh, with each layer's scales, and the first layer's law, read from its weights.
    Frozen parameters add nothing, and outputs at several pixels are averaged, both as in `empirical_ntk`.

    The result passes gradients to the inputs, and to any `w_std` or `b_std` that is a tensor.

    Args:
        model: An `nn.Sequential` of `Dense`, `Conv`, `nn.Linear`, `nn.Conv2d` and other layers that have a rule.
        x1: Vectors, (n1, features), or images, (n1, channels, height, width).
        x2: Like `x1`. The default is `x1`, for which only one triangle is computed.
        dtype: float64, or float32, which is quicker but loses the small eigenvalues.

    Raises:
        NoLimitError: A layer, or the order of the layers, has no known limit, or their sizes do not fit.
    """
    return limit_kernel(Tile, model, x1, x2, dtype, wants_ntk=True)


def infinite_nngp(
    model: nn.Module, x1: Data, x2: Data | None = None, *, dtype: torch.dtype = torch.float64
) -> Tensor:
    """Return Σ, the covariance of one output at initialisation as the widths go to infinity: (n1, n2).

    This is the recursion of Chapter 7, Σ ← σ_w² E[ψ(z) ψ(z′)] + σ_b². The arguments are those of `infinite_ntk`.
    """
    return limit_kernel(Tile, model, x1, x2, dtype, wants_ntk=False)


class Tile(TileState):
    """One layer's kernels Σ and Θ, as `nngp` and `ntk`, between some rows and some columns of the result."""

    def activation_step(self, values: Tensor, slopes: Tensor | None) -> None:
        """Take the step of an activation, given E[ψ(z) ψ(z′)] and E[ψ̇(z) ψ̇(z′)] by `activate_with`."""
        self.nngp = values
        if self.ntk is not None and slopes is not None:
            self.ntk = torch.mul(slopes, self.ntk, out=spare(self.ntk))


@rule(nn.Sequential)
def _sequential(model: nn.Sequential, tile: Tile) -> None:
    for layer in model:
        tile.through(layer)


@rule(Dense, Conv, nn.Linear, nn.Conv2d)
def _weights(layer: nn.Module, tile: Tile) -> None:
    """Take the step of a layer of weights. A convolution first averages Σ and Θ over its window."""
    scales = linear.gather_inputs(layer, tile)
    w_var, b_var = scales.weight, scales.bias  # σ_w² and σ_b²
    # The layer's own parameters add the new Σ to Θ, unless they are frozen or scaled as PyTorch scales them.
    own = scales.unusual_share(tile.nngp) if tile.wants_ntk else None
    tile.nngp = multiply_add(w_var, tile.nngp, b_var)
    if tile.wants_ntk:
        own = tile.nngp if own is None else own
        tile.ntk = separate(own) if tile.ntk is None else multiply_add(w_var, tile.ntk, own)


@rule(Residual)
def _residual(layer: Residual, tile: Tile) -> None:
    """Add the kernels of the branch to those of the skip, since the two are independent."""
    branch = linear.run_branch(layer, tile)
    tile.nngp = torch.add(tile.nngp, branch.nngp, out=spare(tile.nngp))
    if tile.ntk is not None and branch.ntk is not None:
        tile.ntk = torch.add(tile.ntk, branch.ntk, out=spare(tile.ntk))


def _arc_cosine(pair: Pair) -> Expectations:
    """Return ReLU's expectations, where z and z′ have standard deviations s and s′ and correlation cos θ.

    E[ψ(z) ψ(z′)] = s s′ (sin θ + (π − θ) cos θ) / 2π
    E[ψ̇(z) ψ̇(z′)] = (π − θ) / 2π
    """
    ((s1, *_), (s2, *_)), minus_cos = pair.roots, pair.minus_cos()
    sin = pair.sin_squared(minus_cos).rsqrt_().reciprocal_()  # Twice as quick as sqrt_ on a CPU.
    wedge = torch.atan2(sin, minus_cos)  # π − θ, the angle over which both neurons are on
    values = sin.addcmul_(wedge, minus_cos, value=-1).mul_(s1 / math.tau).mul_(s2)
    return values, wedge.mul_(1 / math.tau) if pair.wants_slope else None


@rule(nn.ReLU, nn.LeakyReLU)
def _relu(layer: nn.Module, tile: Tile) -> None:
    expectations = with_vjp(_arc_cosine, closed_forms.arc_cosine_vjp)
    if isinstance(layer, nn.LeakyReLU):
        expectations = closed_forms.leaky(expectations, layer.negative_slope)
    tile.activate_with(layer, expectations, stretched=expectations)


def _arc_sine(pair: Pair) -> Expectations:
    """Return the error function's expectations, for variances q and q′ and covariance k.

    With Δ² = (q + ½)(q′ + ½) − k², they are (2 / π) arctan(k / Δ) and 2 / (π Δ).
    """
    angle, _, inverse = closed_forms.triangle(pair, 0.5)  # arctan(k / Δ) and 1 / Δ
    return angle.mul_(2 / math.pi), inverse.mul_(2 / math.pi)


@rule(Erf)
def _erf(layer: Erf, tile: Tile) -> None:
    tile.activate_with(layer, _arc_sine)
