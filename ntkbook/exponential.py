"""The exponential neuron, which leaves a loss without bad local minima, and its loss (Chapters 16 and 17)."""

from numbers import Integral

import torch
from torch import Tensor, nn

from ntkbook._engine.inputs import Data, as_batch, as_shape, require_positive
from ntkbook._engine.model.calling import Batch, Output, call, weight_like, wrapper_arguments
from ntkbook._engine.model.copying import Originals, copy_model
from ntkbook._engine.model.state import is_hooked
from ntkbook._engine.torch_private import all_true
from ntkbook.layers import Dense


def polynomial_hinge_loss(output: Tensor, y: Data, *, power: float = 3) -> Tensor:
    """Return Σ max(0, 1 − y · output)^power, which is zero once every margin is at least 1.

    Args:
        output: A model's outputs, (n,) or (n, outputs).
        y: Labels, each −1 or +1, one for each entry of `output`. Shape (n,) matches (n, 1).
        power: At least 1, which is the ordinary hinge. The loss has two continuous derivatives above 2.
    """
    if not 1 <= power < torch.inf:
        raise ValueError(f"power must be finite and at least 1, not {power}.")
    if not (isinstance(output, Tensor) and output.is_floating_point()):
        output = as_batch(output, "output", dtype=torch.float64)
    labels = as_batch(y, "y", dtype=output.dtype, device=output.device)
    strays = labels[labels.abs() != 1]
    if len(strays):
        raise ValueError(
            f"y holds the label {strays[0].item():g}, and each must be −1 or +1; "
            "for labels 0 and 1, pass 2.0 * y - 1."
        )
    return (1 - as_shape(labels, "y", output.shape) * output).relu().pow(power).sum()


class ExponentialSkip(nn.Module):
    """A copy of `model` with one exponential neuron added to each output: f(x) + a exp(v · x + b).

    The neuron starts switched off, with a, v and b zero, so the outputs start as those of `model`. Train
    with `train(..., penalty=lambda net: net.penalty())`. A small `a` does not show that the neuron is off
    again afterwards, since `b` may have grown: look at `neuron(x)`.

    Args:
        model: Any module that maps a batch to a tensor with one row per sample. The neuron is added after
            its last layer, so that should give scores, not probabilities. It is left as it was.
        in_features: The number of entries in one input. The neuron sees each input flattened.
        out_features: The number of entries in one output.
        strength: The weight λ of the penalty.
        output: Maps what the model returns to one tensor.

    Attributes:
        model: The network without the neuron.
        a: Output weights, (out_features,).
        v: Input weights, (out_features, in_features).
        b: Biases, (out_features,).

    Raises:
        FloatingPointError: In a call, if the exponential overflows.
    """

    def __init__(
        self,
        model: nn.Module,
        in_features: int,
        out_features: int = 1,
        *,
        strength: float = 1.0,
        output: Output = None,
    ) -> None:
        super().__init__()
        for name, size in (("in_features", in_features), ("out_features", out_features)):
            if not isinstance(size, Integral):
                raise TypeError(f"{name} counts the entries of one sample, and cannot be {size!r}.")
            require_positive(size, name)
        require_positive(strength, "strength")
        self.model, self.strength, self.training = copy_model(model), strength, model.training
        self.output, self._originals = output, Originals(model.parameters())
        self.a = _zeros(model, out_features)
        self.v = _zeros(model, out_features, in_features)
        self.b = _zeros(model, out_features)

    def neuron(self, x: Data) -> Tensor:
        """Return what the neurons add to the outputs, a exp(v · x + b), as (n, out_features)."""
        x = _as_input(self, x)
        if x.ndim == 0 or x.shape[1:].numel() != self.v.shape[1]:
            raise ValueError(
                f"x has shape {tuple(x.shape)}; it needs one row per sample, "
                f"each of in_features={self.v.shape[1]} entries."
            )
        rows = x.reshape(len(x), self.v.shape[1]).to(self.v.dtype)
        return _finite(self.a * torch.exp(rows @ self.v.mT + self.b))

    def forward(self, x: Data) -> Tensor:
        x = _as_input(self, x)
        added = self.neuron(x)
        output = call(self.model, Batch({0: x}), self.output)
        # One sample may have lost its axis to a squeeze. More must come first, or rows would be mixed up.
        if output.numel() != added.numel() or (len(x) > 1 and len(output) != len(x)):
            raise ValueError(
                f"The model returns shape {tuple(output.shape)} for {len(x)} samples, "
                f"where one row per sample is needed, each of out_features={len(self.a)} entries."
            )
        self._originals.require_unused_once(output, Batch({0: x}))
        return output + added.reshape(output.shape)

    def penalty(self) -> Tensor:
        """Return λ ‖a‖² / 2."""
        return self.strength / 2 * self.a.square().sum()


