"""A model as the limit sees it: the layers from the first weights on, and how one tile goes through them."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ntkbook._engine.limit import linear
from ntkbook._engine.limit.scales import Scales
from ntkbook._engine.limit.tile import RULES, TileState, find_rule
from ntkbook._engine.limit.variances import Lookup


@dataclass
class Network:
    """Layers that start with weights, on samples of the given shape."""

    tile_type: type[TileState]
    layers: list[nn.Module]
    scales: Mapping[Any, Scales]
    shape: torch.Size
    wants_ntk: bool
    spared_relu: bool = False  # Whether a last ReLU only asks for its variances, and takes no step.

    def __post_init__(self) -> None:
        self.pools = sum(
            find_rule(module) is linear.average_pool
            for layer in (self.layers if len(self.shape) > 1 else ())
            for _, module in layer.named_modules(remove_duplicate=False)
        )
        self.pixel_axes = 0 if len(self.shape) == 1 else 4 if self.pools else 2
        # The entries of a tile for each pair of samples.
        self.entries = math.prod(self.shape[1:]) ** (self.pixel_axes // 2)

    def for_variances(self) -> "Network":
        """Return the network up to the last layer that may ask for variances, which often spares the pooling."""
        layers = list(self.layers)
        while layers and find_rule(layers[-1]) in (RULES[nn.Linear], *linear.FIXED):
            layers.pop()
        spared = bool(layers) and find_rule(layers[-1]) is RULES[nn.ReLU]
        layers = layers[:-1] if spared else layers
        return replace(self, layers=layers, wants_ntk=False, spared_relu=spared)

    def tensor_scales(self) -> list[Tensor]:
        """Return those of the layers' variances σ_w² and σ_b² that are tensors."""
        every = (v for scales in self.scales.values() for v in (scales.weight, scales.bias))
        return [variance for variance in every if isinstance(variance, Tensor)]

    def snapshot(self, values: Sequence[Tensor]) -> "Network":
        """Return a copy that later changes to the model cannot reach, with these values as its `tensor_scales`."""
        copies: dict[int, Any] = dict(zip(map(id, self.tensor_scales()), values, strict=True))
        copies |= {id(layer): layer for layer in self.scales}  # Their weights are not read again.
        return copy.deepcopy(self, copies)

    def run(self, left: Tensor | None, right: Tensor, lookup: Lookup) -> Tensor:
        """Return the kernel between two batches or, if `left` is None, between each sample and itself."""
        tile = self.tile_type(
            self._products(left, right),
            self.pixel_axes,
            self.shape[0],
            (left, right),
            lookup.pair,
            self.scales,
            self.wants_ntk,
            self.pools,
            rounding=6 + math.sqrt(self.shape[0]),
        )
        for layer in self.layers:
            tile.through(layer)
        if self.spared_relu:
            lookup.pair(tile)
        tile.merge_pixels()
        return tile.nngp if tile.ntk is None else tile.ntk

    def _products(self, left: Tensor | None, right: Tensor) -> Tensor:
        """Return the inputs' products, averaged over features or channels, laid out as in a tile."""
        features = self.shape[0]
        if not self.pixel_axes:
            if left is None:
                return torch.linalg.vector_norm(right, dim=1).square()[None] / features
            return torch.addmm(left.new_zeros(()), left, right.mT, beta=0, alpha=1 / features)
        b = right.permute(1, 2, 3, 0)[..., None, :].contiguous()
        a = b if left is None else left.permute(1, 2, 3, 0)[..., None].contiguous()
        if self.pixel_axes == 4:
            a, b = a[:, :, :, None, None], b[:, None, None]
        channels = zip((a / features).unbind(), b.unbind(), strict=True)
        total = torch.mul(*next(channels))
        for channel in channels:
            total.addcmul_(*channel)
        return total
