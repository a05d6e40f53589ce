"""Refuse a model that the rules would not describe, and apply the layers that come before all weights."""

import functools
from collections.abc import Iterator
from types import FunctionType

import torch
from torch import Tensor, nn

from ntkbook._engine import torch_private
from ntkbook._engine.limit import hermite, linear
from ntkbook._engine.limit.pair import NoLimitError
from ntkbook._engine.limit.scales import Weighted
from ntkbook._engine.limit.tile import RULES, find_rule
from ntkbook.layers import Conv, Dense

_REMEDIES: dict[type | tuple[type, ...], str] = {
    (nn.MaxPool2d, nn.AdaptiveMaxPool2d): "use nn.AvgPool2d or nn.AdaptiveAvgPool2d",
    (nn.BatchNorm1d, nn.BatchNorm2d): "use nn.LayerNorm",
}


def check(model: nn.Module, wants_ntk: bool) -> None:
    """Refuse a model with a part that the rules would not describe, whatever the order of its layers."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Sequential, not {type(model).__name__}.")
    owners: dict[Tensor, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if owners.setdefault(parameter, name) != name:
            raise NoLimitError(
                f"The parameter {name} is shared with {owners[parameter]}. The limit needs independent "
                "weights, so give each Dense or Conv its own."
            )
    _check_layer(model)
    if wants_ntk and not any(p.requires_grad for p in owners):
        raise NoLimitError(
            "The model has no trainable Dense or Conv layer, and so no tangent kernel."
        )


def _check_layer(layer: nn.Module) -> None:
    name = type(layer).__name__
    if isinstance(layer, nn.LazyLinear | nn.LazyConv2d):
        raise NoLimitError(
            f"{name} has no weights to read its scales from yet; call the model once."
        )
    if torch_private.has_hooks(layer):
        raise NoLimitError(
            f"{name} has a hook, which may change its outputs or gradients; remove it."
        )
    if torch.is_grad_enabled() and not isinstance(layer, Dense | Conv):
        for setting, value in (*vars(layer).items(), *layer.named_buffers(recurse=False)):
            if isinstance(value, Tensor) and value.requires_grad:
                raise NoLimitError(
                    f"The limit cannot be differentiated by {name}.{setting}, but only by the inputs, w_std and "
                    "b_std; detach it."
                )
    if find_rule(layer) is None or _overrides_helper(layer):
        remedies = [remedy for kind, remedy in _REMEDIES.items() if isinstance(layer, kind)]
        if not remedies and find_rule(layer) is None and hermite.is_pointwise(layer):
            return
        remedies.append("build the model as an nn.Sequential of known layers, or add a rule for it")
        raise NoLimitError(
            f"{name} has no known infinite-width limit; {remedies[0]}. empirical_ntk takes any module."
        )
    if isinstance(layer, nn.Dropout | nn.Dropout2d) and layer.training and layer.p:
        raise NoLimitError(f"{name} in training mode is random; call model.eval() first.")
    if isinstance(layer, nn.Conv2d) and (layer.groups > 1 or layer.padding_mode != "zeros"):
        raise NoLimitError(f"{name} has a rule only with groups=1 and padding_mode='zeros'.")
    if isinstance(layer, nn.LayerNorm) and any(
        p is not None and (p != fresh).any() for p, fresh in ((layer.weight, 1), (layer.bias, 0))
    ):
        raise NoLimitError(
            f"{name} has a rule only for gains of one and shifts of zero; call reset_parameters()."
        )
    for child in layer.children():
        if isinstance(child, nn.ModuleDict) and nn.utils.parametrize.is_parametrized(layer):
            raise NoLimitError(
                f"{name} has a parametrisation, so its weights are not independent; remove it."
            )
        _check_layer(child)


def _overrides_helper(layer: nn.Module) -> bool:
    """Return whether the layer has replaced a method through which its inherited `forward` works."""
    methods = _helpers(next(kind for kind in type(layer).__mro__ if kind in RULES))
    return any(name in vars(layer) or getattr(type(layer), name) is not f for name, f in methods)


@functools.cache
def _helpers(kind: type[nn.Module]) -> list[tuple[str, FunctionType]]:
    names = "__call__", *kind.forward.__code__.co_names
    return [(n, f) for n in names if isinstance(f := getattr(kind, n, None), FunctionType)]


def split(
    model: nn.Module, batches: list[Tensor], wants_ntk: bool
) -> tuple[list[Tensor], list[nn.Module]]:
    """Return the data after the layers that come before all weights, and the layers that remain."""
    layers = list(_flatten(model))
    has_weights = [any(isinstance(m, Weighted) for m in layer.modules()) for layer in layers]
    weighted = [i for i, found in enumerate(has_weights) if found]
    if not weighted:
        raise NoLimitError(
            "The model has no Dense or Conv layer, so it has no width to send to infinity."
        )
    for layer in layers[: weighted[0]]:
        batches = [_prepare(layer, x, wants_ntk) for x in batches]
    for layer in layers[weighted[-1] + 1 :]:
        if find_rule(layer) not in linear.FIXED:
            raise NoLimitError(
                f"{type(layer).__name__} acts on the outputs, which do not grow with the width; "
                "end the model with Dense or Conv."
            )
    _check_inputs(layers[weighted[0]], batches[0])
    return batches, layers[weighted[0] :]


def _flatten(model: nn.Module) -> Iterator[nn.Module]:
    if find_rule(model) is RULES[nn.Sequential]:
        for layer in model:  # type: ignore[attr-defined]
            yield from _flatten(layer)
    else:
        yield model


def _prepare(layer: nn.Module, x: Tensor, wants_ntk: bool) -> Tensor:
    """Apply a layer that comes before all weights to the data itself, which is exact."""
    if find_rule(layer) not in (linear.unflatten, linear.layer_norm, *linear.FIXED):
        raise NoLimitError(
            f"{type(layer).__name__} has no limit straight on the inputs, which are not Gaussian; "
            "apply it to the data yourself, or put a Dense or Conv layer before it."
        )
    if not isinstance(layer, nn.LayerNorm):
        return layer(x)
    if wants_ntk and any(parameter.requires_grad for parameter in layer.parameters()):
        raise NoLimitError(
            "A LayerNorm on the inputs has too few parameters to average out, so its share of the NTK stays "
            "random at any width; freeze it, or pass elementwise_affine=False."
        )
    return nn.functional.layer_norm(x, layer.normalized_shape, eps=layer.eps)


def _check_inputs(layer: nn.Module, x: Tensor) -> None:
    if not isinstance(layer, Weighted):
        raise NoLimitError(
            f"{type(layer).__name__} has no limit straight on the inputs, whose number does not grow; "
            "put a Dense or Conv layer before it."
        )
    if x.ndim != layer.weight.ndim or x.shape[1] != layer.weight.shape[1]:
        sizes = f"{layer.weight.shape[1]}{', height, width' * (layer.weight.ndim == 4)}"
        raise ValueError(
            f"The first {type(layer).__name__} takes inputs of shape (n, {sizes}), "
            f"and each sample here has shape {tuple(x.shape[1:])}; reshape them."
        )
