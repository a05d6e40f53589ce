"""Turn data into a model's arguments, call the model, and pick its output."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from ntkbook._engine.inputs import Data, as_batch, as_tensor
from ntkbook._engine.model.state import ModelError, preserve_state

Output: TypeAlias = Callable[[Any], Tensor] | None
"""Maps what a model returns to one tensor."""
_Option: TypeAlias = int | float | str | None


class CallError(ModelError):
    """The model's forward pass, or `output`, failed on what it was given."""


@dataclass(frozen=True)
class Batch:
    """The arguments of one call, by position or by keyword. Tensors have samples along their first axis."""

    parts: dict[int | str, Any]

    @property
    def tensors(self) -> list[Tensor]:
        return [part for part in self.parts.values() if isinstance(part, Tensor)]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        parts = self.parts.items()
        return Batch({key: function(v) if isinstance(v, Tensor) else v for key, v in parts})

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, samples: slice | list[int] | Tensor) -> "Batch":
        return self.map(lambda tensor: tensor[samples])

    def __str__(self) -> str:
        return ", ".join(
            f"{key}=" * isinstance(key, str)
            + (f"{v.dtype} of shape {tuple(v.shape)}" if isinstance(v, Tensor) else repr(v))
            for key, v in self.parts.items()
        )

    def detach(self) -> "Batch":
        """Leave the caller's graph. A tensor still requires a gradient if it did, as a model may rely on."""
        return self.map(lambda t: t.detach().requires_grad_() if t.requires_grad else t)


def as_arguments(x: Data, name: str) -> Batch:
    """Return data as a checked batch. A tuple holds positional arguments, and a mapping keywords."""
    if not isinstance(x, tuple | Mapping):
        return Batch({0: _as_part(x, name)})
    arrays = {key: v for key, v in _by_key(x).items() if not isinstance(v, _Option)}
    batch = Batch(_by_key(x) | {key: _as_part(v, f"{name}[{key!r}]") for key, v in arrays.items()})
    if len({len(tensor) for tensor in batch.tensors}) != 1:
        raise ValueError(
            f"{name} holds the model's arguments ({batch}), and its tensors must have one row per sample; "
            f"if it holds the samples themselves, pass list({name})."
        )
    return batch


def _by_key(x: tuple | Mapping) -> dict[int | str, Any]:
    return dict(enumerate(x)) if isinstance(x, tuple) else dict(x)


def _as_part(value: Data, name: str) -> Tensor:
    tensor = as_batch(value, name, keep_graph=True)
    # NumPy has no nullable integers, so a frame of them arrives as floats.
    columns = np.ravel(getattr(value, "dtypes", []))
    whole = len(columns) and all(getattr(column, "kind", "") in ("i", "u") for column in columns)
    return tensor.long() if whole and tensor.is_floating_point() else tensor


def weight_like(model: nn.Module) -> Tensor:
    """Return a tensor with the dtype and the device that the model computes in."""
    weights = (p.real for p in model.parameters() if p.is_floating_point() or p.is_complex())
    return next(weights, torch.empty(0))


def cast_inputs(batch: Batch, model: nn.Module) -> Batch:
    """Return the batch on the model's device, with its floats in the model's dtype.

    Integers may be tokens, or pixels that the model scales itself. So they stay as they are, and so do floats
    that hold integers too large for that dtype, unless the model fails on them.
    """
    weight = weight_like(model)
    batch = batch.map(lambda tensor: tensor.to(weight.device))
    choices = list(itertools.product(*(_dtypes(t, weight.dtype) for t in batch.tensors)))
    if len(choices) == 1:
        return _cast(batch, choices[0])
    failures = []
    for dtypes in choices:
        try:
            with preserve_state(model), torch.enable_grad():
                run(model, _cast(batch[:2], dtypes))
            return _cast(batch, dtypes)
        except CallError as failure:
            failures.append(failure)
    raise CallError(f"{failures[0]}\nOther dtypes fail too. {failures[-1]}") from failures[0]


def _dtypes(tensor: Tensor, dtype: torch.dtype) -> list[torch.dtype]:
    """Return the dtypes in which to offer a tensor to a model that computes in `dtype`, best first."""
    if not tensor.is_floating_point():
        return list(dict.fromkeys([tensor.dtype, torch.long, dtype]))
    merges = tensor.dtype != dtype and ((tensor.to(dtype) != tensor) & (tensor.frac() == 0)).any()
    return [tensor.dtype, dtype] if merges else [dtype]


def _cast(batch: Batch, dtypes: Iterable[torch.dtype]) -> Batch:
    wanted = iter(dtypes)

    def cast(tensor: Tensor) -> Tensor:
        result = tensor.to(next(wanted))
        if result is not tensor and tensor.is_floating_point():
            as_tensor(tensor, "The input", dtype=result.dtype)  # Refuses an overflow.
        elif result is not tensor and not torch.equal(result.to(tensor.dtype), tensor):
            raise ModelError(
                f"The model does not take the input as {tensor.dtype}, and {result.dtype} would round "
                "some of its integers; if they are not tokens, convert them to floats yourself."
            )
        return result

    return batch.map(cast)


def wrapper_arguments(model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Batch:
    """Return what a wrapper of `model` was called with. Tensors go on as they are, and other data is cast."""
    alone = len(args) == 1 and not kwargs
    x = args[0] if alone else _by_key(args) | kwargs
    parts = _by_key(x if isinstance(x, tuple | Mapping) else (x,))
    if all(isinstance(part, Tensor | _Option) for part in parts.values()):
        return Batch(parts)
    return cast_inputs(as_arguments(x, "x"), model)


def run(model: nn.Module, batch: Batch) -> Any:
    """Return whatever the model makes of a copy of the batch, to which it is free to write."""
    parts: dict = batch.map(torch.clone).parts
    args = [parts.pop(key) for key in batch.parts if isinstance(key, int)]
    try:
        return model(*args, **parts)
    except (torch.OutOfMemoryError, ModelError):
        raise
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        raise CallError(
            f"The model fails when called with {batch} ({type(error).__name__}: {error}). "
            "Check that x has one row per sample, and the arguments and sizes that the model expects."
        ) from error


def call(model: nn.Module, batch: Batch, output: Output = None) -> Tensor:
    """Return the model's output on a batch, as one tensor."""
    result = run(model, batch)
    try:
        result = result if output is None else output(result)
    except (RuntimeError, IndexError) as error:
        raise CallError(
            f"output fails on the model's result for {batch} ({error}). It may see only part of the batch, "
            "so it cannot use labels or other data with a row for each sample; wrap the model in a module "
            "whose forward(x, labels) picks the output, and pass the tuple (x, labels)."
        ) from error
    return require_tensor(result, "The model" if output is None else "output")


def require_tensor(result: Any, source: str = "The model") -> Tensor:
    if not isinstance(result, Tensor) or not result.is_floating_point():
        kind = result.dtype if isinstance(result, Tensor) else f"a {type(result).__name__}"
        raise TypeError(
            f"{source} returns {kind}, not one tensor of real numbers; "
            "pick the tensor that you mean, as in output=lambda out: out.logits."
        )
    return result
