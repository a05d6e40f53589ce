"""Collect the gradients of a prepared model's samples, in blocks that fit the workspace."""

import math
from collections.abc import Iterator
from typing import TypeAlias

import torch
from torch import Tensor

from ntkbook._engine.finite.backward import InseparableError, gradients_of
from ntkbook._engine.finite.factors import Gradients, Key, Outer, place
from ntkbook._engine.model.graph import graph_of
from ntkbook._engine.model.prepared import PreparedModel
from ntkbook._engine.model.state import ModelError
from ntkbook._engine.progress import progress
from ntkbook._engine.tiling import chunks
from ntkbook._engine.torch_private import results_of

_PASS_BYTES = 2**25  # A pass whose activations stay in cache is faster than one over all samples.
_Run: TypeAlias = tuple[slice, Gradients]  # Some consecutive samples, with their gradients.
_VIEWS = ("View", "Alias", "TBackward", "Transpose", "Permute", "Expand", "Select")


class PerSampleGradients:
    """The rows of the Jacobians at `f.inputs`. A `side` is a place in that list.

    Samples go through the model in batches until one proves inseparable, and from there on one by one.

    Attributes:
        outputs: The number of outputs for one sample.
        room: The bytes for two blocks of gradients. The rest of the workspace is for the passes.
        sizes: The most that each part of a sample's gradients has had: bytes at all, bytes for each output,
            and rows.
    """

    def __init__(self, f: PreparedModel, workspace: int) -> None:
        self.f, self.workspace, self.room, self.batched = f, workspace, workspace * 3 // 4, True
        self.samples = sum(map(len, f.inputs))
        self.sizes: dict[Key, tuple[int, int, int]] = {}
        counts, self.activations = [], 0
        for x in f.inputs:  # The first sample shows what each will take.
            values = f(x[:1])
            counts.append(values.shape[1])
            self.activations = max(self.activations, _activations(values) * values.itemsize)
            with torch.no_grad():
                self._measured(values, slice(0, 1))
            if f.plain and len({t.shape[1:] for x in f.inputs for t in x.tensors}) == 1:
                break  # What stock layers do with a sample follows from its shape.
        if counts[0] != counts[-1]:
            raise ModelError(
                f"The model has {counts[0]} outputs for a sample of x1 and {counts[-1]} for one of x2; "
                "pick the same ones in both, as in output=lambda out: out[:, 0]."
            )
        self.outputs = counts[0]
        self._expected = [f.in_other_batches(x, self._batch(1)) for x in f.inputs if not f.plain]

    def nbytes(self, k: int) -> int:
        """Return the size of one sample's gradients of k outputs, as far as it is known."""
        return sum(fixed + k * each for fixed, each, _ in self.sizes.values())

    def blocks(self, side: int, outputs: slice, start: int) -> Iterator[_Run]:
        """Yield runs of one side's samples, from `start` on, with their gradients."""
        capacity = self._capacity(outputs.stop - outputs.start)
        for run in progress(chunks(len(self.f.inputs[side]), capacity, start=start), "Blocks"):
            while start < run.stop:
                n, block = self._block(side, start, run.stop - start, outputs)
                yield slice(start, start + n), block
                start += n
                del block

    def _block(self, side: int, start: int, n: int, outputs: slice) -> tuple[int, Gradients]:
        """Return a number of samples and their gradients: n, or fewer if they are larger than expected."""
        k, block = outputs.stop - outputs.start, Gradients()
        for samples, found in self._passes(side, start, n, outputs):
            if samples.start == 0:
                n = max(samples.stop, min(n, self._capacity(k)))
                if n == samples.stop:
                    return n, found
            elif samples.stop > n or self._capacity(k) < n:
                return samples.start, {key: part[: samples.start] for key, part in block.items()}
            place(block, n, samples, found)
            del found
        return n, block

    def _passes(self, side: int, start: int, n: int, outputs: slice) -> Iterator[_Run]:
        """Yield the gradients of n samples, a pass at a time, with their places counted from `start`."""

        def one_pass(first: int, stop: int) -> _Run:
            samples = slice(start + first, start + stop)
            values = self.f(x := self.f.inputs[side][samples])
            if not self.f.plain:
                self.f.require_same(x, values, self._expected[side][samples])
            return slice(first, stop), self._measured(values, outputs)

        count = math.ceil(n / self._batch(outputs.stop - outputs.start))
        for i in progress(range(count), "Gradients"):
            first, stop = i * n // count, (i + 1) * n // count
            try:
                if self.batched:
                    yield one_pass(first, stop)
            except InseparableError:
                self.batched = False
            if not self.batched:
                yield from (one_pass(j, j + 1) for j in progress(range(first, stop), "Samples"))

    def _measured(self, values: Tensor, outputs: slice) -> Gradients:
        with torch.enable_grad():
            values = values[:, outputs]
        found = gradients_of(self.f, values)
        for key, part in found.items():
            if isinstance(part, Outer):
                size = (part.inputs[0].nbytes, part.grad_outputs[0, :, 0].nbytes, part.rows)
            else:
                size = (0, part[0, 0].nbytes, 0)
            self.sizes[key] = max(size, self.sizes.get(key, size))
        return found

    def _capacity(self, k: int) -> int:
        """Return how many samples a block may hold: all, or as many as fill half the room."""
        held = self.room // max(1, self.nbytes(k))
        return self.samples if self.samples <= held else max(1, held // 2)

    def _batch(self, k: int) -> int:
        """Return how many samples to put through the model at once."""
        inputs = max(sum(t.shape[1:].numel() for t in x.tensors) for x in self.f.inputs)
        cached = min(512, _PASS_BYTES // (1 + self.activations + self.nbytes(1)))
        traced = 1 + self.activations * (1 + k) // 2 + self.nbytes(k)
        cost = 12 * traced + 16 * inputs * self.f.frozen_growth
        return max(1, min(max(8, cached), self.workspace // cost))


def _activations(output: Tensor) -> int:
    """Return roughly how many numbers a pass made, not counting views or multiples of weights."""
    weights, total = {None}, 0
    for node, inputs in graph_of(output).items():
        scales = node.name().startswith(("Mul", "Div")) and weights.issuperset(s for s, _ in inputs)
        if scales or not inputs:
            weights.add(node)
        elif not any(view in node.name() for view in _VIEWS):
            total += sum(math.prod(result.shape) for result in results_of(node))
    return total
