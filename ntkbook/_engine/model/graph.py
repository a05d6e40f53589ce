"""Read autograd's record of a forward pass, and multiply by the Jacobian J that it holds."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from ntkbook._engine.torch_private import Node, leaf_of, results_of


def graph_of(output: Tensor) -> dict[Node, tuple[tuple[Node, int], ...]]:
    """Return each node that leads to `output`, after all those that lead to it, with its inputs.

    An input is the node that made it, or None for a constant, and its position among that node's results.
    """
    graph: dict[Node, tuple] = {}
    waiting = [output.grad_fn] if output.grad_fn else []
    while waiting:
        inputs = waiting[-1].next_functions
        missing = [source for source, _ in inputs if source and source not in graph]
        waiting += missing
        if not missing:
            graph[waiting.pop()] = inputs
    return graph


def leaves_of(output: Tensor) -> set[int]:
    """Return the `id` of each tensor whose `grad` a backward pass from `output` would fill."""
    return {id(leaf_of(node)) for node, inputs in graph_of(output).items() if not inputs}


def shape_of(node: Node, position: int = 0) -> tuple[int, ...]:
    """Return the shape of one of a node's results."""
    return tuple(results_of(node)[position].shape)


def vjps(output: Tensor, sources: list[Tensor], v: Tensor | None, graph: bool) -> Sequence[Tensor]:
    """Return Jᵀv, source by source, for the Jacobian of `output`. With `graph` it can be differentiated."""
    if not output.requires_grad:  # The derivative of a linear model is a constant.
        return [torch.zeros_like(source) for source in sources]
    return torch.autograd.grad(output, sources, v, True, graph, materialize_grads=True)


def vjp(vector: Tensor, sources: list[Tensor], v: Tensor, *, graph: bool = False) -> Tensor:
    """Return Jᵀv as one vector, in float64."""
    parts = vjps(vector.double(), sources, v, graph)
    return torch.cat([part.to_dense().flatten() for part in parts]).double()


def jvp(output: Tensor, start: list[Tensor], steps: list[Tensor], *, graph: bool) -> Tensor:
    """Return J @ steps. Jᵀv is linear in v, so a second backward pass, with respect to v, multiplies by J."""

    def dots(gradients: Sequence[Tensor]) -> Tensor:
        pairs = zip(gradients, steps, strict=True)
        return torch.stack([g.to_dense().flatten().vdot(s.flatten()).real for g, s in pairs])

    v = torch.arange(output.numel()).to(output).cos().view(output.shape).requires_grad_()
    # A RuntimeError is autograd's way to say that some backward pass cannot be differentiated.
    with suppress(RuntimeError):
        products = vjps(output, start, v, True)
        live = [(g, s) for g, s in zip(products, steps, strict=True) if g.grad_fn]
        (change,) = torch.autograd.grad([g for g, _ in live], v, [s for _, s in live], True, graph)
        # Such a pass may also drop terms in silence: is v·(J s) = (Jᵀv)·s?
        terms = torch.cat([(v * change).flatten(), -dots(products)]).detach()
        if not terms.sum().abs() > torch.finfo(output.dtype).eps ** 0.5 * terms.abs().sum():
            return change
    rows = (vjps(f, start, None, graph) for f in output.flatten())  # A backward pass for each.
    return torch.stack([dots(row).sum() for row in rows]).to(output).view_as(output)
