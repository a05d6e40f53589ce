"""The state that rules pass from layer to layer, and which rule belongs to which layer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, nn

from ntkbook._engine.inputs import Setting
from ntkbook._engine.limit import hermite
from ntkbook._engine.limit.pair import Expectations, Formulas, NoLimitError, Pair
from ntkbook._engine.limit.scales import Scales

LayerRule: TypeAlias = Callable[[Any, Any], None]
RULES: dict[type, LayerRule] = {}


def rule(*kinds: type[nn.Module]) -> Callable[[LayerRule], LayerRule]:
    """Register the decorated function, `(layer, tile) -> None`, as the rule of these layer classes."""

    def register(function: LayerRule) -> LayerRule:
        RULES.update(dict.fromkeys(kinds, function))
        return function

    return register


def find_rule(layer: nn.Module) -> LayerRule | None:
    """Return the rule of the layer's class, or that of a base class whose `forward` it has kept."""
    forward = getattr(layer.forward, "__func__", None)
    for kind in type(layer).__mro__:
        if kind in RULES and kind.forward is forward:  # type: ignore[attr-defined]
            return RULES[kind]
    return None


def spare(kernel: Tensor) -> Tensor | None:
    """Return a kernel that is done with, for `out=` to overwrite, or None while autograd may still need it."""
    return None if torch.is_grad_enabled() else kernel


def separate(kernel: Tensor) -> Tensor:
    """Return a kernel for a second use: a copy, unless autograd is on and so nothing is overwritten."""
    return kernel if torch.is_grad_enabled() else kernel.clone()


def multiply_add(gain: Setting, kernel: Tensor, offset: Setting) -> Tensor:
    """Return gain × kernel + offset in one pass, in the place of the kernel if no gradient is wanted."""
    offset = offset if isinstance(offset, Tensor) else kernel.new_full((), offset)
    if isinstance(gain, Tensor):
        return gain * kernel + offset
    return torch.add(offset, kernel, alpha=gain, out=spare(kernel))


