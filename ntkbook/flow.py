"""Gradient flow under a fixed kernel, solved in closed form (Chapter 6)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ntkbook._engine import gram, inputs
from ntkbook._engine.inputs import Data, Setting
from ntkbook._engine.modes import Modes, product


@dataclass(frozen=True)
class Gaussian:
    """A mean shaped like the predictions, and one variance per test point, which all outputs share."""

    mean: Tensor
    variance: Tensor

    @property
    def std(self) -> Tensor:
        """The standard deviation."""
        # The root has no finite slope at zero, which is the variance at a training point.
        return self.variance.where(self.variance > 0, 0).sqrt()


class GradientFlow:
    """Gradient flow on ½ Σ‖f − y‖² + ½ ridge ‖w − w₀‖², for a model whose kernel stays fixed.

    The kernel is decomposed once, as K = Q Λ Qᵀ in float64, so every time is cheap. Time is step size × steps.
    Eigenvalues at the rounding level of the kernel's dtype count as zero, which gives the least-squares
    answer for a singular kernel. Results pass gradients to the kernels, the targets, the ridge and the
    times, also where eigenvalues are equal. Initial outputs count as constants.

    Args:
        k_train: Kernel between the training points, (n, n), or blocks of shape (n, n, outputs, outputs).
        y_train: Targets, (n, ...).
        f0_train: The model's initial outputs on the training points. The default is zero.
        ridge: Added to the kernel's diagonal, as it stands: it is not scaled by n or by the trace.

    Attributes:
        eigenvalues: Those of the kernel, largest first.
    """

    def __init__(
        self, k_train: Data, y_train: Data, *, f0_train: Data | None = None, ridge: Setting = 0.0
    ) -> None:
        ridge = inputs.as_setting(ridge, "ridge", or_zero=True)
        kernel = gram.as_train_kernel(k_train)
        # No entries, but the columns, the dtype and the device that other data must have.
        self._like = kernel.new_empty(0, *kernel.shape[1:], dtype=torch.float64)
        y = inputs.as_batch(y_train, "y_train", keep_graph=True).to(self._like)
        gram.require_match(y, "y_train", kernel)
        self._shape, self._starts_at_zero = y.shape, f0_train is None
        self._modes = Modes(kernel, ridge)
        self.eigenvalues = self._modes.values
        # The first residual, f₀ − y, with one column for each output.
        u0 = self._initial_outputs(f0_train, "f0_train", len(y)) - y
        self._u0 = u0.reshape(len(self.eigenvalues), -1)

    @property
    def eigenvectors(self) -> Tensor:
        """The modes, one per column, in the order of `eigenvalues`."""
        return self._modes.eigenvectors()

    def predict(
        self, k_test_train: Data, *, t: Data = math.inf, f0_test: Data | None = None
    ) -> Tensor:
        """Return the outputs at time `t`, by the formula of Chapter 6:

        f(x) = f₀(x) − k(x, X) Q g(Λ) Qᵀ u₀,   where g(λ) = (1 − exp(−(λ + ρ) t)) / (λ + ρ)

        and u₀ = f₀(X) − y is the first residual.

        Args:
            k_test_train: Kernel between test and training points, (n_test, n), or its blocks.
            t: One time, or a sequence of them, which adds a leading axis to the result.
            f0_test: Initial outputs on the test points. Give it exactly when `f0_train` was given.
        """
        if self._starts_at_zero != (f0_test is None):
            raise ValueError(gram.BOTH_STARTS)
        k = gram.as_cross_kernel(k_test_train, "k_test_train", self._like)
        f0 = self._initial_outputs(f0_test, "f0_test", len(k))
        Q, u0 = self._modes.vectors, self._u0
        return f0 - product(gram.as_matrix(k), Q, self._g(t, Q.mT @ u0), shape=f0.shape)

    def _g(self, t: Data, vectors: Tensor) -> Tensor:
        """Return g(Λ) vectors, for each time."""
        t, rates = self._times(t), self._modes.rates  # The rates are λ + ρ.
        inputs.require_memory((*t.shape, *vectors.shape), t.device, "The prediction")
        g = -torch.expm1(-rates * t[..., None]) / rates * self._modes.resolved
        return self._modes.with_gradient(g[..., None] * vectors, t, vectors)

    def coefficients(self, t: Data = math.inf) -> Tensor:
        """Return the c, shaped like the targets, for which the outputs at time `t` are f₀ + Σᵢ cᵢ k(x, xᵢ)."""
        Q = self._modes.vectors
        return -product(Q, self._g(t, Q.mT @ self._u0), shape=self._shape)

    def residual(self, t: Data = math.inf) -> Tensor:
        """Return outputs minus targets on the training points, at one time or at a sequence of times."""
        return product(self._modes.vectors, self._residual_in_modes(t), shape=self._shape)

    def loss(self, t: Data = math.inf) -> Tensor:
        """Return ½ Σ‖f − y‖² on the training points, at one time or at a sequence of times."""
        return 0.5 * self._residual_in_modes(t).square().sum((-2, -1))

    def log_marginal_likelihood(self) -> Tensor:
        """Return −½ yᵀ (K + ridge)⁻¹ y − ½ log det(2π (K + ridge)), summed over the outputs.

        This is the log density of the targets under the Gaussian process with this kernel, `ridge` as its
        noise variance, and `f0_train` as its mean.
        """
        if not self._modes.resolved.all():
            raise ValueError(
                "k_train is singular, so the targets have no density; give a larger ridge, the noise variance."
            )
        u0 = self._modes.vectors.mT @ self._u0
        # The bracket is zero, and carries the gradient to the kernel.
        variances = self._modes.rates + (self.eigenvalues - self.eigenvalues.detach())
        log_det = (math.tau * variances).log().sum()
        return -0.5 * ((u0 * self._g(math.inf, u0)).sum() + u0.shape[1] * log_det)

    def ensemble(
        self,
        k_test_train: Data,
        *,
        nngp_train: Data,
        nngp_test_train: Data,
        nngp_test: Data,
        t: Data = math.inf,
    ) -> Gaussian:
        """Return the mean and variance at time `t` over networks that start as draws from the NNGP.

        With A = k (K + ridge)⁻¹ (1 − exp(−(K + ridge) t)), one network predicts f₀(x) + A (y − f₀(X)), so
        the mean is A y and the variance is Σ(x, x) − 2 A Σ(X, x) + A Σ(X, X) Aᵀ.

        Args:
            k_test_train: The NTK between test and training points, (n_test, n).
            nngp_train: Σ(X, X), (n, n).
            nngp_test_train: Σ(x, X), (n_test, n).
            nngp_test: Σ(x, x), as (n_test, n_test) or as its diagonal.
            t: One time, or a sequence of them, which adds a leading axis to the results.
        """
        test, prior = self._test_points(k_test_train, nngp_test, "nngp_test")
        mean, Q = self.predict(k_test_train, t=t), self._modes.vectors
        cross = gram.as_cross_kernel(nngp_test_train, "nngp_test_train", self._like, len(test)) @ Q
        train = Q.mT @ gram.as_cross_kernel(nngp_train, "nngp_train", self._like, len(Q)) @ Q
        times = self._times(t)
        maps = (self._g(time, test.mT).mT for time in times.flatten())
        variance = torch.stack([prior + ((a @ train - 2 * cross) * a).sum(1) for a in maps])
        return Gaussian(mean, variance.masked_fill(variance < 0, 0).reshape(*times.shape, -1))

    def posterior(self, k_test_train: Data, k_test: Data) -> Gaussian:
        """Return the posterior of a Gaussian process with this kernel, and `ridge` as its noise variance.

        The variance is that of the function, k(x, x) − k (K + ridge)⁻¹ kᵀ, with no noise added to it.

        Args:
            k_test_train: Kernel between test and training points, (n_test, n).
            k_test: Kernel between the test points, as (n_test, n_test) or as its diagonal.
        """
        test, prior = self._test_points(k_test_train, k_test, "k_test")
        variance = prior - (test.mT * self._g(math.inf, test.mT)).sum(0)
        return Gaussian(self.predict(k_test_train), variance.masked_fill(variance < 0, 0))

    def _times(self, t: Data) -> Tensor:
        times = inputs.gathered(t, "t").to(self._like)
        if not (times >= 0).all():
            raise ValueError(
                "t must be zero or more, and not NaN; math.inf gives the end of training."
            )
        return times.clamp(max=1e300)  # As late as infinity, and no derivative meets 0 × ∞.

    def _residual_in_modes(self, t: Data) -> Tensor:
        u0 = self._modes.vectors.mT @ self._u0
        return u0 - self._modes.times_kernel(self._g(t, u0))

    def _initial_outputs(self, f0: Data | None, name: str, n: int) -> Tensor:
        zeros = self._like.new_zeros(n, *self._shape[1:])
        return zeros if f0 is None else inputs.as_tensor(f0, name, shape=zeros.shape).to(zeros)

    def _test_points(self, k_test_train: Data, k_test: Data, name: str) -> tuple[Tensor, Tensor]:
        """Return k Q and the prior variances, for a random start with mean zero."""
        if not self._starts_at_zero or self._like.ndim > 2:
            raise ValueError(
                "The start is a zero-mean process: use an (n, n) kernel and no f0_train."
            )
        test = gram.as_cross_kernel(k_test_train, "k_test_train", self._like) @ self._modes.vectors
        prior = inputs.as_tensor(k_test, name, keep_graph=True).to(test)
        prior = prior.diagonal() if prior.shape == (len(test), len(test)) else prior
        return test, inputs.as_shape(prior, name, (len(test),))
