"""Sum a kernel over a window that slides along its pixel axes, as convolution and pooling do."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ntkbook._engine.first_order import custom_vjp


class Window(NamedTuple):
    """A window along one axis, with the zeros that are added before and after the image."""

    size: int
    stride: int
    dilation: int = 1
    before: int = 0
    after: int = 0

    def taps(self, length: int) -> tuple[int, list[tuple[slice, slice]]]:
        """Count the window's positions, and for each place in it give the pixels and the positions that meet."""
        size, stride, dilation, before, after = self
        span = dilation * (size - 1) + 1
        if length + before + after < span:
            raise ValueError(f"A window of {span} does not fit {length} pixels padded by {before}.")
        count, taps = (length + before + after - span) // stride + 1, []
        for shift in sorted(range(-before, span - before, dilation), key=abs):
            first, last = max(0, -(shift // stride)), min(count - 1, (length - 1 - shift) // stride)
            if first <= last:
                pixels = slice(first * stride + shift, last * stride + shift + 1, stride)
                taps.append((pixels, slice(first, last + 1)))
        return count, taps


def conv_windows(layer: Any) -> list[Window]:
    """Return a convolution's window along each axis, and none for a dense layer."""
    windows = []
    for axis, size in enumerate(layer.weight.shape[2:]):
        dilation = getattr(layer, "dilation", (1, 1))[axis]
        if isinstance(layer.padding, str):
            zeros = dilation * (size - 1) if layer.padding == "same" else 0
        else:
            zeros = 2 * layer.padding[axis]
        windows.append(Window(size, layer.stride[axis], dilation, zeros // 2, zeros - zeros // 2))
    return windows


def window_sum(window: Window, axes: range, kernel: Tensor) -> Tensor:
    """Return the sums over a window that moves along all of `axes` at once."""
    length = kernel.shape[axes[0]]
    count, moves = window.taps(length)

    def vjp(grad: Tensor) -> list[Tensor]:
        """Make the same moves backwards. Autograd would copy the whole tile for each of them."""
        return [_add_shifted(grad, axes, [(target, source) for source, target in moves], length)]

    return custom_vjp(lambda: _add_shifted(kernel, axes, moves, count), vjp, kernel)


def _add_shifted(
    kernel: Tensor, axes: range, moves: list[tuple[slice, slice]], length: int
) -> Tensor:
    """Return the sum of the kernel's parts, each moved from a source to a target along `axes`."""
    shape = tuple(length if axis in axes else n for axis, n in enumerate(kernel.shape))

    def part(tensor: Tensor, span: slice) -> Tensor:
        return tensor[tuple(span if axis in axes else slice(None) for axis in range(axes[-1] + 1))]

    # A first part that fills the result is copied, which spares one pass over the tile.
    fills = bool(moves) and (first := part(kernel, moves[0][0])).shape == shape
    total = first.clone(memory_format=torch.contiguous_format) if fills else kernel.new_zeros(shape)
    for source, target in moves[fills:]:
        part(total, target).add_(part(kernel, source))
    return total
