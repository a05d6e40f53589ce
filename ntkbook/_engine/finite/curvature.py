"""Search for the operator norms of a model's first two derivatives, without forming either."""

import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ntkbook._engine.model.checks import require_finite
from ntkbook._engine.model.graph import vjp
from ntkbook._engine.progress import progress

# The operator changes after every round, so a climb starts with small spaces and grows them only if slow.
_FIRST_SIZE, _LAST_SIZE = 5, 16
_TOLERANCE = 1e-6

_Operator = Callable[[Tensor], Tensor]


def derivative_norms(
    outputs: Tensor, weights: list[Tensor], starts: int, max_rounds: int
) -> tuple[float, float, Tensor]:
    """Return ‖J‖², ‖D²f‖ and the direction that attains it, for outputs whose graph leads to `weights`."""
    generator = torch.Generator().manual_seed(0)
    # Jᵀc is linear in c, so differentiating it by c multiplies by J.
    mixture = torch.zeros_like(outputs, dtype=torch.float64, requires_grad=True)
    gradient = vjp(outputs, weights, mixture, graph=True)

    def direction(like: Tensor) -> Tensor:
        draw = torch.randn(len(like), generator=generator, dtype=torch.float64, device="cpu")
        return (draw / draw.norm()).to(outputs.device)

    def kernel(c: Tensor) -> Tensor:
        """Return J Jᵀ c."""
        return vjp(gradient, [mixture], vjp(outputs, weights, c))

    def hessian(c: Tensor) -> _Operator:
        """Return the map v ↦ Σ cᵢ Hᵢ v."""
        return partial(vjp, vjp(outputs, weights, c, graph=True), weights)

    def steepest_hessian(v: Tensor) -> _Operator:
        """Return `hessian(c)` for the unit vector c along (vᵀ Hᵢ v)ᵢ, which maximises Σ cᵢ vᵀ Hᵢ v."""
        bend = vjp(vjp(gradient, weights, v, graph=True), [mixture], v)
        return hessian(bend / bend.norm() if bend.any() else bend)

    jacobian_squared, mode = _climb(lambda _: kernel, direction(mixture), max_rounds)
    # Each climb finds a peak of Σ cᵢ vᵀ Hᵢ v over unit c and v, by improving the two in turn.
    mixtures = [mode, *(direction(mixture) for _ in range(starts - 1))]
    firsts = (_lanczos(hessian(c), direction(gradient), _LAST_SIZE)[1] for c in mixtures)
    peaks = (_climb(steepest_hessian, v, max_rounds) for v in firsts)
    return jacobian_squared, *max(peaks, key=lambda peak: peak[0])


def _climb(
    operator_at: Callable[[Tensor], _Operator], v: Tensor, max_rounds: int
) -> tuple[float, Tensor]:
    """Replace v by a better top eigenvector of `operator_at(v)` until the eigenvalue stops growing."""
    height = 0.0
    for done in progress(range(max_rounds), "Searching for κ"):
        size = min(_FIRST_SIZE + done, _LAST_SIZE)
        before, (height, v) = height, _lanczos(operator_at(v), v, size)
        if height - before <= _TOLERANCE * height:
            return height, v
    warnings.warn(
        f"A norm in κ was still growing after {max_rounds} rounds; raise max_rounds.", stacklevel=2
    )
    return height, v


def _lanczos(operator: _Operator, v: Tensor, size: int) -> tuple[float, Tensor]:
    """Return the largest |vᵀ A v| over the unit vectors of a small Krylov space, and that vector."""
    basis = v.new_zeros(min(size, len(v)), len(v))
    projected = v.new_zeros(len(basis), len(basis))
    for k in range(len(basis)):
        basis[k] = v / v.norm()
        v = operator(basis[k])
        projected[k] = basis @ v
        require_finite(projected[k], "The model's first or second derivative has")
        v = v - projected[k] @ basis
        v = v - (basis @ v) @ basis  # One pass of Gram–Schmidt loses orthogonality to rounding.
        if v.norm() <= 1e-10 * projected.abs().max():
            break
    values, vectors = torch.linalg.eigh(projected[: k + 1, : k + 1])
    top = values.abs().argmax()
    return values[top].abs().item(), vectors[:, top] @ basis[: k + 1]
