"""One call for a limit kernel: check the model, read its scales, and sweep over the tiles."""

import torch
from torch import Tensor, nn

from ntkbook._engine.inputs import Data, as_pair
from ntkbook._engine.limit import elu, uniform  # noqa: F401  (Importing elu registers its rule.)
from ntkbook._engine.limit.checks import check, split
from ntkbook._engine.limit.network import Network
from ntkbook._engine.limit.scales import Weighted, read_scales
from ntkbook._engine.limit.sweep import Sweep
from ntkbook._engine.limit.tile import TileState


def limit_kernel(
    tile_type: type[TileState],
    model: nn.Module,
    x1: Data,
    x2: Data | None,
    dtype: torch.dtype,
    *,
    wants_ntk: bool,
) -> Tensor:
    """Return the NTK or the NNGP kernel, from tiles of the given class."""
    if dtype not in (torch.float32, torch.float64):
        raise TypeError(f"dtype must be torch.float64 or torch.float32, not {dtype}.")
    check(model, wants_ntk)
    first, second = as_pair(x1, x2)
    batches, layers = split(model, [first] if first is second else [first, second], wants_ntk)
    scales = {m: read_scales(m) for m in model.modules() if isinstance(m, Weighted)}
    network = Network(tile_type, layers, scales, batches[0].shape[1:], wants_ntk)
    return Sweep(uniform.honour_law(model, network, batches), batches, dtype).kernel()
