"""Gradient descent, w ← w − η ∇L(w) (Chapter 1), with a record of whatever the caller asks for."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ntkbook._engine.inputs import Data, as_count, as_shape, require_positive
from ntkbook._engine.losses import Matched
from ntkbook._engine.model.calling import Output, require_tensor
from ntkbook._engine.model.objective import Objective
from ntkbook._engine.progress import progress


@dataclass(frozen=True)
class Run:
    """What `train` returns. `run["name"]` is short for `run.records["name"]`.

    Attributes:
        model: The trained copy.
        loss: The objective after 0, 1, ..., `steps` updates, on that step's batch.
        steps: The steps at which records were taken.
        records: Each recorded quantity, stacked along a first axis that matches `steps`.
    """

    model: nn.Module
    loss: Tensor
    steps: Tensor
    records: dict[str, Tensor]

    def __getitem__(self, name: str) -> Tensor:
        return self.records[name]


def squared_loss(output: Tensor, y: Tensor) -> Tensor:
    """Return ½ Σ‖output − y‖², the book's loss. Targets of shape (n,) match outputs of shape (n, 1)."""
    return 0.5 * (require_tensor(output) - as_shape(y, "y", output.shape)).square().sum()


def train(
    model: nn.Module,
    x: Data,
    y: Data,
    *,
    steps: int,
    step_size: float,
    output: Output = None,
    loss: Callable[[Tensor, Tensor], Tensor] = squared_loss,
    penalty: Callable[[Any], Tensor] | None = None,
    optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.SGD,
    batch_size: int | None = None,
    record: Mapping[str, Callable[[Any], Data]] | None = None,
    record_at: Iterable[int] | None = None,
) -> Run:
    """Train a copy of `model`, by full-batch gradient descent unless told otherwise.

    The copy keeps the model's mode, so call `model.eval()` first to switch off dropout and batch statistics.

    Args:
        model: Any module. It is left as it was; the result is `run.model`.
        x: Inputs, (n, ...), or a tuple or a mapping of them, as for `empirical_ntk`.
        y: Targets, (n, ...). Integers and booleans become int64, or floats if the loss cannot take that.
        steps: Number of updates.
        step_size: The learning rate. Time in `GradientFlow` is `step_size * steps`.
        output: Maps what the model returns to the tensor that the loss is given.
        loss: Maps (outputs, targets) to one number. It must not broadcast (n, 1) against (n,).
        penalty: Maps the model to a number that is added to the loss.
        optimizer: Called as `optimizer(parameters, lr=step_size)`, for instance `torch.optim.Adam`.
        batch_size: Draw this many samples for each step, from torch's global generator.
        record: Named functions of the model, such as `{"outputs": lambda net: net(x_test)}`. They run
            without gradients, or again with them if they try to take one. What a call of the model
            changes, such as BatchNorm's statistics, is undone.
        record_at: The steps, from 0 to `steps`, at which to call them. The default is every step.

    Raises:
        FloatingPointError: The loss became infinite or NaN.
    """
    steps = as_count(steps, "steps", or_zero=True)
    require_positive(step_size, "step_size")
    size = None if batch_size is None else as_count(batch_size, "batch_size")
    marks = set(range(steps + 1) if record_at is None else map(int, record_at))
    if not marks or min(marks) < 0 or max(marks) > steps:
        raise ValueError(f"record_at must hold one or more steps from 0 to {steps}.")
    loss = loss if loss is squared_loss else Matched()(loss)
    losses, records = [], []
    with torch.inference_mode(False), torch.enable_grad():
        objective = Objective(model, x, y, output, loss, penalty)
        descent: Any = optimizer(list(objective.weights.values()), lr=step_size)
        # LBFGS evaluates the objective several times in one step, and so requires a closure.
        closure = inspect.signature(descent.step).parameters.get("closure")
        searches = closure is not None and closure.default is closure.empty

        def differentiate(value: Tensor) -> Tensor:
            descent.zero_grad()
            value.backward(inputs=objective.sources)
            return value

        for step in progress(range(steps + 1), "Training"):
            if record and step in marks:
                records.append(objective.measure(record))
            samples = None if size is None else objective.draw(size)
            value = objective(samples)  # L(w)
            losses.append(value.item())
            if not math.isfinite(losses[-1]):
                raise FloatingPointError(
                    f"The loss is {losses[-1]} at step {step}; lower step_size from {step_size:g}."
                )
            if step < steps and searches:
                descent.step(lambda samples=samples: differentiate(objective(samples)))
            elif step < steps:
                differentiate(value)  # ∇L(w)
                descent.step()  # w ← w − η ∇L(w)
        descent.zero_grad()
        stacked = {name: torch.stack([row[name] for row in records]) for name in record or {}}
        curve = torch.tensor(losses, dtype=torch.float64)
        return Run(objective.model, curve, torch.tensor(sorted(marks)), stacked)
