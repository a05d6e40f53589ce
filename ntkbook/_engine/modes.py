"""Decompose a kernel matrix once, and differentiate functions of it even where eigenvalues are equal.

The derivative of an eigenvector divides by gaps between eigenvalues, which may be zero. So the modes Q stay
fixed, and gradients go through Qᵀ dK Q, where dK is a change of the kernel whose value is zero.
"""

import math
import warnings

import torch
from torch import Tensor

from ntkbook._engine.first_order import first_order
from ntkbook._engine.gram import as_matrix, precision
from ntkbook._engine.inputs import Setting, require_memory


class Modes:
    """The decomposition K = Q Λ Qᵀ, in float64.

    Attributes:
        vectors: Q, with no gradient.
        resolved: Whether each λ + ρ is above rounding. The other modes are never learned.
        values: Λ, largest first, with its gradient.
        rates: λ + ρ, or 1 for a mode that is not resolved, with no gradient to the kernel.
        change: Qᵀ dK Q, or None if the kernel wants no gradient.
    """

    def __init__(self, kernel: Tensor, ridge: Setting) -> None:
        matrix = as_matrix(kernel)
        require_memory((4, *matrix.shape), matrix.device, "The eigendecomposition")
        eps, slack = precision(matrix)
        values, vectors = torch.linalg.eigh(matrix.detach().double())
        smallest, largest = values[0].item(), values[-1].item()
        if smallest < -slack * largest:
            raise ValueError(
                f"k_train is not a kernel matrix: it has the eigenvalue {smallest:.3g}, so it is not positive "
                "semidefinite."
            )
        # Three sources of noise: the stored entries, the decomposition, and what made an eigenvalue negative.
        rounding = max(4 * eps * largest, len(matrix) * math.ulp(1) * largest, -2 * smallest)
        self.vectors, self.resolved = vectors.flip(1), values.flip(0) + ridge > rounding
        self.values = values.flip(0).clamp(min=0) * self.resolved
        self.rates = torch.where(self.resolved, self.values + ridge, 1)
        self.change: Tensor | None = None
        if matrix.requires_grad:
            dk = first_order(torch.clone, lambda grad: [grad.clone()], matrix) - matrix.detach()
            change = self.vectors.mT @ dk.double() @ self.vectors
            self.change = (change + change.mT) / 2
            self.values = self.values + change.diagonal()
        if eps > math.ulp(1) and not self.resolved.all():
            warnings.warn(
                f"{(~self.resolved).sum().item()} of {len(values)} eigenvalues of k_train are lost in the "
                f"rounding of {kernel.dtype} and count as zero; compute the kernel in float64.",
                stacklevel=3,
            )

    def eigenvectors(self) -> Tensor:
        """Return Q with its gradient."""
        if self.change is None:
            return self.vectors
        gaps = (self.values - self.values[:, None]).detach()
        apart = gaps.abs() > 1e-12 * self.values[0]  # Within one eigenspace, any basis will do.
        return self.vectors + self.vectors @ (self.change / gaps.where(apart, math.inf))

    def times_kernel(self, vectors: Tensor) -> Tensor:
        """Return K vectors, in the basis of modes."""
        product = self.values.detach()[:, None] * vectors
        return product if self.change is None else product + self.change @ vectors

    def with_gradient(self, gained: Tensor, times: Tensor, vectors: Tensor) -> Tensor:
        """Return `gained`, which is g(Λ) vectors at each time, with its gradient to the kernel.

        A function g of a symmetric matrix changes by (g(a) − g(b)) / (a − b) times Qᵀ dK Q, entry by entry.
        """
        if self.change is None:
            return gained
        changes = [(self._quotients(t.item()) * self.change) @ vectors for t in times.flatten()]
        return gained + torch.stack(changes).view_as(gained)

    def _quotients(self, t: float) -> Tensor:
        """Return (g(a) − g(b)) / (a − b) for all pairs of rates, in a form that holds at a = b too."""
        rates = self.rates.detach() * self.resolved
        a, b = rates.maximum(rates[:, None]), rates.minimum(rates[:, None])
        of_a, of_b, of_gap = (-torch.expm1(-t * rate) / rate for rate in (a, b, a - b))
        quotients = (torch.exp(-t * b) * of_gap.where(a > b, t) - of_b) / a
        quotients = quotients.where(t * a > 1e-8, -t * t / 2)  # The difference above has cancelled.
        return quotients.where(b > 0, of_a / a).where(a > 0, 0)  # A lost mode has no gain.


def product(*factors: Tensor, shape: torch.Size) -> Tensor:
    """Multiply matrices, the last of which may have leading axes of times. The result is (*times, *shape)."""
    *matrices, last = factors
    times, (modes, outputs) = last.shape[:-2], last.shape[-2:]
    require_memory((*times, *shape), last.device, "The prediction")
    # multi_dot picks the cheaper order, which depends on whether times or test points are more numerous.
    result = torch.linalg.multi_dot([*matrices, last.movedim(-2, 0).reshape(modes, -1)])
    by_time = result.reshape(len(result), times.numel(), outputs).transpose(0, 1)
    return by_time.reshape(*times, *shape)
