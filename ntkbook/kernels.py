"""The five classic kernels of Chapter 3.

Each is called like the neural tangent kernels: `kernel(x1, x2)` takes tables of shape (n1, d) and (n2, d)
and returns an (n1, n2) float64 matrix on the device of `x1`. Without `x2` it returns the Gram matrix of `x1`.
The result passes gradients to the inputs, and to any length scale or sharpness that is a tensor.
"""

import math

import torch
from torch import Tensor

from ntkbook._engine import inputs
from ntkbook._engine.distances import squared_distances
from ntkbook._engine.inputs import Data, Setting, require_finite


def linear_kernel(x1: Data, x2: Data | None = None) -> Tensor:
    """Return x·x′ for every pair of rows, as an (n1, n2) float64 matrix."""
    a, b = _tables(x1, x2)
    return require_finite(a @ b.mT, "The kernel overflows float64; rescale the inputs.")


def polynomial_kernel(x1: Data, x2: Data | None = None, *, degree: int = 2) -> Tensor:
    """Return (1 + x·x′)^degree for every pair of rows, as an (n1, n2) float64 matrix.

    This is scikit-learn's `polynomial_kernel` with gamma = 1 and coef0 = 1.
    """
    degree = inputs.as_count(degree, "degree", or_zero=True)
    a, b = _tables(x1, x2)
    kernel = (a @ b.mT).add_(1).pow_(degree)
    return require_finite(kernel, "The kernel overflows float64; rescale x or lower the degree.")


def gaussian_kernel(x1: Data, x2: Data | None = None, *, length_scale: Setting = 1.0) -> Tensor:
    """Return exp(−‖x − x′‖² / length_scale²) for every pair of rows, as an (n1, n2) float64 matrix.

    There is no factor of two: this is scikit-learn's `rbf_kernel` with gamma = 1 / length_scale², and its
    Gaussian-process kernel `RBF(length_scale / √2)`.
    """
    squares = squared_distances(*_tables(x1, x2), _in_float64(length_scale, "length_scale"))
    return _own(squares.neg_().exp_())


def exponential_kernel(x1: Data, x2: Data | None = None, *, length_scale: Setting = 1.0) -> Tensor:
    """Return exp(−‖x − x′‖ / length_scale) for every pair of rows, as an (n1, n2) float64 matrix.

    The norm is Euclidean, so this is scikit-learn's `Matern(length_scale, nu=0.5)`. Its `laplacian_kernel`
    sums absolute differences, and agrees in one dimension only.
    """
    squares = squared_distances(*_tables(x1, x2), _in_float64(length_scale, "length_scale"))
    # The clamp changes no value. It makes the derivative at the corner, where two points meet, count as zero.
    return _own(squares.clamp_(min=1e-300).sqrt_().neg().exp_())


def periodic_kernel(
    x1: Data, x2: Data | None = None, *, sharpness: Setting = 1.0, length_scale: Setting = 1.0
) -> Tensor:
    """Return exp(sharpness Σⱼ cos((xⱼ − x′ⱼ) / length_scale)), as an (n1, n2) float64 matrix.

    The period is 2π length_scale along each coordinate j. Summing over coordinates keeps the kernel positive
    semidefinite in every dimension, which the cosine of the distance ‖x − x′‖ does not. In one dimension this
    is exp(sharpness) times scikit-learn's `ExpSineSquared(1 / √sharpness, 2π length_scale)`.
    """
    sharpness = _in_float64(sharpness, "sharpness", or_zero=True)
    length_scale = _in_float64(length_scale, "length_scale")
    a, b = _tables(x1, x2)
    if sharpness * a.shape[1] > math.log(torch.finfo(torch.float64).max):
        raise OverflowError(
            f"The kernel reaches exp(sharpness × {a.shape[1]} coordinates), which overflows float64; "
            f"lower sharpness from {inputs.as_number(sharpness)}."
        )

    def on_circles(x: Tensor) -> Tensor:
        # fmod is exact, so close points far from the origin keep the digits of their difference.
        angles = x.fmod(math.tau * length_scale) / length_scale
        return torch.cat([angles.cos(), angles.sin()], dim=1)

    # cos(s − t) = cos s cos t + sin s sin t turns the sum of cosines into a matrix product.
    return _own((sharpness * on_circles(a) @ on_circles(b).mT).exp_())


def _tables(x1: Data, x2: Data | None) -> tuple[Tensor, Tensor]:
    a, b = inputs.as_pair(x1, x2)
    inputs.require_rows(a, "x1")
    inputs.require_memory((len(a), len(b)), a.device, "The kernel")
    return a, b


def _in_float64(value: Setting, name: str, *, or_zero: bool = False) -> Setting:
    value = inputs.as_setting(value, name, or_zero=or_zero)
    return value.double() if isinstance(value, Tensor) else value


def _own(kernel: Tensor) -> Tensor:
    """Return a kernel that the caller may change in place: autograd keeps an exponential's result."""
    return kernel.clone() if kernel.requires_grad else kernel
