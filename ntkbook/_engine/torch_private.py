"""All that the package takes from PyTorch outside its public interface.

No name is read with a default, so a release that drops one raises an error and cannot change a number.
"""

import sys
from functools import cache
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch._ops import OpOverload as Operator
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm  # noqa: F401
from torch.utils.checkpoint import CheckpointFunction

Node: TypeAlias = Any
"""One operation in autograd's graph."""
ITEM = torch.ops.aten._local_scalar_dense.default
CDIST = torch.ops.aten._cdist_forward.default


def saved(node: Node, name: str) -> Any:
    """Return an argument or a result that a node keeps for its backward pass."""
    return getattr(node, f"_saved_{name}")


def results_of(node: Node) -> list[Any]:
    """Return a description, with `shape` and `dtype`, of each tensor that a node's operation made."""
    return node._input_metadata


def leaf_of(node: Node) -> Tensor:
    """Return the tensor that a node with no inputs stands for."""
    return node.variable


def is_reentrant_checkpoint(node: Node) -> bool:
    return isinstance(node, CheckpointFunction._backward_cls)


@cache
@torch.enable_grad()
def weight_norm_node() -> type:
    """Return the class of weight_norm's node, from an example, which holds whatever it is called."""
    weight = torch.ones(1, 1, requires_grad=True)
    return type(torch._weight_norm(weight, weight).grad_fn)


@cache
def operator_names() -> set[str]:
    """Return the names of PyTorch's operators, such as "leakyrelu", with their underscores removed."""
    full_names = torch._C._dispatch_get_all_op_names()  # As in "aten::leaky_relu.out".
    return {name.split("::")[1].split(".")[0].replace("_", "").lower() for name in full_names}


def has_hooks(module: nn.Module) -> bool:
    """Return whether a hook, of its own or for all modules, may change a module's outputs or gradients."""
    shared = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    forward = module._forward_hooks or module._forward_pre_hooks or shared
    return bool(forward or any(module._get_backward_hooks()) or module._get_backward_pre_hooks())


def hooked_weights(model: nn.Module, weights: list[Tensor]) -> set[int]:
    """Return the places of the weights whose gradient a hook can rewrite: all, under `register_backward_hook`."""
    on_nodes = any(module._get_backward_hooks()[1] for module in model.modules())
    return {number for number, weight in enumerate(weights) if on_nodes or weight._backward_hooks}


def write_count(tensor: Tensor) -> int:
    """Return a number that grows whenever the tensor is changed in place."""
    return tensor._version


def all_true(mask: Tensor) -> bool:
    """Return `mask.all()`, even under `torch.vmap`, where that cannot be read."""
    return bool(torch._is_all_true(mask))


def inside_torch_func() -> bool:
    return torch._C._are_functorch_transforms_active()


def compiler_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def onednn_product(a: Tensor, b: Tensor) -> Tensor:
    """Return a bᵀ in float32, with no graph, and with no copies to and from oneDNN's own layout."""
    # A strided b is 1,000 times slower.
    return torch.ops.mkldnn._linear_pointwise(a, b.contiguous(), None, "none", [], "")


def schema(operator: Operator) -> Any:
    """Return an operator's signature, with `arguments` and `is_mutable`."""
    return operator._schema


def decompositions(more: list[Any]) -> dict[Any, Any]:
    """Return the rewrites of PyTorch's operators in terms of its core ones, and those of some `more`."""
    from torch._decomp import core_aten_decompositions, get_decompositions  # Slow to import.

    return {**core_aten_decompositions(), **get_decompositions(more)}
