"""The expectations of any smooth pointwise activation, from its Hermite series.

If ψ(s z) = Σ aₖ(s) hₖ(z) in the orthonormal Hermite polynomials, then a Gaussian pair with standard
deviations s, s′ and correlation c has E[ψ ψ] = Σ aₖ(s) aₖ(s′) cᵏ. The integrals are thus done once a sample,
not once a pair, and the energy that the series misses bounds its error.
"""

import copy
import functools
import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ntkbook._engine.inputs import require_memory
from ntkbook._engine.limit.pair import Expectations, Formulas, NoLimitError, Pair, with_vjp
from ntkbook._engine.tiling import chunks

# Lengths to try, and the share of the energy that each may miss. Kernel matrices are ill-conditioned, so the
# aim is the rounding level. The last resort still keeps a hundred layers within 1e-5.
TOLERANCES = {64: 1e-13, 256: 1e-13, 1024: 1e-13, 4096: 1e-7}
GRADIENT_TOLERANCE = 1e-9
PROBES = 256


def is_pointwise(layer: nn.Module) -> bool:
    """Return whether the layer has no parameters, and applies one fixed function to every entry."""
    if next(layer.parameters(), None) is not None:
        return False
    function = in_float64(layer, torch.device("cpu"))
    points = torch.linspace(-4, 5, 48, dtype=torch.float64)
    try:
        with torch.random.fork_rng(devices=[]):
            alone = torch.cat([function(half.clone()) for half in points[:, None].split(24)])
            images = function(points.flip(0).view(2, 2, 3, 4))
    except (RuntimeError, ValueError, IndexError, TypeError):
        return False  # It needs inputs of some shape, so it is not pointwise.
    fits = images.shape == (2, 2, 3, 4) and alone.numel() == len(points)
    return fits and torch.allclose(images.flatten().flip(0), alone.flatten(), rtol=1e-9, atol=1e-12)


