"""Rules for the layers that are linear in the limit: weights, pooling, normalisation and skips."""

import functools
import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from ntkbook._engine.limit.pair import NoLimitError
from ntkbook._engine.limit.scales import Scales
from ntkbook._engine.limit.tile import TileState, rule, separate, spare
from ntkbook._engine.limit.windows import Window, window_sum
from ntkbook.layers import Residual, as_two


def gather_inputs(layer: nn.Module, tile: TileState) -> Scales:
    """Sum the kernels over a convolution's window, or average them over flattened pixels. Return the scales."""
    scales, name = tile.scales[layer], type(layer).__name__
    if scales.windows:
        _require_images(layer, tile)
    elif tile.pixels and not tile.flat:
        raise NoLimitError(
            f"{name} would act along the rows of an image here; put nn.Flatten() before it."
        )
    else:
        tile.merge_pixels()
    if tile.channels not in (None, scales.inputs):
        raise NoLimitError(
            f"The model cannot run on these inputs: {layer} takes {scales.inputs} "
            f"{'channels' if scales.windows else 'features'} and gets {tile.channels}; make the sizes agree."
        )
    for axis, window in enumerate(scales.windows):
        tile.transform(functools.partial(window_sum, window, range(axis, tile.pixel_axes, 2)))
    tile.channels, tile.depth = scales.outputs, tile.depth + 1
    tile.gaussian, tile.independent, tile.gains, tile.mean_product = True, True, "none", None
    return scales


@rule(nn.Identity, nn.Dropout, nn.Dropout2d)
def identity(layer: nn.Module, tile: TileState) -> None:
    """Change nothing. Dropout in training mode is refused before any rule runs."""


@rule(nn.AvgPool2d, nn.AdaptiveAvgPool2d)
def average_pool(layer: nn.Module, tile: TileState) -> None:
    _require_images(layer, tile)
    if isinstance(layer, nn.AvgPool2d) and not (
        any(as_two(layer.padding)) or layer.ceil_mode or layer.divisor_override
    ):
        # A window slides as in a convolution, but over each of the two images on its own.
        sizes, strides = as_two(layer.kernel_size) * 2, as_two(layer.stride) * 2
        for axis in range(4):
            window = Window(sizes[axis], strides[axis])
            tile.transform(functools.partial(window_sum, window, range(axis, axis + 1)))
        tile.transform(lambda kernel: kernel / math.prod(sizes))
    else:
        tile.transform(functools.partial(_pool_by_matrices, layer))
    _set_pools_ahead(tile, tile.pools_ahead - 1)


def _set_pools_ahead(tile: TileState, count: int) -> None:
    """Keep only the entries in which a pixel meets itself, once no pooling layer needs the others."""
    tile.pools_ahead = count
    if tile.pixel_axes == 4 and not count:
        tile.transform(lambda kernel: tile.same_pixel(kernel).contiguous(), 2)


def _pool_by_matrices(layer: nn.Module, kernel: Tensor) -> Tensor:
    """Pooling is a fixed matrix along each axis. Reading those off the layer itself covers all its options."""
    height, width = kernel.shape[:2]
    bands = torch.eye(height + width, dtype=kernel.dtype, device=kernel.device)
    pooled = layer(bands[:, :height, None] + bands[:, None, height:])
    vertical, horizontal = pooled[:height, :, 0].mT, pooled[height:, 0, :].mT
    for axis, matrix in enumerate([vertical / vertical[0].sum(), horizontal] * 2):
        before, after = kernel.shape[:axis], kernel.shape[axis + 1 :]
        product = matrix @ kernel.reshape(before.numel(), -1, after.numel())
        kernel = product.view(*before, -1, *after)
    return kernel


@rule(nn.Flatten)
def flatten(layer: nn.Flatten, tile: TileState) -> None:
    last = len(_sample_shape(tile))
    if layer.start_dim not in (1, -last) or layer.end_dim not in (last, -1):
        raise NoLimitError(
            "Flatten has a limit only when it merges every axis but the first; use nn.Flatten()."
        )
    # Pixels stay apart until a Dense layer reads them, since an activation may need each one's variance.
    tile.flat = True
    if tile.pixels == (1, 1):
        tile.merge_pixels()


@rule(nn.Unflatten)
def unflatten(layer: nn.Unflatten, tile: TileState) -> None:
    raise NoLimitError(
        "Unflatten has a rule only on the inputs, before the first Dense or Conv layer."
    )


@rule(nn.LayerNorm)
def layer_norm(layer: nn.LayerNorm, tile: TileState) -> None:
    """Divide both kernels by the two samples' standard deviations. Gains add Σ to Θ, and shifts add 1."""
    shape, sizes = _sample_shape(tile), layer.normalized_shape
    differs = any(a not in (None, b) for a, b in zip(shape, sizes, strict=False))
    if differs or len(sizes) != len(shape):
        raise NoLimitError(
            f"LayerNorm has a limit only over a whole sample; give it the shape {shape}, not {sizes}."
        )
    if not tile.gaussian:
        if tile.mean_product is None or tile.pixels:
            raise NoLimitError(
                "LayerNorm has no rule here; put it straight after a Dense or Conv layer."
            )
        tile.nngp = tile.nngp - tile.mean_product()
    pair, axes = tile.pair(tile), tuple(range(tile.pixel_axes))
    left, right = ((q.mean(axes) if axes else q) + layer.eps for q in (pair.q1, pair.q2))
    if not (left.all() and right.all()):
        raise ValueError("LayerNorm with eps=0 divides by zero on a sample with no variance.")
    factor = left.rsqrt() * right.rsqrt()
    tile.transform(lambda kernel: torch.mul(kernel, factor, out=spare(kernel)))

    gains, shifts = (p is not None and p.requires_grad for p in (layer.weight, layer.bias))
    if tile.ntk is not None and (gains or shifts):
        tile.ntk = tile.ntk + tile.on_same_pixel(gains * tile.nngp + shifts)
        if gains and tile.gains == "none":
            tile.gains = "here"


def run_branch(layer: Residual, tile: TileState) -> TileState:
    """Return the tile at the end of the branch, and make that of the skip ready to have it added."""
    ntk = None if tile.ntk is None else separate(tile.ntk)
    branch = replace(tile, nngp=separate(tile.nngp), ntk=ntk, independent=False)
    branch.through(layer.branch)
    if not branch.independent:
        raise NoLimitError(
            "Residual has no rule for a branch that may be correlated with its skip; "
            "end the branch with a Dense or Conv layer."
        )
    before, after = _sample_shape(tile), _sample_shape(branch)
    if before[1:] != after[1:] or (before[0] and after[0] and before[0] != after[0]):
        raise NoLimitError(
            f"A Residual branch turns the shape {before} into {after}; keep the size."
        )
    _set_pools_ahead(tile, branch.pools_ahead)
    tile.depth, tile.mean_product = branch.depth, None
    if tile.gains != "none" or branch.gains != "none":
        tile.gains = "earlier"
    return branch


def _sample_shape(tile: TileState) -> tuple[int | None, ...]:
    """Return the shape of one sample in the finite model."""
    if tile.flat:
        return (tile.channels and tile.channels * math.prod(tile.pixels),)
    return tile.channels, *tile.pixels


def _require_images(layer: nn.Module, tile: TileState) -> None:
    if tile.flat or not tile.pixels:
        raise ValueError(
            f"{type(layer).__name__} needs images, (n, channels, height, width), and gets vectors."
        )


FIXED = (flatten, average_pool, identity)
"""The rules that need no variances, and may stand before the first weights and after the last."""
