"""Multiply two Jacobians, J₁ J₂ᵀ, from blocks of per-sample gradients."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.backends import mkldnn

from ntkbook._engine.finite.factors import Gradients, Part
from ntkbook._engine.finite.per_sample import PerSampleGradients
from ntkbook._engine.inputs import require_memory, require_positive
from ntkbook._engine.model.checks import require_finite
from ntkbook._engine.model.prepared import PreparedModel
from ntkbook._engine.progress import progress
from ntkbook._engine.tiling import chunks, tiles
from ntkbook._engine.torch_private import onednn_product

_TILE = 512  # Rows of gradients on each side of a tile of the result.
_PIECE = 2048  # Entries of those rows in one matrix product.


@dataclass(frozen=True)
class Jacobian:
    """The Jacobian at one side's inputs. It is never formed, and serves only for `j1 @ j2.T`.

    That product is (n1, n2), summed over the outputs. With `by_output` it ends in (outputs, outputs) instead,
    and with `by_module` it starts with an axis of modules.
    """

    gradients: PerSampleGradients
    side: int
    by_output: bool = False
    by_module: bool = False
    transposed: bool = False

    @property
    def outputs(self) -> int:
        return self.gradients.outputs

    @property
    def T(self) -> "Jacobian":
        return replace(self, transposed=not self.transposed)

    def __matmul__(self, other: "Jacobian") -> Tensor:
        if self.transposed or not other.transposed:
            return NotImplemented
        gradients, f, side = self.gradients, self.gradients.f, other.side
        symmetric = self.side == side  # Then only the blocks from the diagonal on are computed.
        theta, shares = self._zeros(side), f.owners if self.by_module else [0] * len(f.owners)
        k = self.outputs if self.by_output else 1
        total = theta.view(-1, len(f.inputs[self.side]), len(f.inputs[side]), k, k)
        # A sum over outputs can take them a few at a time, at no cost but the forward passes.
        fixed, each = gradients.nbytes(0), gradients.nbytes(1) - gradients.nbytes(0)
        group = max(k, (gradients.room // gradients.samples - fixed) // max(1, each))
        require_memory((gradients.nbytes(k),), theta.device, "One sample's gradient", torch.uint8)
        for outputs in progress(chunks(self.outputs, group), "Tangent kernel"):
            for rows, left in gradients.blocks(self.side, outputs, 0):
                if symmetric:
                    _add_block(total[:, rows, rows], left, left, shares, total[:, rows, rows])
                for columns, right in gradients.blocks(side, outputs, symmetric * rows.stop):
                    mirror = total[:, columns, rows] if symmetric else None
                    _add_block(total[:, rows, columns], left, right, shares, mirror)
                    del right  # Free each block before the next is made.
                del left
        require_finite(theta, "The model's gradient, or its square, has")
        return theta.to(f.device)

    def _zeros(self, side: int) -> Tensor:
        """Allocate the product, unless it or its graph cannot fit."""
        f, k = self.gradients.f, self.outputs
        n1, n2 = len(f.inputs[self.side]), len(f.inputs[side])
        shape = (*[len(f.modules)] * self.by_module, n1, n2, *[k, k] * self.by_output)
        dtype = max((w.dtype.to_real() for w in f.weights), key=lambda dtype: dtype.itemsize)
        require_memory(shape, device := f.weights[0].device, "The kernel", dtype)
        if torch.is_grad_enabled():  # Each factored weight keeps two Gram matrices.
            rows = sum(rows**2 for _, _, rows in self.gradients.sizes.values())
            kept = rows * (1 + k**2 if self.by_output else 2) // (1 + (self.side == side))
            size = (n1, n2, math.prod(shape) // (n1 * n2) + kept)
            require_memory(size, device, "The kernel with its graph", dtype)
        return torch.zeros(shape, dtype=dtype, device=device)


def jacobians(f: PreparedModel, workspace: float, **layout: bool) -> tuple[Jacobian, Jacobian]:
    """Return the Jacobians at the kernel's two arguments, which may be one."""
    require_positive(workspace, "workspace")
    gradients = PerSampleGradients(f, int(workspace))
    return Jacobian(gradients, 0, **layout), Jacobian(gradients, len(f.inputs) - 1, **layout)


