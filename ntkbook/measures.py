"""The few summary numbers that experiments throughout the book report."""

import math

import torch
from torch import Tensor

from ntkbook._engine.inputs import Data, as_batch, as_tensor


def loglog_slope(x: Data, y: Data) -> float:
    """Return the exponent s of the least-squares fit y ≈ c xˢ, made on log axes."""
    xs = as_batch(x, "x", dtype=torch.float64).flatten()
    ys = as_batch(y, "y", shape=xs.shape).to(xs)
    if xs.min() <= 0 or ys.min() <= 0 or xs.min() == xs.max():
        raise ValueError("A slope on log axes needs positive x and y, and two or more different x.")
    centred = xs.log() - xs.log().mean()
    return (centred @ ys.log() / (centred @ centred)).item()


def relative_change(new: Data, old: Data) -> float:
    """Return ‖new − old‖ / ‖old‖, with the norm taken over all entries."""
    before = as_tensor(old, "old", dtype=torch.float64)
    after = as_tensor(new, "new", shape=before.shape).to(before)
    if not before.any():
        raise ValueError("old is zero everywhere, so no change is relative to it.")
    return ((after - before).norm() / before.norm()).item()


def mean_and_error(values: Data, *, dim: int = 0) -> tuple[Tensor, Tensor]:
    """Return the mean along `dim`, which counts independent runs, and its standard error."""
    runs = as_batch(values, "values", dtype=torch.float64)
    if runs.shape[dim] < 2:
        raise ValueError("A standard error needs two or more runs.")
    return runs.mean(dim), runs.std(dim) / math.sqrt(runs.shape[dim])


def kernel_alignment(kernel: Data, y: Data) -> float:
    """Return the cosine between the centred kernel matrix and y yᵀ, for centred targets.

    Args:
        kernel: (n, n).
        y: Targets, (n,) or (n, outputs). Pass classes as one-hot rows, or as ±1 if there are two.
    """
    targets = as_batch(y, "y", dtype=torch.float64)
    targets = (targets - targets.mean(0)).reshape(len(targets), -1)
    gram = as_tensor(kernel, "kernel", shape=(len(targets), len(targets))).to(targets)
    gram = gram - gram.mean(0) - gram.mean(1, keepdim=True) + gram.mean()
    if not (gram.any() and targets.any()):
        raise ValueError("Alignment is undefined for a constant kernel or constant targets.")
    return ((gram @ targets * targets).sum() / (gram.norm() * (targets.mT @ targets).norm())).item()
