"""The rest of the closed forms: ReLU's gradient, leaky ReLU, GELU, and what GELU shares with Erf.

As in Chapter 7, z and z′ have standard deviations s and s′, and the angle between them is θ. Their variances
are q and q′, and their covariance is k = s s′ cos θ.
"""

import math

import torch
from torch import Tensor, nn

from ntkbook._engine.limit import hermite
from ntkbook._engine.limit.pair import Expectations, Formulas, Gradients, Pair
from ntkbook._engine.limit.tile import TileState, multiply_add, rule, spare


def arc_cosine_vjp(pair: Pair, value_grad: Tensor, slope_grad: Tensor) -> Gradients:
    """The slope by k is c = 1 / (2π s s′ sin θ). By ln q, it is −c k / 2, and the value is s s′ sin θ / 4π."""
    (s1, inverse1, *_), (s2, inverse2, *_) = pair.roots
    cos = torch.mul(pair.k, inverse1).mul_(inverse2)
    sin_squared = torch.addcmul(cos.new_ones(()), cos, cos, value=-1, out=cos)
    # At θ = 0 and θ = π the slope has a corner, and its derivative counts as zero, as that of |x| does.
    cosecant = torch.threshold(sin_squared, 2 * pair.rounding, math.inf).rsqrt_()
    area = sin_squared.mul_(cosecant).mul_(s1 / math.tau).mul_(s2)
    k_grad = cosecant.mul_(inverse1 / math.tau).mul_(inverse2).mul_(slope_grad)
    by_log = area.mul_(value_grad).addcmul_(k_grad, pair.k, value=-1)
    q1_grad, q2_grad = (
        by_log.sum_to_size(q.shape) * inverse * inverse / 2 if q.requires_grad else None
        for q, inverse in ((pair.q1, inverse1), (pair.q2, inverse2))
    )
    return k_grad, q1_grad, q2_grad


def leaky(relu: Formulas, a: float) -> Formulas:
    """Return the formulas of ψ(z) = a z + (1 − a) ReLU(z). If the neurons are on with probabilities p and p′:

    E[ψ(z) ψ(z′)] = a k + (1 − a)² × that of ReLU
    E[ψ̇(z) ψ̇(z′)] = a² + a (1 − a)(p + p′) + (1 − a)² × that of ReLU
    """

    def expectations(pair: Pair) -> Expectations:
        linear, p1, p2 = a * pair.k, pair.q1.detach().sign() / 2, pair.q2.detach().sign() / 2
        value, slope = relu(pair)
        if slope is not None:
            slope = multiply_add((1 - a) ** 2, slope, a**2 + a * (1 - a) * p1) + a * (1 - a) * p2
        return multiply_add((1 - a) ** 2, value, linear), slope

    return expectations


def triangle(pair: Pair, a: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return φ, tan φ = k / Δ, and 1 / Δ, for Δ² = (q + a)(q′ + a) − k².

    Δ² is formed as r Δ², with r = 1 / (q + a), so that no product of two variances can overflow.
    """
    r = 1 / (pair.q1 + a)
    k = torch.mul(pair.k, r.sqrt(), out=pair.scratch)
    # r Δ² = r (q q′ − k²) + a r q′ + a. The first term is zero at θ = 0, and rounding must leave it so.
    area = (pair.q1 * r * (1 - 2 * pair.rounding) * pair.q2).addcmul_(k, k, value=-1).relu_()
    inverse = torch.addcmul(area, a * r, pair.q2, out=spare(area)).add_(a).rsqrt_()
    tan = torch.mul(k, inverse, out=spare(k))
    phi = torch.atan2(tan, tan.new_ones(()))  # Twice as quick as atan on a CPU.
    return phi, tan, torch.mul(inverse, r.sqrt(), out=spare(inverse))


def _gelu(pair: Pair) -> Expectations:
    """With Δ² = (q + 1)(q′ + 1) − k², tan φ = k / Δ and r = 1 / (q + 1):

    E[ψ(z) ψ(z′)] = Δ ((π/2 + φ + r r′ tan φ) tan φ + q r q′ r′) / 2π
    E[ψ̇(z) ψ̇(z′)] = (π/2 + φ + (1 / Δ² + r + r′) tan φ) / 2π
    """
    phi, tan, inverse = triangle(pair, 1.0)
    wedge, r1, r2 = phi.add_(math.pi / 2), 1 / (pair.q1 + 1), 1 / (pair.q2 + 1)
    value = torch.addcmul(wedge, tan * r1, r2).mul_(tan).addcmul_(pair.q1 * r1, pair.q2 * r2)
    slope = torch.addcmul(wedge, torch.addcmul(r1, inverse, inverse).add_(r2), tan)
    return value.div_(inverse).mul_(1 / math.tau), slope.mul_(1 / math.tau)


@rule(nn.GELU)
def gelu(layer: nn.GELU, tile: TileState) -> None:
    tile.activate_with(layer, _gelu if layer.approximate == "none" else hermite.formulas(layer))
