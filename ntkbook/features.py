"""Explicit feature maps, whose inner products equal or approximate the classic kernels (Chapters 2 and 3)."""

import math

import numpy as np
import torch
from torch import Tensor

from ntkbook._engine import inputs
from ntkbook._engine.inputs import Data, Setting, require_finite


def polynomial_features(x: Data, *, degree: int = 2) -> Tensor:
    """Return the weighted monomials whose inner product is `polynomial_kernel`, (1 + x·x′)^degree.

    For inputs of shape (n, d) the result is float64, of shape (n, C(d + degree, degree)). The columns are in
    the order of scikit-learn's `PolynomialFeatures`, each times the root of its multinomial coefficient:
    1, √2 x₁, √2 x₂, x₁², √2 x₁x₂, x₂² for two coordinates and degree two.
    """
    degree = inputs.as_count(degree, "degree", or_zero=True)
    table = inputs.as_rows(x, "x", keep_graph=True)
    n, d = table.shape
    shape = (3, n, math.comb(d + degree, degree))
    inputs.require_memory(shape, table.device, "The workspace for the features")
    factors = torch.cat([table.new_ones(n, 1), table], dim=1)
    # A monomial is a sorted list of factors. Keep its first factor, and how often that one occurs.
    features = table.new_ones(n, 1)
    first, repeats = np.array([d]), np.array([0])
    for power in range(1, degree + 1):
        starts = np.searchsorted(first, range(d + 1))
        counts = [np.where(first[s:] == j, repeats[s:] + 1, 1) for j, s in enumerate(starts)]
        sizes = [len(count) for count in counts]
        first, repeats = np.repeat(range(d + 1), sizes), np.concatenate(counts)
        grown = [factors[:, j, None] * features[:, s:] for j, s in enumerate(starts)]
        features = torch.cat(grown, dim=1).mul_(table.new_tensor(np.sqrt(power / repeats)))
    return require_finite(features, "The features overflow float64; rescale x or lower the degree.")


def random_fourier_features(
    x: Data, *, width: int, length_scale: Setting = 1.0, seed: int = 0
) -> Tensor:
    """Return √(2 / width) cos(W x + b), whose inner product is `gaussian_kernel` on average.

    The entries of W are normal with variance 2 / length_scale², and those of b are uniform on [0, 2π).
    The standard deviation of each inner product is at most 1 / √width.

    Args:
        x: Inputs, (n, d).
        width: Number of features. The result is float64, of shape (n, width).
        length_scale: That of the Gaussian kernel.
        seed: Fixes W and b. Training and test inputs need the same seed and the same width.
    """
    inputs.require_positive(width, "width")
    length_scale = inputs.as_setting(length_scale, "length_scale")
    table = inputs.as_rows(x, "x", keep_graph=True)
    shape = (len(table) + 2 * table.shape[1], width)
    inputs.require_memory(shape, table.device, "The features with their weights")
    # A spawned stream cannot repeat the numbers of an x that was drawn with the same seed.
    generator = np.random.default_rng(np.random.SeedSequence([seed]).spawn(1)[0])
    weight = table.new_tensor(generator.standard_normal((table.shape[1], width)))
    bias = table.new_tensor(generator.uniform(0, math.tau, width))
    angles = torch.addmm(bias, table / length_scale, weight, alpha=math.sqrt(2))
    require_finite(angles, "x / length_scale overflows float64; rescale x or raise length_scale.")
    return angles.cos_().mul_(math.sqrt(2 / width))
