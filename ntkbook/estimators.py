"""Kernel ridge regression with the infinite-width NTK, behind scikit-learn's interface (Chapters 3 and 7)."""

import copy
import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import gen_batches
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor, nn

from ntkbook._engine.inputs import Data, as_tensor, require_memory, require_positive
from ntkbook._engine.repeats import distinct, held_out_weights
from ntkbook.flow import GradientFlow
from ntkbook.infinite import infinite_ntk
from ntkbook.layers import mlp

RIDGE_GRID = np.logspace(-7, 3, 41)  # In units of the weighted kernel's mean diagonal.


@dataclass(kw_only=True, eq=False, repr=False)
class _KernelMachine(BaseEstimator):
    """What the classifier and the regressor share."""

    depth: int = 2
    w_std: float = math.sqrt(2)
    b_std: float = 0.1
    ridge: float | None = None
    model: nn.Module | None = None

    @torch.no_grad()
    def _fit(self, x: np.ndarray, targets: np.ndarray, sample_weight: Data | None) -> Self:
        weights = _as_weights(sample_weight, len(x))
        if self.ridge is not None:
            require_positive(self.ridge, "ridge", or_zero=True)
        if self.model is None:
            # The weights play no part, so drawing them must leave no trace in the user's random stream.
            with torch.random.fork_rng(devices=[]):
                model = mlp(x.shape[1], 1, depth=self.depth, w_std=self.w_std, b_std=self.b_std)
            self.model_: nn.Module = model
        else:
            self.model_ = copy.deepcopy(self.model)
        self.X_fit_, self.intercept_ = x.copy(), weights @ targets / weights.sum()
        kept = weights > 0
        y = (targets - self.intercept_).reshape(len(x), -1)
        x, y, weights = x[kept], y[kept], weights[kept]
        # Rows with one input act as one row, with their total weight and their mean target.
        first, at = distinct(x)
        totals, means = np.bincount(at, weights)[:, None], np.zeros((len(first), y.shape[1]))
        np.add.at(means, at, weights[:, None] / totals[at] * y)

        # With the weights W, the system (K + ridge W⁻¹) c = y is an unweighted one in √W K √W.
        roots, kernel = np.sqrt(totals), infinite_ntk(self.model_, x[first])
        kernel.mul_(torch.from_numpy(roots)).mul_(torch.from_numpy(roots.T))
        self.__dict__.pop("loo_error_", None)
        if self.ridge is None:
            self.ridge_, self.loo_error_, solved = _choose_ridge(kernel, means, at, y, weights)
        else:
            self.ridge_, solved = self.ridge, _solve(kernel, roots * means, self.ridge)
        self.dual_coef_ = np.zeros(targets.shape)
        self.dual_coef_.reshape(len(kept), -1)[kept] = weights[:, None] * (solved / roots)[at]
        return self

    @torch.no_grad()
    def _outputs(self, x: Data) -> np.ndarray:
        check_is_fitted(self)
        x = validate_data(self, x, dtype=np.float64, reset=False)
        coefficients = as_tensor(self.dual_coef_, "dual_coef_")
        # At most 128 MB of kernel at a time.
        parts = gen_batches(len(x), max(1, 2**24 // len(self.X_fit_)))
        outputs = [infinite_ntk(self.model_, x[part], self.X_fit_) @ coefficients for part in parts]
        return torch.cat(outputs).numpy() + self.intercept_


def _as_weights(sample_weight: Data | None, n: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(n)
    weights = as_tensor(sample_weight, "sample_weight", dtype=torch.float64, shape=(n,)).numpy()
    if weights.min() < 0 or not weights.any():
        raise ValueError("No sample_weight may be negative, and not all weights may be zero.")
    return weights


def _solve(kernel: Tensor, y: np.ndarray, ridge: float) -> np.ndarray:
    """Return (K + ρ I)⁻¹ y: by Cholesky, which is ten times quicker, if the ridge is well above rounding."""
    if ridge > 1e-11 * kernel.trace():
        factor, failed = torch.linalg.cholesky_ex(kernel.diagonal_scatter(kernel.diag() + ridge))
        if not failed:
            return torch.cholesky_solve(torch.from_numpy(y), factor).numpy()
    return GradientFlow(kernel, y, ridge=ridge).coefficients().numpy()


def _choose_ridge(
    kernel: Tensor, means: np.ndarray, at: np.ndarray, y: np.ndarray, weights: np.ndarray
) -> tuple[float, float, np.ndarray]:
    """Return the ridge with the least mean squared leave-one-out error, that error, and the solution.

    Leaving out a row divides its residual by 1 − its leverage. With G = (K + ρ I)⁻¹ and no weights, that
    gives the error (G y)ᵢ / Gᵢᵢ. It also moves the mean of the targets, and a column of ones carries that
    through the same formula. One decomposition K = Q Λ Qᵀ gives G for every ridge. The kernel and `means`
    have a row for each distinct input, and `at` gives the input of each row of `y`.
    """
    totals = np.bincount(at, weights)
    roots = np.sqrt(totals)[:, None]
    columns = roots * np.c_[means, np.ones(len(roots))]
    shape = (4, len(y), max(len(kernel), len(RIDGE_GRID) * columns.shape[1]))
    require_memory(shape, kernel.device, "Leave-one-out")
    eigenvalues, modes = (part.numpy() for part in torch.linalg.eigh(kernel))
    ridges = RIDGE_GRID * (eigenvalues.mean() or 1.0)
    # A negative eigenvalue shows the size of the kernel's rounding errors, which a small ridge would fit.
    ridges = ridges[ridges > -100 * eigenvalues[0]]
    inverse = 1 / (eigenvalues[:, None] + ridges)
    solved = np.tensordot(modes, inverse[..., None] * (modes.T @ columns)[:, None], 1)
    diagonal = modes**2 @ inverse
    residuals = (ridges[:, None] * solved / roots[..., None])[at]

    left_out = held_out_weights(at, y, weights)
    share, rest = (left_out / totals[at])[:, None], weights.sum() - left_out
    shift = (left_out / np.where(rest > 0, rest, np.inf))[:, None] * y
    errors = residuals[..., :-1] + residuals[..., -1:] * shift[:, None] + (y - means[at])[:, None]
    errors /= (1 - share + share * ridges * diagonal[at])[..., None]
    mean_errors = weights @ np.square(errors).mean(2) / weights.sum()
    best = mean_errors.argmin()
    return float(ridges[best]), float(mean_errors[best]), solved[:, best, :-1]


class NTKRegressor(MultiOutputMixin, RegressorMixin, _KernelMachine):
    """Predict as an infinitely wide network would after training on the centred targets.

    Standardise the features first, as for any kernel method. Fitting takes memory n² and time n³.
    A whole-number `sample_weight` is the same as that many copies of the row.

    After `fit`, ``ridge_`` is the ridge that was used, ``loo_error_`` its mean squared leave-one-out error if it
    was chosen that way, and ``dual_coef_`` the coefficient of each training row.

    Args:
        depth: Number of hidden ReLU layers.
        w_std: Scale of the weights.
        b_std: Scale of the biases.
        ridge: Added to the kernel's diagonal. The default picks it by exact leave-one-out squared error, in
            which a row leaves with its whole weight and its copies. Only where an input has several targets
            from a few values, such as classes, do equal rows count as separate measurements.
        model: Any network that `infinite_ntk` takes, in place of the first three settings.
    """

    def fit(self, X: Data, y: Data, sample_weight: Data | None = None) -> Self:
        """Fit to features of shape (n, d) and targets of shape (n,) or (n, outputs)."""
        X, y = validate_data(self, X, y, dtype=np.float64, y_numeric=True, multi_output=True)
        return self._fit(X, np.asarray(y, dtype=np.float64), sample_weight)

    def predict(self, X: Data) -> np.ndarray:
        """Return the predicted targets."""
        return self._outputs(X)


class NTKClassifier(ClassifierMixin, _KernelMachine):
    """Classify by regression on targets of ±1, one output a class. The settings are those of `NTKRegressor`.

    After `fit`, ``classes_`` holds the labels, sorted.
    """

    def fit(self, X: Data, y: Data, sample_weight: Data | None = None) -> Self:
        """Fit to features of shape (n, d) and labels of any kind."""
        X, y = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(y)
        self.classes_, indices = np.unique(y, return_inverse=True)
        signs = np.where(indices[:, None] == np.arange(len(self.classes_)), 1.0, -1.0)
        return self._fit(X, signs, sample_weight)

    def decision_function(self, X: Data) -> np.ndarray:
        """Return a score for each class or, for two classes, one score that is positive for the second."""
        scores = self._outputs(X)
        return scores[:, 1] if len(self.classes_) == 2 else scores

    def predict(self, X: Data) -> np.ndarray:
        """Return the label with the highest score."""
        scores = self._outputs(X)
        return self.classes_[scores.argmax(1)]
