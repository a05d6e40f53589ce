"""Trace a PyTorch function to a graph of few kinds of operation, by rewriting the others in terms of those."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.linalg import solve_ex
from torch.overrides import TorchFunctionMode

from ntkbook._engine import torch_private
from ntkbook._engine.torch_private import Operator, schema

aten = torch.ops.aten


class FixedSigns(TorchFunctionMode):
    """Give eigenvectors signs that do not depend on the routine that found them.

    With `reverse` the matrix is solved back to front, which changes any basis that is still arbitrary.
    """

    def __init__(self, reverse: bool = False) -> None:
        self.reverse = reverse

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not torch.linalg.eigh:
            return function(*args, **kwargs or {})
        matrix, *rest = args
        result = function(matrix.flip(-1, -2).mT if self.reverse else matrix, *rest, **kwargs or {})
        vectors = result[1].flip(-2) if self.reverse else result[1]
        # No symmetry of the matrix makes a vector orthogonal to these weights.
        weights = torch.arange(2, vectors.shape[-1] + 2).sqrt().sin()
        lean = (vectors * weights[:, None]).sum(-2, True)
        return type(result)((result[0], torch.where(lean < 0, -vectors, vectors)))


def trace(function: Callable[..., list[Tensor]], inputs: Sequence[Tensor]) -> GraphModule:
    """Return the graph of `function`, with no operation in place, for inputs of these shapes."""
    from torch.fx.experimental.proxy_tensor import make_fx  # Slow to import.

    def once(function: Callable[..., list[Tensor]]) -> GraphModule:
        pure = torch.func.functionalize(lambda *tensors: function(*tensors))
        return make_fx(pure, decomposition_table=_rewrites())(*(x.detach().clone() for x in inputs))

    with FixedSigns(reverse=True):
        graph = once(function)
    # Some of PyTorch's functions fill a new tensor in place, which only a second trace rewrites.
    operators = (node.target for node in graph.graph.nodes if isinstance(node.target, Operator))
    if any(schema(operator).is_mutable for operator in operators):
        graph = once(graph)
    for node in graph.graph.nodes:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            raise NotImplementedError(f"A live figure cannot run {node.target}. Give it a `Draw`.")
    graph.graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    graph.recompile()
    return graph


@functools.cache
def _rewrites() -> dict[Any, Callable[..., Any]]:
    theirs = "_softmax _log_softmax addmm dot mv gelu elu leaky_relu hardtanh linalg_vector_norm"
    table = torch_private.decompositions([getattr(aten, name) for name in theirs.split()])
    for native in (aten.slice_scatter, aten.select_scatter, aten.diagonal_scatter, aten.take):
        table.pop(native.default, None)
    return {
        **table,
        torch_private.ITEM: _no_values,
        aten.mean.dim: lambda x, dim, keepdim=False, dtype=None: _mean(x, dim, keepdim),
        aten.mean.default: lambda x, dtype=None: _mean(x, None, False),
        aten.var.correction: _variance,
        aten.max.dim: lambda x, *where: (x.amax(*where), x.argmax(*where)),
        aten.min.dim: lambda x, *where: (x.amin(*where), x.argmin(*where)),
        torch_private.CDIST: lambda a, b, p, _: (a.unsqueeze(-2) - b.unsqueeze(-3)).norm(p, -1),
        aten.index.Tensor: _index,
        aten.index_select.default: lambda x, dim, at: _index(x, [None] * (dim % x.ndim) + [at]),
        aten.gather.default: _gather,
        aten.linalg_solve_triangular.default: _solve_triangular,
        aten.cholesky_solve.default: lambda b, root, upper=False: solve_ex(
            root.mT @ root if upper else root @ root.mT, b
        )[0],
    }


def _no_values(x: Tensor) -> None:
    raise NotImplementedError(
        "A live figure cannot read a tensor's value, as `if`, `item`, `float` and the package's checks "
        "do. Use torch.where and masks."
    )


def _mean(x: Tensor, dim: Any, keepdim: bool) -> Tensor:
    total = x.sum(dim, keepdim)
    return total * (total.numel() / x.numel())


def _variance(x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Tensor:
    total = (x - _mean(x, dim, True)).square().sum(dim, keepdim)
    return total / (x.numel() / total.numel() - (1 if correction is None else correction))


def _index(x: Tensor, indices: list[Any]) -> Tensor:
    """Return x[indices] by flat position: that of entry 0 along the indexed axes, plus the strides."""
    if any(at is not None and at.dtype == torch.bool for at in indices):
        raise NotImplementedError(
            "Boolean indexing has no fixed shape: use torch.where, or `shown`."
        )
    axes = [axis for axis, at in enumerate(indices) if at is not None]
    x = x.movedim(axes, list(range(len(axes))))
    rest = x.shape[len(axes) :]
    row: Any = sum(
        indices[axis] % x.shape[i] * x.shape[i + 1 : len(axes)].numel()
        for i, axis in enumerate(axes)
    )
    positions = row[..., None] * rest.numel() + torch.arange(rest.numel())
    taken = x.take(positions).view(row.shape + rest)
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0  # As in NumPy.
    return taken.movedim(list(range(row.ndim)), list(range(first, first + row.ndim)))


def _gather(x: Tensor, dim: int, at: Tensor, sparse_grad: bool = False) -> Tensor:
    indices = [torch.arange(n).view(-1, *[1] * (x.ndim - i - 1)) for i, n in enumerate(at.shape)]
    indices[dim] = at
    return _index(x, indices)


def _solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    a = a.triu(unitriangular + 0) if upper else a.tril(0 - unitriangular)
    a = a + unitriangular * torch.eye(a.shape[-1])
    return solve_ex(a, b)[0] if left else solve_ex(a.mT, b.mT)[0].mT
