"""ELU and SELU, whose corner at zero defeats the Hermite series.

As for ReLU in Chapter 7, write the pair in polar coordinates. The signs of z and z′ are both negative on an
arc of π − θ, and differ on two arcs of θ. At the angle τ along an arc, |z| = r u and |z′| = r v, with
u = s sin τ and v = s′ sin(arc − τ). The mean over the radius r has a closed form,

    Gₙ(u) = E[rⁿ exp(−r u)],

and what remains is smooth in τ, so a Gauss–Legendre rule integrates it to ten digits or more.
"""

import math
from functools import partial

import torch
from numpy.polynomial.legendre import leggauss
from torch import Tensor, nn

from ntkbook._engine.first_order import recomputed
from ntkbook._engine.limit.pair import Expectations, NoLimitError, Pair, polar
from ntkbook._engine.limit.tile import TileState, rule

WIDEST = 3000
MEAN_RADIUS = math.sqrt(math.pi / 2)
SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


@rule(nn.ELU, nn.SELU)
def elu(layer: nn.Module, tile: TileState) -> None:
    alpha, scale = (layer.alpha, 1.0) if isinstance(layer, nn.ELU) else (SELU_ALPHA, SELU_SCALE)

    def expectations(pair: Pair) -> Expectations:
        value, slope, _ = scale**2 * _integrate(pair, alpha)
        # A neuron with no variance sits on the corner, where PyTorch's slope is that on the left.
        for q in (pair.q1, pair.q2):
            slope = slope * torch.ones_like(q).where(q > 0, 2 * alpha / (1 + alpha))
        # It has no angle either, so there the value is told that its derivative by k is the slope.
        return value + slope * (pair.k - pair.k.detach()) * (pair.q1 * pair.q2 == 0), slope

    def stretched(pair: Pair) -> Expectations:
        return scale**2 * _integrate(pair, alpha)[2], None

    tile.activate_with(layer, expectations, stretched=stretched)


def _both_negative(u: Tensor, v: Tensor) -> list[Tensor]:
    """Return the means of (exp(−r u) − 1)(exp(−r v) − 1) and of exp(−r u) exp(−r v), and that for z ψ̇(z)."""
    drop, g0, g2 = _radial_means(u + v)
    return [(u + v) * drop - u * _mills_drop(u) - v * _mills_drop(v), g0, u * v * g2]


def _signs_differ(u: Tensor, v: Tensor) -> list[Tensor]:
    """Return the means of r u (exp(−r v) − 1) and of exp(−r v), and that for z ψ̇(z), where z > 0 > z′."""
    drop, g0, g2 = _radial_means(v)
    return [-u * (drop + v * g0), g0, -u * v * g2]


def _radial_means(u: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return R(0) − R(u), G₀(u) and G₂(u)."""
    drop = _mills_drop(u)
    g0 = 1 - u * (MEAN_RADIUS - drop)
    return drop, g0, (3 + u * u) * g0 - 1


def _mills_drop(u: Tensor) -> Tensor:
    """Return R(0) − R(u) for the Mills ratio R(u) = ∫ exp(−r²/2 − r u) dr, which gives G₀(u) = 1 − u R(u)."""
    series = u * (1 - u * (MEAN_RADIUS / 2 - u * (1 / 3 - u * (MEAN_RADIUS / 8))))
    return series.where(u < 1e-3, MEAN_RADIUS * (1 - torch.special.erfcx(u * math.sqrt(0.5))))


def _integrate(pair: Pair, alpha: float) -> Tensor:
    """Return the expectations for ψ, ψ̇ and z ψ̇: those of ReLU, plus the three arcs on which a sign is negative."""
    s1, s2, theta = polar(pair)
    wedge = math.pi - theta

    def node(t: float, wedge: Tensor, theta: Tensor, s1: Tensor, s2: Tensor) -> Tensor:
        negative = _both_negative(s1 * (t * wedge).sin(), s2 * ((1 - t) * wedge).sin())
        u, v = s1 * (t * theta).sin(), s2 * ((1 - t) * theta).sin()
        arcs = zip(negative, _signs_differ(u, v), _signs_differ(v, u), strict=True)
        return torch.stack([alpha**2 * wedge * a + alpha * theta * (b + c) for a, b, c in arcs])

    # The integrands bend within 1 / s of an arc's ends, so wide inputs need more nodes.
    widest = max(s1.max().item(), s2.max().item())
    if widest > WIDEST:
        raise NoLimitError(
            f"The kernel of ELU is computed for standard deviations up to {WIDEST:,}, and "
            f"{pair.too_wide(widest)}. At this scale ELU resembles ReLU, which has no such bound."
        )
    nodes, weights = leggauss(math.ceil(10 + 7 * math.sqrt(widest)))
    terms = (recomputed(partial(node, (1 + t) / 2), wedge, theta, s1, s2) for t in nodes.tolist())
    arcs = sum(map(torch.mul, terms, (weights / 2).tolist()))
    relu = s1 * s2 * (theta.sin() + wedge * theta.cos())
    return ((torch.stack([relu, wedge, relu]) + arcs) / math.tau).to(pair.k.dtype)
