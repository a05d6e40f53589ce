"""The function that `train` minimises, on a copy of the model, with the checks that it trains that copy."""

from collections.abc import Callable, Collection, Mapping
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ntkbook._engine.inputs import Data, as_batch, gathered
from ntkbook._engine.losses import Loss, require_pairing
from ntkbook._engine.model import calling
from ntkbook._engine.model.copying import Originals, copy_model
from ntkbook._engine.model.graph import leaves_of, vjp
from ntkbook._engine.model.state import ModelError, gpus, is_plain, preserve_state, trainable

IN_TRAINING: ContextVar[Collection[int]] = ContextVar("in_training", default=())
"""While an objective is evaluated, the `id` of each weight that it is going to be differentiated by."""


class Objective:
    """The loss and the penalty of a copy of the model, as a function of the samples drawn.

    Attributes:
        sources: The tensors that a backward pass may give a gradient, or None for any.
    """

    def __init__(
        self,
        model: nn.Module,
        x: Data,
        y: Data,
        output: calling.Output,
        loss: Loss,
        penalty: Callable[[Any], Tensor] | None,
    ) -> None:
        self.model, self.output, self.loss, self.penalty = copy_model(model), output, loss, penalty
        self.weights = {id(weight): weight for weight in trainable(self.model).values()}
        self.originals, self.plain = Originals(model.parameters()), is_plain(model)
        self.stateless, self.first = self.plain and not list(model.buffers()), True
        self.sources: list[Tensor] | None = None
        self.x = calling.cast_inputs(calling.as_arguments(x, "x").detach(), self.model)
        weight = calling.weight_like(self.model)
        targets = as_batch(y, "y", device=weight.device)
        dtype = weight.dtype if targets.is_floating_point() else torch.long
        self.y, self.paired = as_batch(targets, "y", dtype=dtype).clone(), False
        if len(self.x) != len(self.y):
            raise ValueError(f"x has {len(self.x)} samples and y has {len(self.y)}.")

    def __call__(self, samples: Tensor | None) -> Tensor:
        torch.clear_autocast_cache()  # It would go on serving the weights of the first step.
        x = self.x if samples is None else self.x[samples]
        token = IN_TRAINING.set(self.weights)
        try:
            if self.output is None:  # A loss of the user's own may take whatever the model returns.
                outputs = calling.run(self.model, x)
            else:
                outputs = calling.call(self.model, x, self.output)
            value = self._loss(outputs, slice(None) if samples is None else samples)
            extra = None if self.penalty is None else self.penalty(self.model)
        finally:
            IN_TRAINING.reset(token)
        # Other samples may take other branches.
        if self.first or (samples is not None and not self.plain):
            self.originals.require_unused(value)
        if self.first and extra is not None:
            self._check_penalty(torch.as_tensor(extra))
        self.first = False
        return value if extra is None else value + extra

    def _loss(self, outputs: Any, samples: slice | Tensor) -> Tensor:
        if self.first and not self.y.is_floating_point():
            try:
                value = self._paired_loss(outputs, self.y[samples])
                if isinstance(outputs, Tensor):  # Some losses object only in the backward pass.
                    torch.autograd.grad(value, outputs, retain_graph=True, allow_unused=True)
                return value
            except RuntimeError:  # Cross-entropy wants int64, and its binary form wants floats.
                self.y = self.y.to(calling.weight_like(self.model).dtype)
        return self._paired_loss(outputs, self.y[samples])

    def _paired_loss(self, outputs: Any, y: Tensor) -> Tensor:
        def gradient(f: Tensor, y: Tensor) -> Tensor:
            value = self.loss(f.requires_grad_().clone(), y)
            return vjp(value, [f], torch.ones_like(value)).to(f)

        if not self.paired and isinstance(outputs, Tensor):
            require_pairing(gradient, outputs, y)
            self.paired = bool((y != y[0]).any())  # Equal targets cannot show a broadcast.
        return self.loss(outputs, y)

    def _check_penalty(self, penalty: Tensor) -> None:
        leaves = leaves_of(penalty)
        if leaves.isdisjoint(self.weights) and (leaves or penalty.any()):
            raise ModelError(
                "The penalty has no gradient with respect to the weights in training, so it would do "
                "nothing; compute it from its argument, with no item() or detach()."
            )
        if self.originals.reach(penalty):  # As in a pull towards the starting point.
            self.sources = list(self.weights.values())

    def draw(self, size: int) -> Tensor:
        """Return `size` different samples, at a cost that does not grow with a large data set."""
        if len(self.y) <= max(5000, 8 * size):
            return torch.randperm(len(self.y))[:size]
        generator = np.random.default_rng(int(torch.randint(2**62, ())))
        return torch.from_numpy(generator.choice(len(self.y), size, replace=False))

    def measure(self, record: Mapping[str, Callable[[Any], Data]]) -> dict[str, Tensor]:
        """Return a copy of each measurement, and undo what taking them did to the model."""
        rewind = torch.random.fork_rng(gpus(self.weights.values()))
        with rewind if self.stateless else preserve_state(self.model):
            return {name: _measured(how, self.model, name) for name, how in record.items()}


def _measured(measure: Callable[[Any], Data], model: nn.Module, name: str) -> Tensor:
    try:
        with torch.no_grad():
            value = measure(model)
    except (RuntimeError, calling.CallError) as error:
        if "does not require grad" not in str(error):  # Autograd has no class for this error.
            raise
        value = measure(model)
    tensor = gathered(value, f"The record {name!r}").detach().clone()
    # Python's floats, and lists of them, keep their digits.
    return tensor.double() if tensor.is_floating_point() and not hasattr(value, "dtype") else tensor
