"""Inspect a model once, before its kernel is taken. Nothing later looks into it again."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.attention import SDPBackend, sdpa_kernel

from ntkbook._engine import torch_private
from ntkbook._engine.inputs import Data, as_pair
from ntkbook._engine.model import checks
from ntkbook._engine.model.batch_independence import PerSampleModel
from ntkbook._engine.model.calling import Batch, Output, as_arguments, call, cast_inputs
from ntkbook._engine.model.copying import Originals, copy_model
from ntkbook._engine.model.graph import graph_of
from ntkbook._engine.model.objective import IN_TRAINING
from ntkbook._engine.model.state import ModelError, exact_mode, is_plain, preserve_state, trainable
from ntkbook.layers import Conv, Dense


class PreparedModel(PerSampleModel):
    """A model that has a kernel, with its inputs and all that may be assumed about it.

    Attributes:
        inputs: The kernel's two arguments, or its only one, as the model takes them.
        device: Where the caller holds them.
        plain: Whether each sample's rows are known to come in one run, and to affect no other sample.
        modules: The names of the modules that hold trainable weights.
        owners: For each weight, the place of its module in that list.
        opaque: The places of the weights whose gradient no formula gives, since a hook may rewrite it.
    """

    def __init__(self, model: nn.Module, inputs: list[Batch], output: Output, plain: bool) -> None:
        weights = trainable(model)
        super().__init__(model, output, list(weights.values()))
        self.plain, self.device = plain, inputs[0].tensors[0].device
        self.inputs = [cast_inputs(x, model) for x in inputs]
        names = [name.rpartition(".")[0] for name in weights]
        self.modules = list(dict.fromkeys(names))
        self.owners = [self.modules.index(name) for name in names]
        if not plain:
            self.try_out(self.inputs)
        self.opaque = torch_private.hooked_weights(model, self.weights)
        # Frozen layers leave no trace in the graph. They make at most so many numbers of each input.
        frozen = (p.shape[:2] for p in model.parameters() if p.ndim > 1 and not p.requires_grad)
        self.frozen_growth = max(map(min, frozen), default=1)


@contextmanager
def prepare(
    model: nn.Module, x1: Data, x2: Data | None, output: Output, differentiable: bool
) -> Iterator[PreparedModel]:
    """Yield the prepared model, with autograd on only if the kernel needs a graph. Restore it afterwards."""
    recording = torch.is_grad_enabled()
    with exact_mode(model), ExitStack() as stack:
        weights = trainable(model).values()
        if recording and not differentiable and any(id(w) in IN_TRAINING.get() for w in weights):
            raise ModelError(
                "Training would ignore this kernel, in which the weights count as constants; pass "
                "differentiable=True, or compute it under torch.no_grad() if a constant is what you mean."
            )
        if hasattr(x1, "columns") and hasattr(x2, "columns"):
            as_pair(x1, x2)  # Refuses frames whose columns differ.
        inputs = [as_arguments(x1, "x1")]
        inputs += [] if x2 is None or x2 is x1 else [as_arguments(x2, "x2")]
        tensors = [tensor for x in inputs for tensor in x.tensors]
        scaled = {k: m for k, m in model.named_modules() if isinstance(m, Dense | Conv)}
        settings = [*tensors, *(v for layer in scaled.values() for v in (layer.w_std, layer.b_std))]
        wanted = differentiable or any(isinstance(v, Tensor) and v.requires_grad for v in settings)
        graph, originals = recording and wanted, Originals()
        if graph and differentiable and any(map(Originals(weights).reach, tensors)):
            raise ModelError("The inputs come from the model's own weights; detach() them.")
        # A copy keeps the graph away from the weights, and autograd refuses those made in inference mode.
        if (graph and not differentiable) or any(weight.is_inference() for weight in weights):
            model, originals = copy_model(model), Originals(weights)
            for name, layer in scaled.items():  # The copy took only the values of the scales.
                vars(model.get_submodule(name)).update(w_std=layer.w_std, b_std=layer.b_std)
        checks.require_no_batch_statistics(model)
        plain = output is None and is_plain(model)
        if not plain:
            stack.enter_context(preserve_state(model))
        if graph:  # The fused attention kernels have no second derivative.
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        f = PreparedModel(model, [x if graph else x.detach() for x in inputs], output, plain)
        # Given one sample, BatchNorm can misread the strides of a gradient. `try_out` sees that in the
        # kernel, but not in a gradient of the kernel.
        if graph and any(isinstance(layer, torch_private.BatchNorm) for layer in model.modules()):
            f.smallest_batch = 2
        for x in f.inputs if graph and not plain else []:
            _require_sound_graph(f, x.detach(), originals, by_weights=differentiable)
        with torch.set_grad_enabled(graph):
            yield f


def _require_sound_graph(f: PreparedModel, x: Batch, old: Originals, *, by_weights: bool) -> None:
    """Refuse a model that could not be copied, or whose second derivatives autograd would get wrong."""
    values = call(f.model, x, f.output)
    old.require_unused(values)
    nodes = graph_of(values)
    custom = any(isinstance(node, BackwardCFunction) for node in nodes)
    if custom or (by_weights and torch_private.weight_norm_node() in map(type, nodes)):
        twin = copy_model(f.model).double()  # Short steps in float64 seldom cross a kink.
        checks.require_true_derivatives(twin, cast_inputs(x, twin), f.output)
