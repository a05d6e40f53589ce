"""What the limit needs to know about a layer with weights."""

from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from ntkbook._engine.inputs import Setting
from ntkbook._engine.limit.pair import NoLimitError
from ntkbook._engine.limit.windows import Window, conv_windows
from ntkbook.layers import Conv, Dense

Weighted: TypeAlias = Dense | Conv | nn.Linear | nn.Conv2d


class Scales(NamedTuple):
    """The variances of a layer's weights and biases, and which of them train.

    Attributes:
        weight: σ_w², the fan-in times the variance of a weight as the layer applies it. For a convolution it
            is divided by the window's area, since the tile holds sums over the window.
        bias: σ_b².
        plain: Whether the parameters are the weights themselves, as in `nn.Linear`. In `Dense` they are
            standard normal, and the scales are part of the forward pass.
        windows: A convolution's window along each axis, or none for a dense layer.
    """

    weight: Setting
    bias: Setting
    inputs: int
    outputs: int
    windows: list[Window]
    plain: bool
    trains_weight: bool
    trains_bias: bool

    def unusual_share(self, nngp: Tensor) -> Tensor | None:
        """Return what the layer's own parameters add to Θ, given Σ of its inputs, or None if that is the new Σ.

        The gradients of `nn.Linear` carry no scales, so it adds fan-in × Σ + 1.
        """
        if not self.plain and self.trains_weight and self.trains_bias:
            return None
        weight, bias = (self.inputs, 1.0) if self.plain else (self.weight, self.bias)
        return weight * self.trains_weight * nngp + bias * self.trains_bias


def read_scales(layer: Weighted) -> Scales:
    """Take the scales from the settings of `Dense` and `Conv`, and from the weights of PyTorch's layers."""
    weight, bias = layer.weight, layer.bias
    (outputs, inputs), windows = weight.shape[:2], conv_windows(layer)
    trains = weight.requires_grad, bias is not None and bias.requires_grad
    if isinstance(layer, Dense | Conv):
        variances = inputs * layer.scale**2, layer.b_std**2
        return Scales(*variances, inputs, outputs, windows, False, *trains)
    w_var = inputs * _variance(layer, "weights", weight)
    b_var = 0.0 if bias is None else _variance(layer, "biases", bias)
    return Scales(w_var, b_var, inputs, outputs, windows, True, *trains)


def _variance(layer: nn.Module, name: str, values: Tensor) -> float:
    """Return the mean square of values that can pass for independent draws with mean zero."""
    total = values.detach().sum(dtype=torch.float64).item()
    norm = torch.linalg.vector_norm(values.detach(), dtype=torch.float64).item()
    if not abs(total) <= 6 * norm:  # Six standard errors.
        raise NoLimitError(
            f"The {name} of {type(layer).__name__} have the mean {total / values.numel():.3g}, and the limit is "
            "that of a fresh draw with mean zero; use empirical_ntk for a trained or a constant layer."
        )
    return norm**2 / values.numel()
