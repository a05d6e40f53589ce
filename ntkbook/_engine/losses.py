"""Call a user's loss, and refuse the mistakes with which PyTorch would silently compute another."""

from collections.abc import Callable
from contextlib import ContextDecorator, suppress
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Loss: TypeAlias = Callable[[Tensor, Tensor], Tensor]


class Matched(TorchFunctionMode, ContextDecorator):
    """Decorates a loss with class weights that suit float64 outputs. It refuses a softmax over the samples."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        entropy = func is torch.nn.functional.cross_entropy and args[1].ndim > 0
        if entropy and args[0].squeeze().ndim <= 1 < len(args[0]):
            raise TypeError(
                "Cross-entropy got one output for each sample, where it needs one for each "
                "class. Pass class labels as integers, since floats count as values to fit."
            )
        for name in {"weight", "pos_weight"} & kwargs.keys():
            if isinstance(kwargs[name], Tensor) and args and args[0].dtype == torch.float64:
                kwargs[name] = kwargs[name].double()
        return func(*args, **kwargs)


def require_pairing(gradient: Loss, outputs: Tensor, y: Tensor) -> None:
    """Refuse a loss that broadcasts outputs of shape (n, 1) against targets of shape (n,), or the reverse.

    Its `gradient(outputs, y)` ignores the order of the targets, and yet heeds it once the two shapes agree.
    """
    if outputs.shape == y.shape or outputs.numel() != y.numel() or (y == y[0]).all():
        return
    values = y.detach().to(outputs.dtype).reshape(outputs.shape)
    # The sign of an error shows the order only near the targets, and there an exponential may overflow.
    trials = outputs.detach().lerp(values, 0.001), values.lerp(values.mean(), 0.001)

    def heeds_order(shape: torch.Size, y: Tensor) -> bool:
        pairs = ([gradient(f.reshape(shape), t) for t in (y, y.roll(1, 0))] for f in trials)
        return any((a - b).norm() > torch.finfo(a.dtype).eps ** 0.5 * a.norm() for a, b in pairs)

    for shape in () if heeds_order(outputs.shape, y) else (outputs.shape, y.shape):
        with suppress(RuntimeError, IndexError):  # A loss that needs the shapes to differ is sound.
            if heeds_order(shape, y.reshape(shape)):
                raise ValueError(
                    f"The loss broadcasts outputs of shape {tuple(outputs.shape)} against targets of shape "
                    f"{tuple(y.shape)}, and so compares every output with every target. Give both one shape."
                )