def formulas(layer: nn.Module, *, stretched: bool = False) -> Formulas:
    """Return the formulas for ψ = `layer` or, if `stretched` is set, for z ψ̇(z) in its place."""

    def expectations(pair: Pair) -> Expectations:
        mean = _means(pair, *coefficients(layer, pair, orders=2, stretched=stretched))
        return mean(0, 0), mean(1, 1) if pair.wants_slope else None

    def vjp(pair: Pair, value_grad: Tensor, slope_grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """By Price's theorem, ∂/∂k differentiates both factors once, and ∂/∂q half of one factor twice."""
        mean = _means(pair, *coefficients(layer, pair, orders=4, stretched=stretched))
        q1_grad = (mean(2, 0) * value_grad + mean(3, 1) * slope_grad) / 2
        q2_grad = (mean(0, 2) * value_grad + mean(1, 3) * slope_grad) / 2
        return mean(2, 2) * slope_grad, q1_grad, q2_grad  # Autograd sums each to its own shape.

    return with_vjp(expectations, vjp)


def _means(pair: Pair, z1: list[Tensor], z2: list[Tensor]) -> Callable[[int, int], Tensor]:
    """Return the function from (i, j) to E[ψ⁽ⁱ⁾(z) ψ⁽ʲ⁾(z′)], given the coefficients of those derivatives."""
    cos = pair.minus_cos().neg_()
    square = cos.square()
    largest, eps = square.max().item(), torch.finfo(cos.dtype).eps
    # Powers below rounding need no terms.
    terms = math.ceil(math.log(eps) / math.log(largest)) if 0 < largest < 1 else None

    def horner(left: Tensor, right: Tensor) -> Tensor:
        total = torch.zeros_like(square)
        for power in reversed(range(min(len(left), len(right)))[:terms]):
            total.mul_(square).addcmul_(left[power], right[power])
        return total

    return lambda i, j: horner(z1[2 * i], z2[2 * j]) + cos * horner(z1[2 * i + 1], z2[2 * j + 1])


def coefficients(
    layer: nn.Module, pair: Pair, orders: int = 2, stretched: bool = False
) -> tuple[list[Tensor], list[Tensor]]:
    """Return, for z and for z′, the even and then the odd coefficients of each derivative in turn."""

    def derive(q: Tensor) -> list[Tensor]:
        function, std = in_float64(layer, q.device), q.sqrt().flatten()
        for length in TOLERANCES:
            series = functools.partial(_series, function, orders, stretched, length)
            # The widest input is the hardest, so it alone settles whether this length is worth trying.
            if series(std.max()[None], PROBES) and (parts := series(std, PROBES // 32)):
                return [part.view(len(part), *q.shape) for part in parts]
        raise NoLimitError(
            f"The {'kernel' if orders == 2 else 'gradient of the kernel'} of {type(layer).__name__} cannot be "
            "computed to 1e-5. If the function has a corner, use ReLU, ELU, GELU or Erf, or add a rule. "
            f"If not, it changes too quickly for its inputs: {pair.too_wide(std.max().item())}."
        )

    return pair.per_sample(f"{orders} series, stretched={stretched}", derive)


def in_float64(layer: nn.Module, device: torch.device) -> nn.Module:
    return copy.deepcopy(layer).to(device, torch.float64)


def derivatives(function: nn.Module, points: Tensor, orders: int, stretched: bool) -> Tensor | None:
    """Return the function and its derivatives, stacked, or None if autograd cannot follow it."""
    with torch.inference_mode(False), torch.enable_grad():
        z = points.clone().requires_grad_()

        def derivative(values: Tensor, *, again: bool) -> Tensor:
            if not values.requires_grad:
                return torch.zeros_like(z)
            (dz,) = torch.autograd.grad(values.sum(), z, create_graph=again, materialize_grads=True)
            return dz

        rows = [function(z.clone())]
        if not rows[0].requires_grad:
            return None
        if stretched:
            rows = [z * derivative(rows[0], again=True)]
        while len(rows) < orders:
            rows.append(derivative(rows[-1], again=len(rows) + 1 < orders))
    return torch.stack([row.detach() for row in rows])


def _series(
    function: nn.Module, orders: int, stretched: bool, length: int, std: Tensor, probes: int
) -> list[Tensor] | None:
    """Return each derivative's even and odd coefficients, (terms, samples), or None if `length` is too short."""
    tolerance = max(TOLERANCES[length], GRADIENT_TOLERANCE if orders > 2 else 0)
    points, polynomials, root_weights = _grid(length, std.device)
    nodes, step = len(root_weights), PROBES // probes
    points = torch.cat([points[:nodes], points[chosen := slice(nodes + step // 2, None, step)]])
    require_memory((2 * orders, length, len(std)), std.device, "The activation's series")
    terms = std.new_empty(orders, length, len(std))
    # The largest share of a sample's energy that each term holds.
    shares = std.new_zeros(orders, length)
    for part in chunks(len(std), 2**17 // len(points)):
        values = derivatives(function, points[:, None] * std[part], orders, stretched)
        if values is None:
            return None
        weighted = values[:, :nodes].mul_(root_weights[:, None])
        terms[..., part] = series = polynomials[:, :nodes] @ weighted
        # A fast wave can look like a slow one at evenly spaced nodes, but not between them as well.
        between = (polynomials[:, chosen].mT @ series - values[:, nodes:]).square_()
        energy, kept = weighted.square_().sum(1, keepdim=True), series.square_()
        # Energy at the ends of the grid means that the function outgrows the Gaussian.
        missed = energy - kept.sum(1, keepdim=True) + weighted[:, :1] + weighted[:, -1:]
        # A higher derivative may be all rounding, and then the slope sets the scale.
        energy[2:] += energy[1]
        if not (missed.maximum(between.mean(1, keepdim=True) / 30) <= tolerance * energy).all():
            return None
        shares = shares.maximum(kept.div_(energy).nan_to_num_().amax(2))
    # Even and odd terms are cut separately, since symmetric functions have only one kind.
    tails = shares.view(orders, -1, 2).flip(1).cumsum(1)
    counts = (tails > (1e-16 if orders == 2 else 1e-14)).sum(1).tolist()
    pairs = itertools.product(range(orders), range(2))
    return [terms[order, odd::2][: counts[order][odd]].clone() for order, odd in pairs]


@functools.cache
def _grid(length: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return points, the polynomials there, (length, points), and the roots of the nodes' Gaussian weights.

    The points are the nodes of the trapezoid rule, where the polynomials are multiplied by those roots, and then
    the probes: Gaussian quantiles, which fall between the nodes.
    """
    half = math.ceil(8 * math.sqrt(length))  # About four nodes to each wave of the last polynomial.
    nodes = torch.linspace(-12, 12, 2 * half + 1, dtype=torch.float64, device=device)
    quantiles = (torch.arange(PROBES, dtype=torch.float64, device=device) + 0.382) / PROBES
    points = torch.cat([nodes, torch.special.ndtri(quantiles)])
    root_weights = (-nodes.square() / 2).softmax(0).sqrt()
    rows = [torch.cat([root_weights, torch.ones_like(quantiles)])]
    rows.append(points * rows[0])
    for k in range(2, length):
        rows.append((points * rows[-1] - math.sqrt(k - 1) * rows[-2]) / math.sqrt(k))
    return points, torch.stack(rows), root_weights
