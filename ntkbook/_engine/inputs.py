"""Turn data as users hold it into checked tensors."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

Data: TypeAlias = Any
"""A tensor, a NumPy array, a nested list, or a data frame."""
Setting: TypeAlias = float | Tensor
"""One number, which is a tensor if a gradient is wanted for it."""


def as_tensor(
    value: Data,
    name: str,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    shape: tuple[int, ...] | None = None,
    keep_graph: bool = False,
) -> Tensor:
    """Return `value` as a tensor of finite real numbers, detached unless `keep_graph` is set.

    The result may share memory with `value`, so never write to it. Its dtype is that of `value` unless
    `dtype` is given, and `shape` is as for `as_shape`. `name` is what error messages call the value.
    """
    tensor = gathered(value, name) if keep_graph else gathered(value, name).detach()
    if tensor.is_complex():
        raise TypeError(f"{name} is complex; pass real numbers.")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} is sparse; pass {name}.to_dense().")
    converted = tensor.to(device=device, dtype=dtype)
    if not all_finite(converted):
        if all_finite(tensor):
            raise ValueError(f"{name} has values too large for {dtype}; rescale it or use float64.")
        raise ValueError(f"{name} contains NaN or infinity; drop or fill in those entries.")
    return converted if shape is None else as_shape(converted, name, shape)


def gathered(value: Data, name: str) -> Tensor:
    """Return `value` as one tensor, with its graph if it has one, and with no check of its entries."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, list | tuple) and any(isinstance(row, Tensor) for row in value):
        rows = [gathered(row, name) for row in value]
        if len({row.shape for row in rows}) > 1:
            raise TypeError(f"{name} must be a rectangular array, and its rows differ in shape.")
        return torch.stack(rows)
    return torch.from_numpy(_as_array(value, name))


def _as_array(value: Data, name: str) -> np.ndarray:
    if isinstance(value, DataLoader | Dataset):
        raise TypeError(
            f"{name} is a {type(value).__name__}; gather its samples in a fixed order, as in "
            "x, y = next(iter(DataLoader(dataset, batch_size=len(dataset)))), with no shuffle."
        )
    if value is None or isinstance(value, Mapping):
        raise TypeError(f"{name} must be one array of numbers, not a {type(value).__name__}.")
    if hasattr(value, "toarray"):
        raise TypeError(f"{name} is sparse; pass {name}.toarray().")
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries; drop or fill in those entries.")
    try:
        array = np.asarray(value)
        if array.dtype == object:  # Data frames with mixed or nullable columns arrive as objects.
            array = array.astype(np.float64)
        if array.dtype.kind not in "biufc":
            raise TypeError(f"its dtype is {array.dtype}")
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must be a rectangular array of numbers, with no text or missing values ({error})."
        ) from error
    if min(array.strides, default=0) < 0:
        array = array.copy()
    return np.require(array, array.dtype.newbyteorder("="), ["C", "W", "E"])


def all_finite(tensor: Tensor) -> bool:
    """Return whether there is no NaN or infinity, without allocating a mask as large as the tensor."""
    if not tensor.is_floating_point() or math.isfinite(tensor.sum().item()):
        return True
    # The sum alone may have overflowed.
    return all(math.isfinite(end.item()) for end in tensor.aminmax())


def require_finite(values: Tensor, message: str, error: type[Exception] = OverflowError) -> Tensor:
    """Return a result, unless it holds NaN or infinity."""
    if not all_finite(values):
        raise error(message)
    return values


def as_batch(value: Data, name: str, **options: Any) -> Tensor:
    """Like `as_tensor`, for data whose first axis counts at least one sample."""
    tensor = as_tensor(value, name, **options)
    if tensor.ndim == 0 or tensor.numel() == 0:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}; it needs one row per sample, and one or more."
        )
    return tensor


