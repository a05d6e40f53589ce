"""Lazy training: a model's Taylor model (Chapter 4), its scaled version, and κ (Chapter 5)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import mha
from torch.nn.attention import SDPBackend, sdpa_kernel

from ntkbook._engine.finite.curvature import derivative_norms
from ntkbook._engine.first_order import custom_vjp
from ntkbook._engine.inputs import Data, as_batch, require_positive
from ntkbook._engine.model import checks, copying, state
from ntkbook._engine.model.calling import Output, as_arguments, call, cast_inputs, wrapper_arguments
from ntkbook._engine.model.graph import jvp, vjps
from ntkbook._engine.model.kinks import kinks


def linearize(model: nn.Module, *, output: Output = None) -> nn.Module:
    """Return f(x; w₀) + ∇f(x; w₀) · (w − w₀), Chapter 4's Taylor model at the present w₀, as a module.

    Its parameters are w: copies of the model's trainable parameters, in the same order. It is called as
    the model is, starts out equal to it, trains like any module, and its tangent kernel never changes. It
    holds a copy of the model in the mode it had, so neither one affects the other afterwards. No Jacobian
    is stored, and a training step costs about three of the model's own. `output` maps what the model
    returns to one tensor.

    Its first call raises a `ValueError` if the model is random or uses batch statistics, as with Dropout
    or BatchNorm before `model.eval()`.
    """
    with torch.inference_mode(False):
        return Linearized(model, output)


class Linearized(nn.Module):
    """What `linearize` returns.

    Attributes:
        weights: The parameters w.
        start: Holds w₀, and the model's frozen parameters and buffers, all as buffers.
    """

    def __init__(self, model: nn.Module, output: Output) -> None:
        super().__init__()
        # In a tuple, the copy is no submodule: optimisers do not see it, and train() leaves its mode alone.
        self._copy, self._output = (copying.twice_differentiable_copy(model),), (output,)
        self._unchecked: copying.Originals | None = copying.Originals(model.parameters())
        self.weights = nn.ParameterList(p.detach().clone() for p in state.trainable(model).values())
        if any(getattr(module, "scale_grad_by_freq", False) for module in model.modules()):
            raise state.ModelError(
                "With scale_grad_by_freq an embedding's gradient is not its derivative; switch it off."
            )
        self.start = nn.Module()
        for i, tensor in enumerate([*self._copy[0].parameters(), *self._copy[0].buffers()]):
            self.start.register_buffer(str(i), tensor.data)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        (model,), w, training = self._copy, list(self.weights), torch.is_grad_enabled()
        # The fused attention kernels have no second derivative.
        with state.exact_mode(model), sdpa_kernel(SDPBackend.MATH):
            parameters = list(model.parameters())
            # The buffers are the record of w₀, since to() and load_state_dict() act on them.
            tensors = [*parameters, *model.buffers()]
            for tensor, value in zip(tensors, self.start.buffers(), strict=False):
                tensor.data = value.clone()  # A model may write to it, as max_norm does.
            w0: list[Tensor] = [p for p in parameters if p.requires_grad]
            x = wrapper_arguments(model, args, kwargs)
            through_x = training and any(tensor.requires_grad for tensor in x.tensors)
            with torch.set_grad_enabled(through_x):
                steps = [now - start.detach() for now, start in zip(w, w0, strict=True)]  # w − w₀
            if self._unchecked is not None:
                checks.require_no_batch_statistics(model)
                with state.preserve_state(model):
                    self._unchecked.require_unused(checks.require_fixed(model, x, *self._output), x)
                self._unchecked = None
            f0 = call(model, x, *self._output)  # f(x; w₀)
            change = jvp(f0, w0, steps, graph=through_x)  # ∇f(x; w₀) · (w − w₀)
        if training and not through_x:  # The gradient by w is ∇f(x; w₀), which f0's graph holds.
            return custom_vjp(
                lambda: f0 + change, lambda v: vjps(f0, w0, v, torch.is_grad_enabled()), *w
            )
        return (f0 if through_x else f0.detach()) + change


class Scaled(nn.Module):
    """The model alpha * (f(x; w) − f(x; w₀)), of Chapter 5, whose output starts at zero.

    It is called as `model` is. Its tangent kernel is alpha² times that of `model`, so divide the step size by
    alpha² to keep the same clock. `Scaled(model, 1)` only removes the initial output. Rounding errors are
    scaled too: use float64 for a large alpha.

    Args:
        model: Any module, TorchScript apart. It is copied, and its present weights are w₀.
        alpha: The output scale.
        output: Maps what the model returns to one tensor.

    Attributes:
        model: The copy that trains.
        start: The copy that stays at w₀. Its weights are buffers, so no optimiser sees them.
    """

    def __init__(self, model: nn.Module, alpha: float, *, output: Output = None) -> None:
        super().__init__()
        require_positive(alpha, "alpha")
        self.model, self.start = copying.copy_model(model), copying.frozen_copy(model)
        self.alpha, self.output, self.training = float(alpha), output, model.training
        self._originals = copying.Originals(model.parameters())

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        x, fast = wrapper_arguments(self.model, args, kwargs), mha.get_fastpath_enabled()
        try:
            # Frozen attention would take a path of its own, which treats padding differently.
            mha.set_fastpath_enabled(False)
            with torch.random.fork_rng(state.gpus(x.tensors)):  # Both draw the same dropout masks.
                f0 = call(self.start, x, self.output)
            f = call(self.model, x, self.output)
        finally:
            mha.set_fastpath_enabled(fast)
        return self._originals.require_unused_once(self.alpha * (f - f0), x)

    def extra_repr(self) -> str:
        return f"alpha={self.alpha:.4g}"


def kappa(
    model: nn.Module,
    x: Data,
    y: Data,
    *,
    output: Output = None,
    starts: int = 4,
    max_rounds: int = 200,
    ignore_kinks: bool = False,
) -> float:
    """Return κ = ‖f − y‖ ‖D²f‖ / ‖J‖², Chapter 5's laziness criterion (Chizat, Oyallon and Bach, 2019).

    It estimates the relative change of the Jacobian J that fitting the data requires. Here f is the
    vector of all outputs on `x`, as a function of the trainable parameters, and both derivatives are in
    operator norm: ‖J‖ is the largest singular value, and ‖D²f‖ is the largest length, over unit vectors
    v, of the vector with entries vᵀ Hᵢ v, where Hᵢ is the Hessian of output i.

    Only products with J and with Hessians are formed, on a copy of the model. With one output in all,
    ‖D²f‖ is an eigenvalue. With more, the maximum over v can have several peaks; the search climbs
    from `starts` fixed points and keeps the highest, so it can fall short but never overshoots.

    Args:
        model: A module that is twice differentiable in its parameters, with no active dropout. BatchNorm
            in training mode is taken as it is, so κ is that of this one batch.
        x: Inputs, (n, ...), or a tuple or a mapping of them, as for `empirical_ntk`.
        y: Targets, shaped like the outputs.
        output: Maps what the model returns to one tensor.
        starts: Number of climbs.
        max_rounds: Most rounds in one climb, each of 5 to 16 products. A warning says if it is too few.
        ignore_kinks: Accept ReLU, max pooling and the like. Their Jacobian jumps at a kink, which no
            Hessian shows, so the result covers only the curvature between kinks and can be far too small.

    Raises:
        ValueError: Autograd's derivatives of the model disagree with finite differences.
    """
    require_positive(starts, "starts")
    require_positive(max_rounds, "max_rounds")
    # The fused attention kernels have no second derivative.
    with state.exact_mode(model), sdpa_kernel(SDPBackend.MATH), state.preserve_state(model):
        originals = copying.Originals(state.trainable(model).values())
        model = copying.twice_differentiable_copy(model)
        if any(w.dtype.itemsize < 4 for w in state.trainable(model).values()):
            model.float()  # Half precision underflows in a Hessian.
        x = cast_inputs(as_arguments(x, "x").detach(), model)
        kink = next(kinks(model, x, output), None)
        f, w = checks.require_fixed(model, x, output), list(state.trainable(model).values())
        originals.require_unused(f)
        if kink and not ignore_kinks:
            raise state.ModelError(
                f"The model has kinks ({kink}), where its Jacobian jumps and no Hessian exists. Use a "
                "smooth activation, or compare empirical_ntk before and after training; "
                "ignore_kinks=True gives the curvature between the kinks alone."
            )
        y = as_batch(y, "y", dtype=torch.float64, device=f.device, shape=f.shape)
        residual_norm = (f.detach() - y).norm().item()
        jacobian_squared, curvature, peak = derivative_norms(f.flatten(), w, starts, max_rounds)
        if not (output is None and state.is_plain(model)):
            if kink:  # Only the short steps that float64 allows stay between kinks.
                x = cast_inputs(x, model.double())
            for direction in (None, peak):
                checks.require_true_derivatives(model, x, output, direction)
    if jacobian_squared == 0:
        raise state.ModelError(
            "The Jacobian is zero at these weights and inputs, so κ is undefined."
        )
    return residual_norm * curvature / jacobian_squared
