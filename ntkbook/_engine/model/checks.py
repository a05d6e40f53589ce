"""Refuse a model whose output is no fixed function of its weights, or whose derivatives would mislead."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from ntkbook._engine import inputs
from ntkbook._engine.model.calling import Batch, Output, call
from ntkbook._engine.model.graph import graph_of, vjp
from ntkbook._engine.model.state import ModelError, gpus, preserve_state, trainable
from ntkbook._engine.torch_private import BatchNorm, Node, is_reentrant_checkpoint


def require_finite(values: Tensor, what: str) -> None:
    """Refuse NaN and infinity."""
    advice = "NaN or infinity on these inputs; check the weights and the scale of the data."
    inputs.require_finite(values, f"{what} {advice}", ModelError)


def require_no_batch_statistics(model: nn.Module) -> None:
    """Refuse BatchNorm that uses the statistics of the batch."""
    for layer in model.modules():
        if isinstance(layer, BatchNorm) and (layer.training or layer.running_mean is None):
            raise ModelError(
                "BatchNorm is using the statistics of the batch, so the output for one sample depends on "
                "the others; call model.eval() first, and leave track_running_stats on."
            )


def require_fixed(model: nn.Module, batch: Batch, output: Output) -> Tensor:
    """Return the output on a batch, unless it is random, changes as the model runs, or hides its gradients."""
    generators = [torch.cuda.default_generators[i] for i in gpus(batch.tensors)]
    generators.append(torch.default_generator)
    states = [generator.get_state() for generator in generators]
    first = call(model, batch, output).detach().clone()
    # A draw need not show in a few outputs, so in training mode the draw alone is enough.
    drew = not all(map(torch.equal, states, (generator.get_state() for generator in generators)))
    drew &= any(module.training for module in model.modules())
    values = call(model, batch, output)
    require_finite(values, "The model's output has")
    rounding = min(1e-4, 16 * torch.finfo(first.dtype).eps) * first.norm()
    if drew or first.shape != values.shape or torch.dist(first, values.detach()) > rounding:
        raise ModelError(
            "The model's output is random or changes from one call to the next, as with Dropout or "
            "spectral_norm in training mode; call model.eval() first, and switch off any noise that remains."
        )
    if not values.requires_grad:
        raise ModelError(
            "The model's output has no gradient with respect to its trainable parameters; "
            "remove detach() or torch.no_grad() from its forward pass."
        )
    require_whole_graph(graph_of(values))
    return values


def require_whole_graph(graph: Iterable[Node]) -> None:
    """Refuse a graph in which some operations do not show."""
    if any(map(is_reentrant_checkpoint, graph)):
        raise ModelError(
            "The model uses a reentrant checkpoint, which hides the weights inside it from "
            "torch.autograd.grad; pass use_reentrant=False to checkpoint()."
        )


def require_true_derivatives(
    model: nn.Module, batch: Batch, output: Output, direction: Tensor | None = None
) -> None:
    """Refuse a model whose first or second derivative by autograd is not that of finite differences.

    The weights are moved along `direction`, or a fixed random one, so pass a copy of the model.
    """
    weights, generator = list(trainable(model).values()), torch.Generator().manual_seed(0)
    start = parameters_to_vector(weights).detach()
    if direction is None:
        direction = torch.randn(start.shape, generator=generator)
    typical = start.float().square().mean().sqrt().item() or 1  # No weight moves further than this.
    move = (typical / direction.abs().max() * direction).to(start)

    def moved(step: float) -> tuple[Tensor, Tensor]:
        with preserve_state(model):
            vector_to_parameters(start + step * move, weights)
            values = call(model, batch, output).flatten()
            outputs = values.detach().to(torch.float64, copy=True)
            return outputs, vjp(values, weights, mixture.detach())

    values = call(model, batch, output).flatten()
    mixture = torch.randn(values.shape, generator=generator).to(start.device, torch.float64)
    gradient = vjp(values, weights, mixture.requires_grad_(), graph=True)
    # Those of the outputs and of the gradient, along the move.
    claimed = vjp(gradient, [mixture], move.double()), vjp(gradient, weights, move.double())
    require_finite(torch.cat(claimed), "The model's first or second derivative has")
    eps = max(torch.finfo(t.dtype).eps for t in (values, start))
    # A long step feels third derivatives and kinks, and a short one rounding. One that agrees is enough.
    longest = 4 * eps ** (1 / 3)
    for step in (longest / 4**i for i in range(7)):
        pairs = zip(claimed, moved(step), moved(-step), strict=True)
        if all(
            torch.dist(a, (up - down) / (2 * step))
            <= 4e-3 * a.norm() + 8 * eps / longest * up.norm()
            for a, up, down in pairs
        ):
            return
    raise ModelError(
        "Autograd's first or second derivative of this model disagrees with finite differences. That happens "
        "with detach(), a custom or once_differentiable backward pass, weight_norm, and an embedding whose "
        "padding_idx row reaches the output; write that part in ordinary operations."
    )
