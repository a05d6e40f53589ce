"""Check the kernel matrices, or blocks, and the targets that a user trains with."""

import math

import torch
from torch import Tensor

from ntkbook._engine.inputs import Data, as_batch

BOTH_STARTS = "Give both f0_train and f0_test, the model's initial outputs, or neither."


def as_train_kernel(k_train: Data) -> Tensor:
    """Return a symmetric kernel of shape (n, n) or (n, n, outputs, outputs), in its own dtype."""
    kernel = as_batch(k_train, "k_train", keep_graph=True)
    if kernel.ndim not in (2, 4) or kernel.shape[::2] != kernel.shape[1::2]:
        raise ValueError(
            f"k_train has shape {tuple(kernel.shape)}, not (n, n) or (n, n, outputs, outputs)."
        )
    matrix = as_matrix(kernel.detach()).double()
    if (matrix - matrix.mT).abs_().max() > precision(kernel)[1] * matrix.diagonal().abs().max():
        raise ValueError(
            "k_train is not a kernel matrix: it is not symmetric. Pass the kernel of x_train alone."
        )
    return kernel


def as_cross_kernel(kernel: Data, name: str, train: Tensor, rows: int | None = None) -> Tensor:
    """Return a float64 kernel with the columns of the kernel `train`, and so many rows if that is given."""
    cross = as_batch(kernel, name, dtype=torch.float64, device=train.device, keep_graph=True)
    if cross.shape[1:] != train.shape[1:] or rows not in (None, len(cross)):
        wanted = ", ".join(map(str, (rows or "n_test", *train.shape[1:])))
        raise ValueError(
            f"{name} has shape {tuple(cross.shape)}, not ({wanted}); training points come second."
        )
    return cross


def require_match(outputs: Tensor, name: str, kernel: Tensor) -> None:
    """Refuse outputs or targets that lack a row for each sample, or a column for each output of a block."""
    if len(outputs) != len(kernel) or (kernel.ndim == 4 and outputs[0].numel() != kernel.shape[2]):
        raise ValueError(
            f"{name} {tuple(outputs.shape)} does not match k_train {tuple(kernel.shape)}."
        )


def as_matrix(kernel: Tensor) -> Tensor:
    """Lay (n1, n2, outputs, outputs) blocks out as one matrix."""
    return kernel if kernel.ndim == 2 else kernel.transpose(1, 2).flatten(2).flatten(0, 1)


def precision(kernel: Tensor) -> tuple[float, float]:
    """Return the rounding error of an entry, and the relative error that is too large to be rounding."""
    eps = torch.finfo(kernel.dtype if kernel.is_floating_point() else torch.float64).eps
    # Kernels built on arccos keep only half their digits near the diagonal, so refusal starts at √eps.
    return eps, max(math.sqrt(eps), 1e-6)
