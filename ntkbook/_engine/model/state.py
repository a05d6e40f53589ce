"""Run a user's model and hand it back as it came."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from ntkbook._engine import torch_private
from ntkbook.layers import Conv, Dense, Erf, Residual

_PLAIN = {
    *(nn.Sequential, Residual, nn.Identity, nn.Flatten, nn.Linear, Dense, nn.Conv2d, Conv, nn.Embedding),
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.LayerNorm, nn.AvgPool2d, nn.MaxPool2d, nn.AdaptiveAvgPool2d),
    *(nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Softplus, nn.Sigmoid, nn.Tanh, Erf),
}  # fmt: skip


class ModelError(ValueError):
    """The model has no such quantity on these inputs."""


def require_usable(model: nn.Module) -> None:
    """Refuse all but a module that has its weights, outside `torch.func`, where autograd records nothing."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        raise ModelError("The model has lazy layers with no weights yet; call it once on a batch.")
    if torch_private.inside_torch_func():
        raise NotImplementedError(
            "ntkbook cannot copy a model, or differentiate it by its weights, inside torch.func or "
            "torch.vmap; take gradients with backward() or torch.autograd, and loop in place of vmap."
        )


def trainable(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters that have `requires_grad`, each once, by name."""
    weights: dict[str, Tensor] = {k: p for k, p in model.named_parameters() if p.requires_grad}
    if not weights:
        raise ModelError("The model has no trainable parameters; call model.requires_grad_().")
    return weights


def is_hooked(module: nn.Module) -> bool:
    """Return whether calling the module may do more than its class's `forward` says."""
    return torch_private.has_hooks(module) or "forward" in vars(module)


def is_plain(model: nn.Module) -> bool:
    """Return whether the model is a stack of stock layers that keep samples apart and write to no weight.

    BatchNorm counts, because those who need its batch statistics off check that for every model.
    """
    return all(
        type(module) in _PLAIN
        and not is_hooked(module)
        and (type(module) is not nn.Flatten or module.start_dim > 0)
        and (type(module) is not nn.Embedding or module.max_norm is None)
        for module in model.modules()
    )


@contextmanager
def preserve_state(model: nn.Module) -> Iterator[None]:
    """Undo what is done to a model's attributes, hooks, buffers and weights, and to torch's generators.

    Nothing is taken out meanwhile, so an interrupt does no harm to a model that leaves itself alone. Only a
    tensor that has changed is written to, so a graph that the caller holds stays usable.
    """
    named = [*model.named_parameters(), *model.named_buffers()]
    tensors = [tensor for _, tensor in named if tensor.layout == torch.strided]
    values = [(tensor, tensor.data, tensor.data.clone()) for tensor in tensors]
    # A module keeps its attributes in a dictionary, and its parts and hooks in dictionaries inside that.
    states = [vars(module) for module in model.modules()]
    holders = [*states, *(v for s in states for v in s.values() if isinstance(v, (dict, list)))]
    empty, copies = [h for h in holders if not h], [(h, h.copy()) for h in holders if h]
    try:
        with torch.random.fork_rng(gpus(tensors)):
            yield
    finally:
        for holder in filter(None, empty):
            holder.clear()
        for holder, before in copies:
            if isinstance(holder, list):
                holder[:] = before
            else:
                holder.update(before)
                for key in holder.keys() - before:
                    del holder[key]
        for tensor, data, value in values:
            if not tensor.is_set_to(data):
                tensor.data = data
            if not torch.equal(data, value):
                data.copy_(value)


def gpus(tensors: Iterable[Tensor]) -> set[int]:
    """Return those whose generators a model with these tensors draws from, besides that of the CPU."""
    return {tensor.get_device() for tensor in tensors if tensor.is_cuda}


@contextmanager
def exact_mode(model: nn.Module) -> Iterator[None]:
    """Run a model eagerly, with gradients and in its own precision, whatever the caller has set."""
    require_usable(model)
    with torch.inference_mode(False), torch.enable_grad(), ExitStack() as stack:
        # Setting a stance imports the compiler, which takes a second. Without it nothing is compiled.
        if torch_private.compiler_is_loaded():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        if torch.cuda.is_initialized():
            # cuDNN rounds convolutions to TF32, and its recurrent layers have no gradient in eval mode.
            recurrent = any(isinstance(module, nn.RNNBase) for module in model.modules())
            stack.enter_context(torch.backends.cudnn.flags(enabled=not recurrent, allow_tf32=False))
        yield
