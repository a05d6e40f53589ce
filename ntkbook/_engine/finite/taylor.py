"""Products with a model's Jacobian J, for its Taylor model."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor


def vjps(output: Tensor, start: list[Tensor], v: Tensor | None = None) -> Sequence[Tensor]:
    """Return Jᵀv, weight by weight, for the Jacobian of `output` by `start`. It has a graph in grad mode."""
    graph = torch.is_grad_enabled()
    return torch.autograd.grad(output, start, v, True, graph, materialize_grads=True)


def jvp(output: Tensor, start: list[Tensor], steps: list[Tensor], *, graph: bool) -> Tensor:
    """Return J @ steps. Jᵀv is linear in v, so a second backward pass, with respect to v, multiplies by J."""

    def dots(gradients: Sequence[Tensor]) -> Tensor:
        pairs = zip(gradients, steps, strict=True)
        return torch.stack([g.to_dense().flatten().vdot(s.flatten()).real for g, s in pairs])

    v = torch.arange(output.numel()).to(output).cos().view(output.shape).requires_grad_()
    # A RuntimeError is autograd's way to say that some backward pass cannot be differentiated.
    with suppress(RuntimeError):
        products = vjps(output, start, v)
        live = [(g, s) for g, s in zip(products, steps, strict=True) if g.grad_fn]
        (change,) = torch.autograd.grad([g for g, _ in live], v, [s for _, s in live], True, graph)
        # Such a pass may also drop terms in silence: is v·(J s) = (Jᵀv)·s?
        terms = torch.cat([(v * change).flatten(), -dots(products)]).detach()
        if not terms.sum().abs() > torch.finfo(output.dtype).eps ** 0.5 * terms.abs().sum():
            return change
    entries = output.flatten().unbind()
    with torch.set_grad_enabled(graph):  # Take the rows of J, at one backward pass for each.
        return torch.stack([dots(vjps(f, start)).sum() for f in entries]).to(output).view_as(output)