def as_pair(x1: Data, x2: Data | None) -> tuple[Tensor, Tensor]:
    """Return the two arguments of a kernel as float64 batches of like samples, with their graphs.

    If `x2` is None or is `x1`, the same tensor is returned twice, so `is` tells a symmetric kernel.
    """
    first = as_batch(x1, "x1", dtype=torch.float64, keep_graph=True)
    if x2 is None or x2 is x1:
        return first, first
    second = as_batch(x2, "x2", dtype=torch.float64, device=first.device, keep_graph=True)
    if first.shape[1:] != second.shape[1:]:
        raise ValueError(
            f"x1 has shape {tuple(first.shape)} and x2 has shape {tuple(second.shape)}; "
            "they must agree after the first axis."
        )
    if hasattr(x1, "columns") and hasattr(x2, "columns") and list(x1.columns) != list(x2.columns):
        raise ValueError(
            "x1 and x2 have different columns, or another order of them; pass x2[x1.columns]."
        )
    return first, second


def as_shape(tensor: Tensor, name: str, shape: tuple[int, ...]) -> Tensor:
    """Return `tensor` in `shape`, from which it may differ only by axes of length one. Nothing broadcasts."""
    if [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1]:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, where {tuple(shape)} is needed.")
    return tensor.reshape(shape)


def require_rows(x: Tensor, name: str) -> None:
    """Refuse anything but a table of shape (samples, features)."""
    if x.ndim != 2:
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}, not (samples, features); "
            f"pass {name}.reshape(len({name}), -1), or {name}[None] for a single sample."
        )


def as_rows(value: Data, name: str, *, features: int | None = None, **options: Any) -> Tensor:
    """Like `as_batch`, for a table of shape (samples, features), in float64 unless told otherwise."""
    rows = as_batch(value, name, **{"dtype": torch.float64} | options)
    require_rows(rows, name)
    if features is not None and rows.shape[1] != features:
        raise ValueError(f"{name} has {rows.shape[1]} features, where {features} are needed.")
    return rows


def require_positive(value: float, name: str, *, or_zero: bool = False) -> None:
    """Refuse a setting that is negative, infinite or NaN, or zero unless `or_zero` is set."""
    if not (0 < value < math.inf or (or_zero and value == 0)):
        raise ValueError(
            f"{name} must be finite and {'at least' if or_zero else 'above'} zero, not {value}."
        )


def as_count(value: float, name: str, *, or_zero: bool = False) -> int:
    """Return a positive whole number, which may be written as 1e3."""
    require_positive(value, name, or_zero=or_zero)
    if value != int(value):
        raise ValueError(f"{name} must be a whole number, not {value}.")
    return int(value)


def as_setting(value: Setting, name: str, *, or_zero: bool = False) -> Setting:
    """Return a positive setting as a float or, if it is a tensor, as one with no axes that keeps its graph."""
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ValueError(f"{name} has shape {tuple(value.shape)}; it must be one number.")
    require_positive(as_number(value), name, or_zero=or_zero)
    if not isinstance(value, Tensor):
        return float(value)
    return value.reshape(()) if value.ndim else value


def as_number(value: Setting) -> float:
    """Return the value of a setting, without its graph."""
    return value.item() if isinstance(value, Tensor) else value


def require_memory(
    shape: tuple[int, ...], device: torch.device, what: str, dtype: torch.dtype = torch.float64
) -> None:
    """Refuse at once an array that cannot fit, before the operating system kills the process for it."""
    size = math.prod(shape) * dtype.itemsize
    if size < 2**26 or device.type != "cpu":  # Accelerators refuse at allocation, by themselves.
        return
    free, remedy = psutil.virtual_memory().available, "use fewer or smaller samples"
    needs = f"{what}, of shape {shape} in {dtype}, needs {size / 1e9:,.1f} GB"
    if size > free:
        raise MemoryError(f"{needs}, and {free / 1e9:.1f} GB is free; {remedy}.")
    try:
        np.empty(size, np.uint8)  # No page is touched, so this only asks what `ulimit` allows.
    except MemoryError:
        raise MemoryError(f"{needs}, more than this process may have; {remedy}.") from None
