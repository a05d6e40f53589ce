"""Fill a limit kernel tile by tile, and take its gradient likewise. A tile stays in the cache through all layers.

A small kernel keeps the graphs of its tiles. A large one computes each tile again for the gradient, which then
needs the memory of a few tiles for each layer, and never that of a kernel for each layer.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ntkbook._engine.first_order import custom_vjp, first_order
from ntkbook._engine.inputs import require_finite, require_memory
from ntkbook._engine.limit.network import Network
from ntkbook._engine.limit.pair import NoLimitError
from ntkbook._engine.limit.variances import Lookup
from ntkbook._engine.progress import progress
from ntkbook._engine.tiling import tiles

CPU_TILE_BYTES = 2**22
ACCELERATOR_TILE_BYTES = 2**27
GRAPH_BYTES = 2**26
_NO_GRADIENT = (
    "The kernel's gradient is not finite. A rule of your own cannot be differentiated if it takes a "
    "root or an arccos at a correlation of ±1; otherwise, rescale the inputs."
)

# glibc hands freed tiles back to the system, to be faulted in again, until it has seen a block of up to 32 MB.
torch.empty(2**25 - 2**20, dtype=torch.uint8, device="cpu")


class Sweep:
    """The kernel of one batch of samples or between two, whose variances follow one another in one table."""

    def __init__(self, network: Network, batches: list[Tensor], dtype: torch.dtype) -> None:
        self.network, self.batches, self.dtype = network, batches, dtype
        self.device, self.symmetric = batches[0].device, len(batches) == 1
        self.tile_dtype, self.kept = torch.float64, dict[tuple[int, int], Tensor]()

    def kernel(self) -> Tensor:
        """Return the kernel, as a function of the batches and of those scales that are tensors."""
        require_memory((8, self.network.entries), self.device, "The workspace for two images")
        inputs = [*self.batches, *self.network.tensor_scales()]
        self.wanted = [torch.is_grad_enabled() and value.requires_grad for value in inputs]
        self.trains_scales = any(self.wanted[len(self.batches) :])
        with torch.autocast(self.device.type, enabled=False):
            return first_order(self._forward, self._vjp, *inputs)

    def _forward(self, *inputs: Tensor) -> Tensor:
        # The tiles' graphs start from leaves of their own, in whose `grad` the gradients add up.
        self.leaves = list(map(Tensor.requires_grad_, map(Tensor.detach, inputs), self.wanted))
        self.batches, scales = self.leaves[: len(self.batches)], self.leaves[len(self.batches) :]
        if scales or any(self.wanted):
            self.network = self.network.snapshot(scales)
        shape = len(self.batches[0]), len(self.batches[-1])
        require_memory(shape, self.device, "The kernel", self.dtype)
        result = torch.empty(shape, dtype=self.dtype, device=self.device)
        self._record_variances()
        # A graph holds about three kernels for each activation.
        graph_bytes = result.nbytes * self.network.entries * 3 * (1 + len(self.table))
        keep = any(self.wanted) and graph_bytes <= GRAPH_BYTES
        for rows, columns in progress(self._tiles(with_graph=keep), "Kernel"):
            with torch.set_grad_enabled(keep):
                values = self._tile(rows, columns)
            if keep:
                self.kept[rows.start, columns.start] = values
            _store(result, values.to(self.dtype), rows, columns, symmetric=self.symmetric)
        return result

    @torch.enable_grad()
    def _vjp(self, grad: Tensor) -> list[Tensor | None]:
        """Take each tile back to its inputs, scales and variances, and then the variances to the other two."""
        network, grad = self.network.for_variances(), grad.detach()
        workspace = (12 + 6 * len(self.table), self.network.entries)
        require_memory(workspace, self.device, "The gradient's workspace for two images")
        sources: list = [leaf for leaf in (*self.leaves, *self.table) if leaf.requires_grad]
        for source in sources:
            source.grad = torch.zeros_like(source)
        with torch.autocast(self.device.type, enabled=False):
            for rows, columns in progress(self._tiles(with_graph=True), "Gradient"):
                part = _fold(grad, rows, columns) if self.symmetric else grad[rows, columns]
                self._tile(rows, columns).backward(part, inputs=sources)
            for x, place in self._runs(network, with_graph=True):
                if x.requires_grad or self.trains_scales:
                    network.run(None, x, lookup := Lookup(self.table, self.derived, None, place))
                    pairs = zip(lookup.served, sources[sum(self.wanted) :], strict=True)
                    terms = [(q * all_q.grad[..., place]).sum() for q, all_q in pairs]
                    torch.autograd.backward([t for t in terms if t.requires_grad], inputs=sources)
        for source in sources:
            require_finite(source.grad, _NO_GRADIENT, NoLimitError)
        return [leaf.grad for leaf in self.leaves]

    def _tile(self, rows: slice, columns: slice) -> Tensor:
        if (rows.start, columns.start) in self.kept:
            return self.kept.pop((rows.start, columns.start))
        x1, x2 = self.batches[0], self.batches[-1]
        start = 0 if self.symmetric else len(x1)
        place = slice(start + columns.start, start + columns.stop)
        lookup = Lookup(self.table, self.derived, rows, place)
        if any(self.wanted) and not self.trains_scales:
            lookup.constant = not x1.requires_grad, not x2.requires_grad
        left, right = _samples(x1, rows), _samples(x2, columns)
        return self.network.run(left.to(self.tile_dtype), right.to(self.tile_dtype), lookup)

    def _tiles(self, *, with_graph: bool) -> list[tuple[slice, slice]]:
        """Return the rows and columns of the tiles, with no fewer columns: vector units need long inner loops."""
        n1, n2 = len(self.batches[0]), len(self.batches[-1])
        pairs = self._pairs(self.network, with_graph)
        # Tiles that straddle the diagonal do some work twice, so they stay low beside the whole matrix.
        low = max(n1 // 12, math.isqrt(2**15 // self.network.entries))
        height = max(1, min(math.isqrt(pairs), pairs // min(n2, 256), n1, low))
        return tiles(n1, n2, height, pairs // height, symmetric=self.symmetric)

    def _pairs(self, network: Network, with_graph: bool) -> int:
        """Return the number of pairs of samples in a tile. A graph keeps several tiles for every layer."""
        budget = CPU_TILE_BYTES if self.device.type == "cpu" else ACCELERATOR_TILE_BYTES
        shrink = 2 + len(self.table) // 8 if with_graph else 1
        pairs = budget // (shrink * self.tile_dtype.itemsize * network.entries)
        # A pair of large images goes alone, and loops over its pixels.
        return 1 if pairs < 8 else pairs

    def _runs(self, network: Network, *, with_graph: bool) -> Iterator[tuple[Tensor, slice]]:
        """Yield as many samples at a time as fill a tile against themselves, with their place in the table."""
        # Small batches go together, to spare Python's calls, and large ones apart, to spare a copy.
        small, start = sum(map(Tensor.numel, self.batches)) < 2**18, 0
        for batch in [torch.cat(self.batches)] if small and not self.symmetric else self.batches:
            for x in batch.split(self._pairs(network, with_graph)):
                yield x, slice(start, start + len(x))
                start += len(x)

    def _record_variances(self) -> None:
        """Fill the table, by sending each sample against itself through the layers in float64."""
        # Where a tile is a single pair, this pass may as well finish the tiles on the diagonal.
        diagonal = self.symmetric and self._pairs(self.network, False) == 1 and not any(self.wanted)
        network, parts = self.network if diagonal else self.network.for_variances(), []
        for x, place in self._runs(network, with_graph=False):
            parts.append(Lookup([], {}, None, slice(None)))
            values = network.run(None, x, parts[-1])
            if diagonal:
                self.kept[place.start, place.start] = values
        columns = zip(*(part.table for part in parts), strict=True)
        self.table = [torch.cat(q, -1).requires_grad_(any(self.wanted)) for q in columns]
        self.derived = parts[0].derived if len(parts) == 1 else {}
        if self.dtype == torch.float32:
            # The result may fit float32 although a hidden layer does not.
            norms = [torch.linalg.vector_norm(x.flatten(1), dim=1).square() for x in self.batches]
            sizes = torch.cat([*norms, *map(torch.flatten, self.table)])
            if not ((sizes > 1e30) | ((sizes < 1e-30) & (sizes > 0))).any():
                self.tile_dtype = torch.float32


def _samples(x: Tensor, span: slice) -> Tensor:
    """Return x[span], which adds its gradient to that part of `x.grad`. Autograd would write all of it."""

    def vjp(grad: Tensor) -> list[None]:
        x.grad[span] += grad  # type: ignore[index]
        return [None]

    return custom_vjp(lambda: x[span], vjp, x) if x.requires_grad else x[span]


def _store(result: Tensor, values: Tensor, rows: slice, columns: slice, *, symmetric: bool) -> None:
    """Write a tile into the result. A symmetric one is mirrored from its upper triangle."""
    remedy = "scale down the inputs or w_std"
    require_finite(values, f"The kernel is too large for {values.dtype}; {remedy}.")
    if symmetric and rows.start == columns.start:
        square = values[:, : len(values)]
        result[rows, rows] = square.triu().add_(square.triu(1).mT)
        values, columns = values[:, len(values) :], slice(rows.stop, columns.stop)
    result[rows, columns] = values
    if symmetric:
        result[columns, rows] = values.mT


def _fold(grad: Tensor, rows: slice, columns: slice) -> Tensor:
    """Return the gradient of a tile of the upper triangle, whose entries also stand in the lower one."""
    folded = grad[rows, columns] + grad[columns, rows].mT
    if rows.start == columns.start:
        folded.triu_().diagonal().div_(2)
    return folded
