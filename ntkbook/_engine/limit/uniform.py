"""A first layer with uniform weights, which is how PyTorch draws them.

Later layers sum over ever more units, so their pre-activations are Gaussian whatever the law of their weights.
The first sums over a fixed number of features, and if a few of them dominate then no width makes it Gaussian.
Its activation's two expectations are then means over a fixed Sobol sample of the weights, which makes them
Gram matrices of features: positive semidefinite, smooth in the inputs, and the same on every call.

A forecast multiplies one call's kernel by the inverse of another's, which can blow a gap of 1% up without bound.
So the model alone fixes the sample, and an input is always sampled or never: other inputs can only get it refused.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial, reduce
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from ntkbook._engine.first_order import custom_vjp, recomputed
from ntkbook._engine.inputs import require_memory
from ntkbook._engine.limit import hermite, linear
from ntkbook._engine.limit.network import Network
from ntkbook._engine.limit.pair import Expectations, NoLimitError, Pair, polar, root
from ntkbook._engine.limit.scales import Weighted
from ntkbook._engine.limit.sweep import Sweep
from ntkbook._engine.limit.tile import TileState, find_rule, rule
from ntkbook.layers import Erf

UNIFORM = -1.2  # Laws are told by their excess kurtosis, which is zero for the Gaussian.
PROBES = 64
FEW_FEATURES = 128
NEARLY_GAUSSIAN = 0.07  # A kurtosis κ changes an activation's expectations by at most κ / 8.
_Both: TypeAlias = tuple[float, float]  # Something of the weights, and the same of the biases.


def honour_law(model: nn.Module, network: Network, batches: list[Tensor]) -> Network:
    """Return a network whose kernel is within 1% of the limit under the first layer's law, or refuse."""
    first, *rest = network.layers
    if not isinstance(first, nn.Linear | nn.Conv2d) or not any(laws := _read_laws(first)):
        return network
    passed = (linear.identity, linear.flatten, linear.layer_norm, linear.average_pool)
    index = next((i for i, layer in enumerate(rest) if find_rule(layer) not in passed), None)
    if index is None or isinstance(rest[index], Weighted):
        return network  # A linear layer reads only the covariance.
    scales, activation = network.scales[first], rest[index]
    variances = float(scales.weight) / scales.inputs, float(scales.bias)
    able = not scales.windows and {*laws} <= {0, UNIFORM} and hermite.is_pointwise(activation)
    always = able and scales.inputs <= FEW_FEATURES
    kurtosis = torch.cat([_kurtosis(first, x.detach(), variances, laws) for x in batches])
    dominated = (kurtosis > NEARLY_GAUSSIAN) | always
    if not dominated.any():
        return network

    if able and dominated.all() and scales.inputs < torch.quasirandom.SobolEngine.MAXDIM:
        norms = [layer.eps for layer in rest[:index] if isinstance(layer, nn.LayerNorm)]
        factors = partial(_factors, variances, norms)
        size = 2**14 if scales.inputs <= 2 else 2**16
        if always and scales.inputs > 32 and not isinstance(activation, nn.ReLU | nn.LeakyReLU):
            size = 2**18  # Where an activation saturates, only a few points see its slope.

        def sampled(part: slice) -> Network:
            layer = _Sampled(activation, factors, lambda: _sobol(scales.inputs, laws, size)[part])
            return replace(network, layers=[first, *rest[:index], layer, *rest[index + 1 :]])

        # The mean of two independent halves is off by about half of their difference.
        halves = sampled(slice(size // 2)), sampled(slice(size // 2, size))
        probes = torch.cat([x[:: math.ceil(len(x) * len(batches) / PROBES)] for x in batches])
        with torch.no_grad():
            one, other = (Sweep(half, [probes], torch.float64).kernel() for half in halves)
        if (one - other).norm() <= 0.008 * (one + other).norm():
            return sampled(slice(size))
    name = next(name for name, layer in model.named_modules() if layer is first)
    raise NoLimitError(
        f"The parameters of the first {type(first).__name__} are not Gaussian, and some inputs do not average "
        "that out, so the limit of this model cannot be computed to 1%. Draw them again at the same scale:\n"
        f"for p in model.get_submodule({name!r}).parameters(): "
        "nn.init.normal_(p, std=p.square().mean().sqrt().item())"
    )


def _read_laws(layer: nn.Linear | nn.Conv2d) -> _Both:
    """Return the laws of the weights and of the biases. A small layer could be either, and takes the default."""
    bound = layer.weight[0].numel() ** -0.5  # PyTorch draws both between ±bound.

    def law(parameter: Tensor | None, default: float, enough: int) -> float:
        if parameter is None or parameter.numel() < enough or not parameter.any():
            return default
        values = parameter.detach().flatten()[: 2**15].double()
        count, largest = len(values), values.abs().max().item()
        std = values.square().mean().sqrt().item()
        kurtosis = (values / std).square().square().mean().item() - 3

        def log_odds(end: float) -> float:
            """Return the log likelihood of the uniform law between ±end, less that of the Gaussian."""
            return count * math.log(std * math.sqrt(math.tau * math.e) / (2 * end))

        # The kurtosis of a sample has the standard error 1.15 / √count if uniform, and 4.9 / √count if Gaussian.
        stock = largest <= 1.01 * bound and log_odds(bound) > -4
        if (stock or log_odds(largest) > 6) and abs(kurtosis - UNIFORM) < 8 / math.sqrt(count):
            return UNIFORM
        return 0 if abs(kurtosis) < 30 / math.sqrt(count) else kurtosis

    weights = law(layer.weight, 0, 32)
    return weights, law(layer.bias, weights, 128)


def _kurtosis(layer: Any, x: Tensor, variances: _Both, laws: _Both) -> Tensor:
    """Return the absolute excess kurtosis of each sample's pre-activation: its root mean square over pixels."""

    def total(terms: Tensor) -> Tensor:
        if isinstance(layer, nn.Linear):
            return terms.sum(1)
        ones = x.new_ones(1, *layer.weight.shape[1:])
        return functional.conv2d(terms, ones, None, layer.stride, layer.padding, layer.dilation)

    terms = x.square().mul_(variances[0])
    variance = total(terms) + variances[1]
    cumulant = laws[0] * total(terms.square_()) + laws[1] * variances[1] ** 2
    kurtosis = (cumulant / variance.square()).where(variance > 0, 0)
    return kurtosis.reshape(len(x), -1).square().mean(1).sqrt()


@lru_cache(maxsize=1)
def _sobol(features: int, laws: _Both, size: int) -> Tensor:
    """Return rows of one bias and then the weights, with unit variance."""
    require_memory((3, size, features), torch.device("cpu"), "The sample of weights")
    with torch.inference_mode(False):
        engine = torch.quasirandom.SobolEngine(features + 1, scramble=True, seed=0)
        # The engine works out its first point in the default dtype, so take its second block of points.
        points = engine.fast_forward(size).draw(size, dtype=torch.float64).add_(2**-31)
        parts = zip(points.split([1, features], 1), reversed(laws), strict=True)
        columns = [(u - 0.5) * 12**0.5 if law else torch.special.ndtri(u) for u, law in parts]
        return torch.cat(columns, 1)


def _factors(variances: _Both, norms: list[float], x: Tensor) -> Tensor:
    """Return the rows a for which z = aᵀw, through any LayerNorm, given a point w of the sample."""
    w_std, b_std = map(math.sqrt, variances)
    a = functional.pad(w_std * x.double(), (1, 0), value=b_std)
    for eps in norms:
        a = a / (a.square().sum(1, keepdim=True) + eps).sqrt()
    return a


class _Sampled(nn.Module):
    """Takes the place of the first activation, and gives the sample to average it over."""

    def __init__(self, activation: nn.Module, factors: Callable, sample: Callable) -> None:
        super().__init__()
        self.activation, self.factors, self.sample = activation, factors, sample


@rule(_Sampled)
def _sampled(layer: _Sampled, tile: TileState) -> None:
    (left, right), dtype = tile.inputs, tile.nngp.dtype
    sides = [layer.factors(x) for x in (left, right) if x is not None]
    sample = layer.sample().to(right.device)
    parts = sample.split(min(max(2**18 // sum(map(len, sides)), 256), 4096))
    function = hermite.in_float64(layer.activation, right.device)
    # A sample of steps has no useful derivative, so a jump of the slope at zero is blurred over this share of
    # a standard deviation. What that loses is small, and is put back as it is for a Gaussian pair.
    kinked = isinstance(function, nn.ReLU | nn.LeakyReLU | nn.ELU | nn.SELU)
    blur, tiny = min(0.004 * sample.shape[1], 0.03), sample.new_tensor([-1e-100, 1e-100])
    jump = _pointwise(function, False, tiny)[1].diff().item() if kinked else 0

    def features(stretched: bool, w: Tensor, a: Tensor) -> Tensor:
        z = a @ w.mT
        rows = _pointwise(function, stretched, z)
        if abs(jump) < 1e-9 or stretched:
            return rows
        std = root(a.square().sum(1, keepdim=True))
        step = torch.special.ndtr(z / (blur * std.where(std > 0, 1))) - (z > 0).double()
        return torch.stack([rows[0], rows[1].addcmul(step, jump * std.detach().sign())])

    def products(stretched: bool, w: Tensor, *sides: Tensor) -> Tensor:
        f = [features(stretched, w, a) for a in sides]
        return f[0].square().sum(2)[:, None] if left is None else f[0] @ f[1].mT

    def mean(total: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        terms = (recomputed(partial(total, w), *inputs) for w in parts)
        return reduce(torch.add, terms) / len(sample)

    def expectations(pair: Pair, stretched: bool = False) -> Expectations:
        if not (kinked or isinstance(function, Erf | nn.GELU)):
            hermite.coefficients(function, pair)  # It refuses a function with other corners.
        value, slope = mean(partial(products, stretched), *sides)
        *_, theta = polar(pair)
        lost = (math.pi / 2 - theta - (theta.cos() / (1 + blur**2)).asin()) / math.tau
        return value.to(dtype), (slope + jump**2 * lost).to(dtype)

    def mean_product() -> Tensor:
        means = [mean(lambda w, a: features(False, w, a)[0].sum(1), a) for a in sides]
        rows = means[0][None] if left is None else means[0][:, None]
        return (rows * means[-1]).to(dtype)

    tile.activate_with(function, expectations, stretched=partial(expectations, stretched=True))
    tile.mean_product, tile.rounding = mean_product, 64 if dtype == torch.float64 else 6


def _pointwise(function: nn.Module, stretched: bool, z: Tensor) -> Tensor:
    """Return ψ(z) and ψ̇(z), stacked, with a gradient."""
    rows: Callable = partial(hermite.derivatives, function, z, stretched=stretched)
    return custom_vjp(lambda: rows(2), lambda grad: [(grad * rows(3)[1:]).sum(0)], z)