def _add_block(
    block: Tensor, left: Gradients, right: Gradients, shares: list[int], mirror: Tensor | None
) -> None:
    """Add the inner products of two sets of gradients to a block, (shares, n1, n2, k, k), and its mirror image.

    Each weight counts towards its entry of `shares`. The work goes in tiles that stay in cache.
    """
    count, n1, n2, k, _ = block.shape
    pairs = list(_pairs(left, right))
    parts = tiles(n1, n2, max(1, _TILE // k), symmetric=left is right)
    for rows, columns in progress(parts, "Inner products"):
        tile = block.new_zeros(count, rows.stop - rows.start, k, columns.stop - columns.start, k)
        diagonal = left is right and rows == columns
        for number, a, b in pairs:
            _add_inner(tile[shares[number]], a[rows], b[columns], symmetric=diagonal and a is b)
        if diagonal:  # Exactly symmetric, whatever the rounding.
            tile = (tile + tile.permute(0, 3, 4, 1, 2)) / 2
        block[:, rows, columns].add_(tile.transpose(2, 3))
        if mirror is not None and not diagonal:
            mirror[:, columns, rows].add_(tile.permute(0, 3, 1, 4, 2))


def _pairs(left: Gradients, right: Gradients) -> Iterator[tuple[int, Part, Part]]:
    """Yield a weight's number with a part of its gradient from each side, for all such pairs."""

    def only(number: int, numbers: tuple[int, ...], part: Any) -> Part:
        """Part a matrix from the bias that is its last column."""
        columns = slice(-1) if number == numbers[0] else slice(-1, None)
        return part if len(numbers) == 1 else replace(part, inputs=part.inputs[..., columns])

    by_weight = defaultdict(list)
    for (numbers, _), b in right.items():
        for number in numbers:
            by_weight[number].append((numbers, b))
    for (numbers, _), a in left.items():
        for number in numbers:
            for others, b in by_weight[number]:
                if others != numbers:
                    yield number, only(number, numbers, a), only(number, others, b)
                elif number == numbers[0]:
                    yield number, a, b


def _add_inner(total: Tensor, a: Any, b: Any, *, symmetric: bool = False) -> None:
    """Add the inner products of two parts of a weight's gradient to `total`, (n1, k, n2, k)."""
    k = total.shape[1]

    def gram(u: Tensor, v: Tensor) -> Tensor:
        """With k = 1, join the outputs' vectors end to end, so that their products add up."""
        return _gram(u.reshape(*u.shape[:-2], k, -1), v.reshape(*v.shape[:-2], k, -1))

    if isinstance(b, Tensor):
        for rows in chunks(len(a), len(a if isinstance(a, Tensor) else b)):
            # Factors are expanded for as many samples as are already whole, and so known to fit.
            whole = a if isinstance(a, Tensor) else a[rows].expand(b.shape[2])
            total[rows].add_(gram(whole, b))
    elif isinstance(a, Tensor):
        _add_inner(total.permute(2, 3, 0, 1), b, a)
    elif a.rows == b.rows == 1 and a.inputs_first == b.inputs_first:  # (a · a′)(δ · δ′)
        inputs, grad_outputs = _gram(a.inputs, b.inputs), gram(a.grad_outputs, b.grad_outputs)
        total.addcmul_(inputs, grad_outputs.view(total.shape))
    else:  # The same, summed over each row of one sample and each row of the other.
        size = max(1, _TILE // (max(a.rows, b.rows) * a.grad_outputs.shape[2] ** (k > 1)))
        for rows, columns in tiles(len(a), len(b), size, symmetric=symmetric):
            s, t = a[rows], b[columns]
            if s.inputs_first == t.inputs_first:
                inputs = _gram(s.inputs, t.inputs)[:, :, None, :, :, None]
                tile = gram(s.grad_outputs, t.grad_outputs).mul_(inputs).sum((1, 4))
            else:  # One use is of the matrix, and the other of its transpose.
                formula = "irjsb,irajs->iajb" if k > 1 else "irjsa,irajs->ij"
                grams = _gram(s.inputs, t.grad_outputs), _gram(s.grad_outputs, t.inputs)
                tile = torch.einsum(formula, *grams).reshape(len(s), k, len(t), k)
            total[rows, :, columns].add_(tile)
            if symmetric and rows != columns:
                total[columns, :, rows].add_(tile.permute(2, 3, 0, 1))


def _gram(a: Tensor, b: Tensor) -> Tensor:
    """Return the inner products of all vectors along the last axis of `a` with all those of `b`.

    A tensor of tokens, (n, rows), stands for one-hot vectors.
    """
    if not a.is_floating_point():
        return b.movedim(-1, 0)[a] if b.is_floating_point() else a[..., None, None] == b
    if not b.is_floating_point():
        return a[..., b]
    shape = (*a.shape[:-1], *b.shape[:-1])
    dtype = torch.promote_types(a.dtype, b.dtype)
    a, b = a.flatten(0, -2).to(dtype), b.flatten(0, -2).to(dtype)
    # One running sum over millions of float32 terms loses digits, so long vectors are cut into pieces.
    if a.shape[1] > _PIECE and min(len(a), len(b)) < 96:  # Few vectors: all pieces at once.
        end = a.shape[1] - a.shape[1] % 1024
        u, v = (t[:, :end].unflatten(1, (-1, 1024)).transpose(0, 1) for t in (a, b))
        return (u @ v.mT).sum(0).addmm(a[:, end:], b[:, end:].T).view(shape)
    # On AMD processors with AVX-512, oneDNN is twice as fast as the library behind `@`.
    large = min(len(a), len(b)) >= 16 and a.numel() * len(b) > 2**22
    onednn = large and a.is_cpu and dtype == torch.float32 and mkldnn.is_available()
    product = onednn_product if onednn and not torch.is_grad_enabled() else torch.inner
    return reduce(Tensor.add_, map(product, a.split(_PIECE, 1), b.split(_PIECE, 1))).view(shape)
