"""Give a function a gradient that was worked out on paper."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor

Vjp: TypeAlias = Callable[..., Sequence[Tensor | None]]
"""Maps the gradients of a function's results to those of its inputs."""


def custom_vjp(forward: Callable[[], Any], vjp: Vjp, *inputs: Tensor) -> Any:
    """Return `forward()`, which runs without a graph, as a function of `inputs`. Not for `torch.func`."""
    return _Custom.apply(forward, vjp, *inputs)


def recomputed(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Return `function(*inputs)`, keeping only the inputs for the gradient, which runs the function again."""
    again = partial(torch.autograd.functional.vjp, function, inputs)
    return custom_vjp(lambda: function(*inputs), lambda grad: again(grad)[1], *inputs)


def first_order(forward: Callable[..., Tensor], vjp: Vjp, *inputs: Tensor) -> Tensor:
    """Return `forward(*inputs)`, and refuse its second derivatives, which `once_differentiable` may call zero.

    Both functions run without a graph, on plain tensors, even in `torch.func`.
    """
    return _Value.apply(forward, vjp, *inputs)


class _Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Callable[[], Any], vjp: Vjp, *inputs: Tensor) -> Any:
        ctx.rule = vjp
        return forward()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.rule(*grads)


class _Value(torch.autograd.Function):
    @staticmethod
    def forward(*inputs: Any) -> Tensor:  # PyTorch binds each named argument anew on every call.
        return inputs[0](*inputs[2:])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.rule = inputs[1]
        ctx.save_for_backward(*inputs[2:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        """The gradient is such a function in its turn, of the same inputs, and its own gradient is an error."""
        inputs = grads[0], *ctx.saved_tensors
        return None, None, *_Value.apply(lambda grad, *_: tuple(ctx.rule(grad)), _refuse, *inputs)

    @staticmethod
    def vmap(info: Any, dims: Any, forward: Any, vjp: Vjp, grad: Tensor, *inputs: Tensor) -> Any:
        """Serve `torch.func.jacrev`, one row of the Jacobian at a time."""
        rows = [_Value.apply(forward, vjp, row, *inputs) for row in grad.unbind(dims[2])]
        return tuple(None if g[0] is None else torch.stack(g) for g in zip(*rows, strict=True)), 0


def _refuse(grad: Tensor) -> NoReturn:
    raise NotImplementedError(
        "ntkbook's kernels have first derivatives only; take finite differences of the gradient."
    )
