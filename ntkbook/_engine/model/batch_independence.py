"""Refuse a model whose output for one sample depends on the others in its batch."""

import math
from contextlib import suppress

import torch
from torch import Tensor, nn

from ntkbook._engine.model.calling import Batch, CallError, Output, call
from ntkbook._engine.model.checks import require_finite, require_fixed
from ntkbook._engine.model.graph import vjps
from ntkbook._engine.model.state import ModelError
from ntkbook._engine.progress import progress
from ntkbook._engine.torch_private import write_count

_DEPENDENT = (
    "The model's output for one sample is random or depends on the rest of the batch; call model.eval() "
    "first, keep the samples along the first axis (batch_first=True in recurrent and attention layers), "
    "and take no mean, maximum or other statistic over that axis."
)


class PerSampleModel:
    """A model as a function from a batch to (n, outputs), with the checks that it acts on each sample alone.

    Attributes:
        smallest_batch: 2 if the model mishandles a batch of one, and a lone sample must be repeated.
    """

    def __init__(self, model: nn.Module, output: Output, weights: list[Tensor]) -> None:
        self.model, self.output, self.weights, self.smallest_batch = model, output, weights, 1
        self._largest_output = 0.0

    @torch.enable_grad()
    def __call__(self, x: Batch) -> Tensor:
        batch = x[[0, 0]] if len(x) < self.smallest_batch else x
        values = _by_sample(call(self.model, batch, self.output), len(batch))
        require_finite(values, "The model's output has")
        return values if batch is x else values[:1]

    def try_out(self, inputs: list[Batch]) -> None:
        """Compare the first sample alone and in a batch, and settle `smallest_batch`.

        Gradients are compared too, since behind a head of zeros only they show that samples were mixed.
        """
        x = _four_samples(inputs)
        values = _by_sample(require_fixed(self.model, x, self.output), len(x))
        v, self._largest_output = torch.arange(values.shape[1]).cos(), values.abs().max().item()
        values, gradient = values[:1].detach(), self._vjp(values[:1], v)
        # In float32, rounding now and then flips a ReLU, which moves a gradient by a percent or so.
        tolerance = 1e-6 if all(w.dtype == torch.float64 for w in self.weights) else 0.05
        # Such an embedding rescales its gradients by counts over the batch, on purpose.
        if any(getattr(module, "scale_grad_by_freq", False) for module in self.model.modules()):
            tolerance = math.inf

        def agrees() -> bool:
            if (alone := self(x[:1])).shape != values.shape:
                return False
            gap = _norm([a - b for a, b in zip(self._vjp(alone, v), gradient, strict=True)])
            return not gap > tolerance * _norm(gradient) and self._same(x, alone.detach(), values)

        with suppress(CallError):  # With one sample, a squeeze() may drop its axis.
            if agrees():
                return
        self.smallest_batch = 2
        if not agrees():
            raise ModelError(_DEPENDENT)

    def in_other_batches(self, x: Batch, size: int) -> Tensor:
        """Return the outputs of all samples, from batches that take every second one, or third, and so on."""
        count = min(len(x), max(2, math.ceil(len(x) / max(2, size))))
        writes = list(map(write_count, self.weights))
        for _ in range(2):
            parts = []
            for first in progress(range(count), "Checking the model"):
                group = x[first::count]
                values = self(group if len(group) > 1 else group[[0, 0]]).detach()
                parts.append(values[: len(group)].clone())
            if writes == list(map(write_count, self.weights)):
                break  # Otherwise the weights have only now settled, as they do under max_norm.
        if len({part.shape[1] for part in parts}) > 1:
            raise ModelError(_DEPENDENT)
        values = torch.cat(parts)[(torch.arange(len(x)) % count).argsort(stable=True).argsort()]
        self._largest_output = max(self._largest_output, values.abs().max().item())
        return values

    def require_same(self, x: Batch, found: Tensor, expected: Tensor) -> None:
        """Refuse the model unless two sets of outputs for `x` differ only by rounding."""
        if found.shape != expected.shape or not self._same(x, found.detach(), expected):
            raise ModelError(_DEPENDENT)

    def _same(self, x: Batch, found: Tensor, expected: Tensor) -> bool:
        gap, worst = (found - expected).abs().flatten().max(0)
        eps = max(torch.finfo(t.dtype).eps for t in (found, self.weights[0]))
        tolerance = eps ** (1 / 3) * self._largest_output
        if gap > tolerance:
            # An output that is a small difference of large terms carries the rounding of those terms.
            sample, output = divmod(int(worst), found.shape[1])
            gradient = self._vjp(self(x[[sample]]), torch.arange(found.shape[1]) == output)
            tolerance += 16 * eps * _norm(gradient) * _norm(self.weights)
        return bool(gap <= tolerance < math.inf)

    def _vjp(self, values: Tensor, v: Tensor) -> list[Tensor]:
        """Return plain autograd's gradient of v · (one sample's outputs), for each weight."""
        return [part.to_dense() for part in vjps(values, self.weights, v[None].to(values), False)]


def _norm(tensors: list[Tensor]) -> float:
    return math.hypot(*(tensor.detach().norm().item() for tensor in tensors))


def _by_sample(values: Tensor, n: int) -> Tensor:
    if values.numel() == 0 or values.numel() % n:
        raise ModelError(
            f"The model maps {n} samples to shape {tuple(values.shape)}; "
            "it must give every sample its own outputs, along the first axis."
        )
    return values.reshape(n, -1)


def _four_samples(inputs: list[Batch]) -> Batch:
    """Return the first sample with three others, from both arguments if they can share a batch."""
    first, last = (x[[i * len(x) // 4 for i in range(4)]].detach() for x in (inputs[0], inputs[-1]))
    if str(first) != str(last):  # They differ in a shape, a dtype or an option.
        return first
    others = iter(last.tensors)
    return first.map(lambda tensor: torch.cat([tensor[:2], next(others)[2:]]))
