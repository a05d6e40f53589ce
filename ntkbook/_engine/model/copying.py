"""Copy a user's model, and notice if the copy still reaches the original."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from operator import is_
from types import CellType, FunctionType
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional

from ntkbook._engine.model.calling import Batch
from ntkbook._engine.model.graph import leaves_of
from ntkbook._engine.model.state import ModelError, require_usable

Model = TypeVar("Model", bound=nn.Module)


def copy_model(model: Model) -> Model:
    """Return a copy that can be trained, even if it is made in inference mode."""
    require_usable(model)
    with torch.inference_mode(False):
        # Results that a model keeps from its last forward pass cannot be copied with their graph.
        kept = [v for module in model.modules() for v in vars(module).values()]
        memo = {id(v): v.detach().clone() for v in kept if isinstance(v, Tensor) and not v.is_leaf}
        twin = copy.deepcopy(model, memo)
    for own, original in zip(twin.parameters(), model.parameters(), strict=True):
        # A copy of a TorchScript module is still joined to the original in autograd's graph.
        own.detach_().requires_grad_(original.requires_grad)
    # deepcopy shares functions, so a lambda or a hook would go on using the original's layers.
    parts = {key: v for key, v in memo.items() if isinstance(v, nn.Module | Tensor)}
    holders: list = [v for k, v in memo.items() if isinstance(v, dict | list) and k != id(memo)]
    holders += [vars(v) for v in parts.values() if isinstance(v, nn.Module)]
    for holder in holders:
        for key, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
            if isinstance(value, FunctionType):
                holder[key] = _rebound(value, parts)
    return twin


def _rebound(value: Any, parts: dict[int, Any], within: tuple = ()) -> Any:
    """Return the copy's part for one of the original's, and for a function one that holds on to those."""
    if not isinstance(value, FunctionType) or value in within:
        return parts.get(id(value), value)
    cells, changed = list(value.__closure__ or ()), False
    for i, cell in enumerate(cells):
        with suppress(ValueError):  # The cell is empty.
            held = _rebound(cell.cell_contents, parts, (*within, value))
            if held is not cell.cell_contents:
                cells[i], changed = CellType(held), True
    defaults = tuple(_rebound(v, parts, (*within, value)) for v in value.__defaults__ or ())
    if not changed and all(map(is_, defaults, value.__defaults__ or ())):
        return value
    twin = FunctionType(value.__code__, value.__globals__, value.__name__, defaults, tuple(cells))
    twin.__kwdefaults__, twin.__dict__ = value.__kwdefaults__, vars(value).copy()
    return twin


def frozen_copy(model: nn.Module) -> nn.Module:
    """Return a copy whose parameters have become buffers, which no optimiser sees."""
    twin = copy_model(model)
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in twin.modules()):
        raise TypeError("A TorchScript module cannot be frozen; pass the original model.")
    for layer in twin.modules():  # Parents come first, while their children still have parameters.
        # A forward pass may look at self.parameters(), if only for their dtype.
        vars(layer)["parameters"] = partial(_frozen, layer, list(dict(layer.named_parameters())))
        for name, weight in list(layer.named_parameters(recurse=False, remove_duplicate=False)):
            delattr(layer, name)
            layer.register_buffer(name, weight.detach())
    return twin


def _frozen(layer: nn.Module, names: list[str], recurse: bool = True) -> Iterator[Tensor]:
    return (layer.get_buffer(name) for name in names if recurse or "." not in name)


def twice_differentiable_copy(model: Model) -> Model:
    """Return a copy with each `nn.EmbeddingBag`, which has no second derivative, in ordinary operations."""
    twin = copy_model(model)
    for layer in twin.modules():
        if type(layer) is nn.EmbeddingBag:
            layer.__class__ = _Bag
    return twin


class _Bag(nn.EmbeddingBag):
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        with torch.no_grad():  # This checks the arguments, and applies max_norm.
            count = len(super().forward(input, offsets, per_sample_weights))
        tokens = input.flatten()
        places = torch.arange(len(tokens), device=tokens.device)
        if offsets is None:
            offsets = torch.arange(len(input), device=tokens.device) * input.shape[1]
        bags = torch.bucketize(places, offsets.long(), right=True) - 1
        rows = functional.embedding(tokens, self.weight, scale_grad_by_freq=self.scale_grad_by_freq)
        if per_sample_weights is not None:
            rows = rows * per_sample_weights.reshape(-1, 1)
        kept = (tokens != (-1 if self.padding_idx is None else self.padding_idx)) & (bags < count)
        rows, bags = rows[kept], bags[kept, None].expand(-1, self.embedding_dim)
        how = "amax" if self.mode == "max" else self.mode
        empty = rows.new_zeros(count, self.embedding_dim)
        return empty.scatter_reduce(0, bags, rows, how, include_self=False)


class Originals(WeakValueDictionary):
    """The parameters of a model that was copied, by `id`. They are neither kept alive, copied nor pickled."""

    def __init__(self, parameters: Iterable[Tensor] = ()) -> None:
        super().__init__({id(parameter): parameter for parameter in parameters})

    def __reduce__(self) -> tuple:
        return Originals, ()

    def reach(self, values: Tensor, x: Batch | None = None) -> bool:
        """Return whether `values` depend on any of them, other than through the inputs `x`."""
        leaves = leaves_of(values).difference(*map(leaves_of, () if x is None else x.tensors))
        return not leaves.isdisjoint(self)

    def require_unused(self, values: Tensor, x: Batch | None = None) -> None:
        """Refuse what the copy has computed from them."""
        if self.reach(values, x):
            raise ModelError(
                "The work is done on a copy of the model, but a hook, lambda or loss still uses the "
                "original's parameters, perhaps through a global variable; reach them through self or the "
                "function's argument instead, or detach() them if they are meant as constants."
            )

    def require_unused_once(self, values: Tensor, x: Batch) -> Tensor:
        """Return a wrapper's outputs, after that check on the first that have a graph."""
        if self and values.requires_grad:
            self.require_unused(values, x)
            self.clear()
        return values
