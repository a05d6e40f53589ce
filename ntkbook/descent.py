"""Gradient descent under a fixed kernel, one real step at a time (Chapter 6)."""

from collections.abc import Callable

import torch
from torch import Tensor

from ntkbook._engine import gram, inputs
from ntkbook._engine.inputs import Data, Setting
from ntkbook._engine.losses import Matched, require_pairing
from ntkbook._engine.progress import progress
from ntkbook.training import squared_loss


def kernel_descent(
    k_train: Data,
    y_train: Data,
    k_test_train: Data,
    *,
    steps: int,
    step_size: Setting,
    loss: Callable[[Tensor, Tensor], Tensor] = squared_loss,
    momentum: Setting = 0.0,
    f0_train: Data | None = None,
    f0_test: Data | None = None,
) -> Tensor:
    """Return the test outputs after 0, 1, ..., `steps` steps of gradient descent: (steps + 1, n_test, ...).

    The outputs are f₀ + Σᵢ cᵢ k(x, xᵢ). A step sets v ← momentum v + ∂loss/∂f, then c ← c − step_size v, which
    is what `torch.optim.SGD` does to a linearised model. Unlike `GradientFlow`, this holds for large steps
    and for any loss. The result is float64, and passes gradients to the kernels, the targets, `step_size`
    and `momentum`.

    Args:
        k_train: Kernel between the training points, (n, n), or blocks of shape (n, n, outputs, outputs).
        y_train: Targets, (n, ...). For any loss but the default, a vector of integers from 0 up holds class
            labels, and there is one output for each class unless blocks or `f0_train` say otherwise.
        k_test_train: Kernel between test and training points, (n_test, n), or its blocks. Pass `k_train`
            again to follow the training points.
        steps: Number of updates.
        step_size: The learning rate.
        loss: Maps (outputs, targets) to one number, as in `train`.
        momentum: That of `torch.optim.SGD`.
        f0_train: The model's initial outputs on the training points. The default is zero.
        f0_test: Those on the test points. Give it exactly when `f0_train` is given.

    Raises:
        FloatingPointError: The outputs became infinite or NaN.
    """
    steps = inputs.as_count(steps, "steps", or_zero=True)
    step_size = inputs.as_setting(step_size, "step_size")
    momentum = inputs.as_setting(momentum, "momentum", or_zero=True)
    if (f0_train is None) != (f0_test is None):
        raise ValueError(gram.BOTH_STARTS)
    kernel = gram.as_train_kernel(k_train).double()
    cross = gram.as_cross_kernel(k_test_train, "k_test_train", kernel)
    y = inputs.as_batch(y_train, "y_train", device=kernel.device, keep_graph=True)
    y = y.double() if y.is_floating_point() or loss is squared_loss else y.long()
    if len(y) != len(kernel):
        raise ValueError(f"y_train has {len(y)} samples and k_train has {len(kernel)}.")
    loss = loss if loss is squared_loss else Matched()(loss)
    if f0_train is None:
        shape = _output_shape(kernel, y, loss)
        f0_train, f0_test = (k.new_zeros(len(k), *shape) for k in (kernel, cross))
    start = inputs.as_batch(f0_train, "f0_train").to(kernel)
    gram.require_match(start, "The outputs' shape", kernel)
    path = [inputs.as_tensor(f0_test, "f0_test", shape=(len(cross), *start.shape[1:])).to(kernel)]
    inputs.require_memory((2, steps + 1, *path[0].shape), y.device, "The outputs at every step")

    kernel, cross = gram.as_matrix(kernel), gram.as_matrix(cross)
    gradient = torch.func.grad(loss)
    if loss is squared_loss:  # Its gradient is the residual, several times sooner than by autograd.
        gradient, y = torch.sub, inputs.as_shape(y, "y_train", start.shape)
    require_pairing(gradient, start, y)
    coefficients = velocity = start.new_zeros(len(kernel), start.numel() // len(kernel))
    for step in progress(range(1, steps + 1), "Descent"):
        outputs = start + (kernel @ coefficients).view(start.shape)
        velocity = momentum * velocity + gradient(outputs, y).reshape(velocity.shape)
        coefficients = coefficients - step_size * velocity
        path.append(path[0] + (cross @ coefficients).view(path[0].shape))
        diverged = f"The outputs are not finite at step {step}; lower step_size."
        inputs.require_finite(path[-1], diverged, FloatingPointError)
    return torch.stack(path)


def _output_shape(kernel: Tensor, y: Tensor, loss: Callable) -> tuple[int, ...]:
    if y.is_floating_point() or y.ndim > 1 or y.min() < 0:
        return y.shape[1:]
    classes = kernel.shape[2] if kernel.ndim == 4 else max(2, int(y.max()) + 1)
    # A loss for values would broadcast against one column or a square, so the trial has neither shape.
    columns = max(2, classes)
    labels = torch.cat([y, y]) if len(y) == columns else y
    try:
        loss(kernel.new_zeros(len(labels), columns), labels)
    except (RuntimeError, ValueError) as error:
        raise ValueError(
            f"y_train holds integers, which count as the labels of {classes} classes, and the loss fails on "
            f"float64 outputs for those ({error}). If they are values to fit, pass them as floats."
        ) from error
    return (classes,)
