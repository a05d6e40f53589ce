"""Layers in the NTK parameterisation: standard normal parameters, with the scale in the forward pass."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ntkbook._engine.inputs import Setting, as_number, as_setting, require_positive


class _Affine(nn.Module):
    """The parameters and scales that `Dense` and `Conv` share."""

    def __init__(self, shape: tuple[int, ...], w_std: Setting, b_std: Setting) -> None:
        super().__init__()
        require_positive(min(shape), "Each size of a layer")
        self.fan_in = math.prod(shape[1:])
        self.w_std, self.b_std = w_std, b_std
        self.weight = nn.Parameter(torch.randn(shape))
        self.bias = nn.Parameter(torch.randn(shape[0]))

    def __setattr__(self, name: str, value: Any) -> None:
        # Even as an nn.Parameter, a scale is not one of the weights.
        if name in ("w_std", "b_std"):
            vars(self)[name] = as_setting(value, name, or_zero=True)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """Give copies and pickles the values of the scales, since a graph cannot be copied."""
        scales = {name: vars(self)[name] for name in ("w_std", "b_std")}
        return super().__getstate__() | {name: as_number(scale) for name, scale in scales.items()}

    def extra_repr(self) -> str:
        return f"w_std={as_number(self.w_std):.4g}, b_std={as_number(self.b_std):.4g}"

    @property
    def scale(self) -> Setting:
        """The factor on the weights, `w_std / sqrt(fan_in)`."""
        return self.w_std / math.sqrt(self.fan_in)


class Dense(_Affine):
    """A fully connected layer, `w_std / sqrt(in_features) * W x + b_std * b`, with W and b standard normal.

    `w_std` and `b_std` may be tensors that require gradients. They are never among the layer's parameters.
    """

    def __init__(
        self, in_features: int, out_features: int, *, w_std: Setting = 1.0, b_std: Setting = 0.0
    ) -> None:
        super().__init__((out_features, in_features), w_std, b_std)
        self.in_features, self.out_features = in_features, out_features

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(self.scale * x, self.weight, self.b_std * self.bias)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {super().extra_repr()}"


def as_two(size: int | tuple[int, int]) -> tuple[int, int]:
    """Return a window size, stride or padding as (vertical, horizontal)."""
    vertical, horizontal = size if isinstance(size, tuple | list) else (size, size)
    return vertical, horizontal


class Conv(_Affine):
    """A 2-D convolution with zero padding, scaled like `Dense`, on images of shape (n, channels, height, width).

    The fan-in is `in_channels` times the area of the window, at the borders too. `kernel_size`, `stride`
    and `padding` are each one integer, or two for the vertical and horizontal directions.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        *,
        stride: int | tuple[int, int] = 1,
        padding: int | tuple[int, int] = 0,
        w_std: Setting = 1.0,
        b_std: Setting = 0.0,
    ) -> None:
        if isinstance(padding, str):
            raise TypeError(
                f"padding is a number of pixels, not {padding!r}; kernel_size // 2 keeps the size."
            )
        super().__init__((out_channels, in_channels, *as_two(kernel_size)), w_std, b_std)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size, self.stride, self.padding = map(as_two, (kernel_size, stride, padding))
        require_positive(min(self.stride), "stride")
        require_positive(min(self.padding), "padding", or_zero=True)

    def forward(self, x: Tensor) -> Tensor:
        bias = self.b_std * self.bias
        return functional.conv2d(self.scale * x, self.weight, bias, self.stride, self.padding)

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, {self.kernel_size}, stride={self.stride}, "
            f"padding={self.padding}, {super().extra_repr()}"
        )


class Erf(nn.Module):
    """The error function: an activation shaped like tanh whose limit kernels have a closed form."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.erf(x)


class Residual(nn.Module):
    """A skip connection, `x + layers(x)`."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.branch = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        # The branch gets a copy, or a leading ReLU(inplace=True) would rewrite the skip as well.
        return x + self.branch(x.clone())


def mlp(
    in_features: int,
    width: int,
    out_features: int = 1,
    *,
    depth: int = 1,
    activation: Callable[[], nn.Module] = nn.ReLU,
    w_std: Setting = 2**0.5,
    b_std: Setting = 0.1,
) -> nn.Sequential:
    """Return a network of `Dense` layers with `depth` hidden layers of `width` units each."""
    require_positive(depth, "depth", or_zero=True)
    if isinstance(activation, nn.Module):
        raise TypeError(
            f"activation makes one layer per call: pass {type(activation).__name__}, or a lambda."
        )
    layers: list[nn.Module] = []
    for _ in range(depth):
        layers += [Dense(in_features, width, w_std=w_std, b_std=b_std), activation()]
        in_features = width
    return nn.Sequential(*layers, Dense(in_features, out_features, w_std=w_std, b_std=b_std))