@dataclass
class TileState(ABC):
    """The limit kernels on one tile of sample pairs, and what is known about the units that they describe.

    The pairs of samples come last, so that shifting an image moves long contiguous runs of memory.

    Attributes:
        nngp: The covariance of one unit.
        pixel_axes: 0 for vectors, whose kernels have the shape (rows, columns). 2 for images in which each
            pixel meets the same pixel of the other image: (height, width, rows, columns). 4 while a pooling
            layer lies ahead, and every pixel meets every other: (height, width, height, width, rows, columns).
        channels: The finite model's number of features or channels, or None if a user's rule may have changed it.
        inputs: The samples of the rows and of the columns. The first is None if each sample meets only itself.
        pair: Returns the Gaussian pair of these units, with the variances of the rows and of the columns.
        rounding: Correlations within this many rounding errors of ±1 count as ±1.
        ntk: The tangent kernel of one unit, or None while that is zero or is not wanted.
    """

    nngp: Tensor
    pixel_axes: int
    channels: int | None
    inputs: tuple[Tensor | None, Tensor]
    pair: Callable[["TileState"], Pair]
    scales: Mapping[nn.Module, Scales]
    wants_ntk: bool
    pools_ahead: int
    rounding: float
    ntk: Tensor | None = None
    depth: int = 0  # The number of layers with weights so far.
    gaussian: bool = False  # Whether the units are Gaussian with mean zero, as an activation needs.
    independent: bool = False  # Whether they are independent of the enclosing skip connection.
    flat: bool = False  # Whether the pixels have been flattened into features.
    mean_product: Callable[[], Tensor] | None = None  # E[u] E[u'], where it is known and not zero.
    # Whether a LayerNorm with trainable gains made these very units, or came earlier with no weights since.
    gains: Literal["none", "here", "earlier"] = "none"

    @property
    def pixels(self) -> tuple[int, ...]:
        """The height and width of the images, or () for vectors."""
        return tuple(self.nngp.shape[:2]) if self.pixel_axes else ()

    def through(self, layer: nn.Module) -> None:
        """Apply the layer's rule. One that passed the checks with no rule is a smooth activation."""
        if layer_rule := find_rule(layer):
            layer_rule(layer, self)
        else:
            self.activate_with(layer, hermite.formulas(layer))

    def map(self, linear: Callable[[Tensor], Tensor], *, pixel_axes: int | None = None) -> None:
        """Apply a linear map, which may work in place, to both kernels: the rule of a fixed linear layer.

        Args:
            linear: Maps one kernel to the new one.
            pixel_axes: The new number of pixel axes, if the map changes it.
        """
        self.transform(lambda k: linear(k.clone() if spare(k) is None else k), pixel_axes)
        self.channels = None
        if self.nngp.ndim != self.pixel_axes + 2:
            raise ValueError(
                "A rule changed a kernel's number of axes; pass pixel_axes to tile.map."
            )

    def transform(self, linear: Callable[[Tensor], Tensor], pixel_axes: int | None = None) -> None:
        """Like `map`, for the package's own maps, which keep the channels and overwrite only what is spare."""
        self.nngp, self.mean_product = linear(self.nngp), None
        if self.ntk is not None:
            self.ntk = linear(self.ntk)
        if self.gains == "here":
            self.gains = "earlier"
        if pixel_axes is not None:
            self.pixel_axes = pixel_axes

    def activate(self, layer: nn.Module, moments: Callable[..., tuple[Tensor, Tensor]]) -> None:
        """Apply the rule of a pointwise activation ψ. Autograd differentiates it, if a gradient is wanted.

        Args:
            layer: The activation.
            moments: Maps the covariance of a Gaussian pair (z, z′), the variance of z and the variance
                of z′ to E[ψ(z) ψ(z′)] and E[ψ̇(z) ψ̇(z′)]. The three tensors broadcast.
        """

        def expectations(pair: Pair) -> Expectations:
            k = pair.k.clone() if pair.scratch is None else pair.k  # The rule may overwrite it.
            value, slope = moments(k, pair.q1, pair.q2)
            if k.requires_grad and not value.requires_grad:
                raise NoLimitError(
                    f"The rule of {type(layer).__name__} cannot be differentiated; write it in torch operations."
                )
            return value, slope

        self.activate_with(layer, expectations)

    @abstractmethod
    def activation_step(self, values: Tensor, slopes: Tensor | None) -> None:
        """Take the step of an activation, which `ntkbook.infinite.Tile` writes out."""

    def activate_with(
        self, layer: nn.Module, expectations: Formulas, *, stretched: Formulas | None = None
    ) -> None:
        """Give an activation its Gaussian pair and take its step, or refuse the activation in this place.

        `stretched` gives the expectations of z ψ̇(z), the derivative of ψ(γ z) by the gain γ of a LayerNorm
        before it. The default is their Hermite series.
        """
        name = type(layer).__name__
        if not self.gaussian:
            raise NoLimitError(
                f"{name} has no limit here: its input is not Gaussian, because it comes from "
                "the data or from another activation. Put a Dense or Conv layer before it."
            )
        if self.gains == "earlier":
            raise NoLimitError(
                f"{name} has no rule after a trainable LayerNorm with other layers in between; put it straight "
                "after the LayerNorm or after a Dense or Conv layer, or pass elementwise_affine=False."
            )
        pair = self.pair(self)
        pair.scratch = None if self.gains == "here" else spare(pair.k)
        value, slope = expectations(pair)
        self.activation_step(value, slope)

        if self.gains == "here" and self.ntk is not None and slope is not None:
            # A gain's gradient is z, which is not independent of ψ̇(z) as the other gradients are.
            stretched = stretched or hermite.formulas(layer, stretched=True)
            exact, _ = stretched(replace(pair, wants_slope=False))
            self.ntk = self.ntk + self.on_same_pixel(exact - slope * pair.k)
        self.gaussian, self.independent, self.gains = False, False, "none"
        self.rounding = min(self.rounding, 6)
        apart = partial(replace, pair, wants_slope=False, scratch=None)
        self.mean_product = lambda: expectations(apart(k=torch.zeros_like(pair.k)))[0]

    def same_pixel(self, kernel: Tensor) -> Tensor:
        """Return a view of the entries in which both images are read at the same pixel."""
        if self.pixel_axes < 4:
            return kernel
        return kernel.diagonal(dim1=0, dim2=2).diagonal(dim1=0, dim2=1).movedim((2, 3), (0, 1))

    def on_same_pixel(self, kernel: Tensor) -> Tensor:
        """Return the kernel with zeros wherever two different pixels meet."""
        if self.pixel_axes < 4:
            return kernel
        result = torch.zeros_like(self.nngp)
        self.same_pixel(result).copy_(self.same_pixel(kernel))
        return result

    def merge_pixels(self) -> None:
        """Become the tile of a feature picked at random from all pixels."""
        if self.pixel_axes:
            self.channels = self.channels and self.channels * self.pixels[0] * self.pixels[1]
            self.transform(lambda kernel: self.same_pixel(kernel).mean((0, 1)), 0)