class ExponentialLayers(nn.Module):
    """A copy of a fully connected network with one exponential unit added to each hidden layer.

    There is no skip connection. A new unit reads the whole layer below it and feeds the whole layer above,
    the new units of those layers included. All new weights start at zero, so the outputs start as those of
    `model`. Train with `train(..., penalty=lambda net: net.penalty())`. Small weights do not show that
    the units are off again afterwards, since their biases may have grown: compare `net(x)` with
    `net.model(x)`.

    Args:
        model: An `nn.Sequential` of two or more `Dense` or `nn.Linear` layers that ends in one of them,
            with only layers that have no parameters, such as activations, besides. It is left as it was.
        strength: The weight λ of the penalty.

    Attributes:
        model: The network without the new units.
        a: For each hidden layer, the weights that leave its new unit: to the ordinary units of the next
            layer and then, unless that is the output, to its new unit.
        v: For each hidden layer, the weights from the ordinary units below to its new unit.
        b: The new units' biases, (hidden layers,).

    Raises:
        FloatingPointError: In a call, if an exponential overflows.
    """

    def __init__(self, model: nn.Sequential, *, strength: float = 1.0) -> None:
        super().__init__()
        require_positive(strength, "strength")
        layers = _affine_layers(model)
        self.model, self.strength, self.training = copy_model(model), strength, model.training
        self._originals = Originals(model.parameters())
        fan_outs = [layer.out_features + 1 for layer in layers[1:-1]] + [layers[-1].out_features]
        self.a = nn.ParameterList(_zeros(model, size) for size in fan_outs)
        self.v = nn.ParameterList(_zeros(model, layer.in_features) for layer in layers[:-1])
        self.b = _zeros(model, len(fan_outs))

    def forward(self, x: Data) -> Tensor:
        x = _as_input(self, x)
        hidden, sent, level = x.clone(), None, 0
        for layer in self.model:
            below, hidden = hidden, layer(hidden)
            if not isinstance(layer, Dense | nn.Linear):
                continue
            if sent is not None:
                if sent.shape[:-1] != hidden.shape[:-1]:
                    raise ValueError(
                        f"A layer of the model changes the leading axes from {tuple(sent.shape[:-1])} to "
                        f"{tuple(hidden.shape[:-1])}; flatten before the first fully connected layer."
                    )
                hidden = hidden + sent[..., : layer.out_features]
            if level < len(self.b):
                exponent = below.to(hidden.dtype) @ self.v[level] + self.b[level]
                if sent is not None:
                    exponent = exponent + sent[..., -1]
                # Checked layer by layer, because a later tanh would hide an infinity.
                sent = _finite(self.a[level] * torch.exp(exponent)[..., None])
            level += 1
        return self._originals.require_unused_once(hidden, Batch({0: x}))

    def penalty(self) -> Tensor:
        """Return (λ / 2) Σ a^(2L), summed over every weight that leaves a new unit, for L hidden layers."""
        return self.strength / 2 * torch.cat(list(self.a)).pow(2 * len(self.b)).sum()


def _affine_layers(model: nn.Sequential) -> list[Dense | nn.Linear]:
    """Return the fully connected layers of `model`, or say why it is not a plain stack of them."""
    remedy = "ExponentialSkip takes any module."
    if not isinstance(model, nn.Sequential) or type(model).forward is not nn.Sequential.forward:
        raise TypeError(
            f"model must be a plain nn.Sequential, not {type(model).__name__}; {remedy}"
        )
    if is_hooked(model):
        raise TypeError(f"model has a hook, which the new units would bypass; {remedy}")
    for layer in model:
        if not isinstance(layer, Dense | nn.Linear) and list(layer.parameters()):
            raise TypeError(
                f"{type(layer).__name__} has parameters and is neither Dense nor nn.Linear; {remedy}"
            )
    layers = [layer for layer in model if isinstance(layer, Dense | nn.Linear)]
    if len(layers) < 2 or model[-1] is not layers[-1]:
        raise ValueError(
            f"model needs a hidden layer, and must end in Dense or nn.Linear; {remedy}"
        )
    return layers


def _as_input(net: nn.Module, x: Data) -> Tensor:
    """Return a tensor as it is, so that gradients reach it, and other data as `train` would pass them."""
    batch = wrapper_arguments(net, (x,), {})
    if list(batch.parts) != [0] or not batch.tensors:
        raise TypeError(f"An exponential neuron reads one tensor of inputs, and x holds {batch}.")
    return batch.tensors[0]


def _zeros(model: nn.Module, *shape: int) -> nn.Parameter:
    """Return a parameter of zeros in the model's dtype and on its device."""
    return nn.Parameter(weight_like(model).new_zeros(shape))


def _finite(values: Tensor) -> Tensor:
    """Return `values`, or raise if an exponential overflowed on the way to them."""
    if not all_true(values.isfinite()):
        raise FloatingPointError(
            f"An exponential neuron overflowed {values.dtype}, or was given NaN; "
            "standardise the inputs, lower the step size, or use torch.float64."
        )
    return values
