"""Give a function a gradient that was worked out on paper."""

from collections.abc import Callable, Sequence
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

    @torch.enable_grad()
    def vjp(grad: Tensor) -> Sequence[Tensor]:
        leaves = [value.detach().requires_grad_() for value in inputs]
        return torch.autograd.grad(function(*leaves), leaves, grad)

    return custom_vjp(lambda: function(*inputs), vjp, *inputs)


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
    def forward(forward: Callable[..., Tensor], vjp: Vjp, *inputs: Tensor) -> Tensor:
        return forward(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.rule = inputs[1]
        ctx.save_for_backward(*inputs[2:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_Gradient.apply(ctx.rule, grad, *ctx.saved_tensors)


class _Gradient(torch.autograd.Function):
    @staticmethod
    def forward(vjp: Vjp, grad: Tensor, *inputs: Tensor) -> Any:
        return tuple(vjp(grad))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise NotImplementedError(
            "ntkbook's kernels have first derivatives only; take finite differences of the gradient."
        )

    @staticmethod
    def vmap(info: Any, dims: Any, vjp: Vjp, grad: Tensor, *inputs: Tensor) -> Any:
        """Serve `torch.func.jacrev`, one row of the Jacobian at a time."""
        rows = [_Gradient.apply(vjp, row, *inputs) for row in grad.unbind(dims[1])]
        grads = tuple(None if g[0] is None else torch.stack(g) for g in zip(*rows, strict=True))
        return grads, 0
