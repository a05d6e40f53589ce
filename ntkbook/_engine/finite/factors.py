"""The gradients of k outputs on n samples, kept as factors where that is cheaper.

If a weight enters as z = W a, its gradient is the sum of (∂f/∂z) aᵀ over the rows a: one row per sample in a
dense layer, one per token in a sequence, one per patch in a convolution. An embedding is such a layer too,
whose rows are one-hot.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor


@dataclass(frozen=True)
class Outer:
    """The gradient of a matrix, as a sum over rows of outer products.

    Attributes:
        inputs: The rows a, (n, rows, fan_in), or an embedding's tokens, (n, rows).
        grad_outputs: ∂f/∂z, (n, rows, k, fan_out).
        inputs_first: Whether the matrix is (fan_in, fan_out), as an embedding is, and not the transpose.
    """

    inputs: Tensor
    grad_outputs: Tensor
    inputs_first: bool

    @property
    def rows(self) -> int:
        return self.grad_outputs.shape[1]

    @property
    def kind(self) -> str:
        side = "in" if self.inputs.is_floating_point() else "tokens"
        return f"{side}, out" if self.inputs_first else f"out, {side}"

    def __len__(self) -> int:
        return len(self.grad_outputs)

    def __getitem__(self, index: slice | tuple) -> "Outer":
        return Outer(self.inputs[index], self.grad_outputs[index], self.inputs_first)

    def trimmed(self) -> "Outer":
        """Drop rows that no output depends on, such as padding, or all tokens but the one that is read."""
        if self.rows == 1 or self.grad_outputs.requires_grad:  # A zero may still have a derivative.
            return self
        live = self.grad_outputs.flatten(2).any(2)
        rows = max(1, int(live.sum(1).max()))
        kept = torch.arange(len(self))[:, None], live.argsort(dim=1, descending=True)[:, :rows]
        return self if rows == self.rows else self[kept]

    def expand(self, entries: int) -> Tensor:
        """Return the gradient itself, (n, k, entries)."""
        n, _, k, fan_out = self.grad_outputs.shape
        if "tokens" in self.kind:
            rows = self.grad_outputs.transpose(1, 2)
            tokens = self.inputs[:, None, :, None].expand(rows.shape)
            table = rows.new_zeros(n, k, entries // fan_out, fan_out)
            product = table.scatter_add_(2, tokens, rows).mT
        else:
            product = (self.grad_outputs.flatten(2).mT @ self.inputs).view(n, k, fan_out, -1)
        return (product.mT if self.inputs_first else product).reshape(n, k, entries)


Part: TypeAlias = Outer | Tensor
"""A weight's gradient is the sum of its parts. A tensor, of the kind "whole", is (n, k, entries)."""

Key: TypeAlias = tuple[tuple[int, ...], str]
"""The place of one weight, or of a matrix and the bias that is its last column, and a kind of part."""

Gradients: TypeAlias = dict[Key, Part]


def worth_factoring(rows: int, fan_in: int, fan_out: int, *, tokens: bool = False) -> bool:
    """Return whether a matrix that sees so many rows for each sample is better kept as factors."""
    if tokens:  # The whole gradient is mostly zeros, which are slow to write and to keep.
        return rows**2 <= 16 * fan_in
    # For two samples, whole gradients cost fan_in × fan_out multiplications. Factors cost fan_in + fan_out
    # for each two rows, and adding up that term, outside a matrix product, takes as long as 100 more.
    return rows == 1 or rows**2 * (fan_in + fan_out + 100) <= fan_in * fan_out


def summed(terms: list[Part], shape: torch.Size) -> dict[str, Part]:
    """Return the parts, by kind, of the sum of one weight's terms."""
    wholes = [term for term in terms if isinstance(term, Tensor)]
    outers, parts = [term for term in terms if isinstance(term, Outer)], {}
    for kind in dict.fromkeys(term.kind for term in outers):
        part, *others = alike = [term for term in outers if term.kind == kind]
        if others:
            inputs, grad_outputs = zip(*((t.inputs, t.grad_outputs) for t in alike), strict=True)
            part = Outer(torch.cat(inputs, 1), torch.cat(grad_outputs, 1), part.inputs_first)
        parts[kind] = part.trimmed()
    # Every row meets every other, so the uses of a matrix and of its transpose count together.
    rows = sum(part.rows for kind, part in parts.items() if "tokens" not in kind)
    tokens = sum(part.rows for part in parts.values()) - rows
    sizes = shape[:1].numel(), shape[1:].numel()
    cheaper = worth_factoring(rows, *sizes) and worth_factoring(tokens, *sizes, tokens=True)
    if cheaper and not wholes:
        return dict(parts)
    first, *rest = (*wholes, *(part.expand(shape.numel()) for part in parts.values()))
    return {"whole": sum(rest, first)}


def place(block: Gradients, n: int, samples: slice, found: Gradients) -> None:
    """Write the gradients of some samples into those of `n`. Whatever they did not use stays zero."""

    def placed(held: Tensor | None, part: Tensor) -> Tensor:
        if held is None or held.shape[1] < part.shape[1]:  # These samples have the most rows yet.
            old, held = held, part.new_zeros(n, *part.shape[1:])
            if old is not None:
                held[:, : old.shape[1]] = old
        held[samples, : part.shape[1]] = part
        return held

    for key, part in found.items():
        held: Any = block.get(key)
        if isinstance(part, Tensor):
            block[key] = placed(held, part)
        else:
            inputs = placed(held and held.inputs, part.inputs)
            grad_outputs = placed(held and held.grad_outputs, part.grad_outputs)
            block[key] = Outer(inputs, grad_outputs, part.inputs_first)
