"""A call leaves no tensor behind. Python cannot collect a cycle that runs through autograd's graph."""

import gc

import pytest
import torch
from torch import nn

from ntkbook import (
    Conv,
    Dense,
    Erf,
    GradientFlow,
    Residual,
    empirical_ntk,
    gaussian_kernel,
    infinite_ntk,
    linearize,
    mlp,
)
from ntkbook._engine.limit import sweep


def live_tensors():
    gc.collect()
    return sum(type(value) is torch.Tensor for value in gc.get_objects())


def assert_leaves_nothing(function):
    x = torch.randn(3, 4, dtype=torch.float64)

    def use():
        function(x.clone().requires_grad_())  # Its graph is dropped unused.
        function(x.clone().requires_grad_()).sum().backward()

    use()  # This fills the caches.
    before = live_tensors()
    use()
    assert live_tensors() <= before


def pooled():
    convolutions = Conv(1, 2, 3, padding=1), nn.ReLU(), Conv(2, 2, 3, padding=1), nn.ReLU()
    head = nn.AvgPool2d(2), nn.Flatten(), Dense(2, 1)
    return nn.Sequential(nn.Unflatten(1, (1, 2, 2)), *convolutions, *head)


def uniform():
    hidden = nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 8), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(8, 1))


def normalised():
    branch = Residual(nn.LayerNorm(8), nn.ReLU(), nn.LayerNorm(8), Dense(8, 8))
    return nn.Sequential(Dense(4, 8), branch, nn.ReLU(), Dense(8, 1))


@pytest.mark.parametrize("graph_bytes", [0, sweep.GRAPH_BYTES], ids=["recomputed", "kept"])
@pytest.mark.parametrize("kind", [nn.ReLU, Erf, nn.ELU, nn.Tanh, pooled, uniform, normalised])
def test_a_limit_kernel_frees_its_graphs(kind, graph_bytes, monkeypatch):
    monkeypatch.setattr(sweep, "GRAPH_BYTES", graph_bytes)
    model = mlp(4, 8, depth=3, activation=kind) if isinstance(kind, type) else kind()
    assert_leaves_nothing(lambda x: infinite_ntk(model, x))


@pytest.mark.parametrize(
    "function",
    [
        lambda model, x: empirical_ntk(model, x),
        lambda model, x: empirical_ntk(model, x.detach(), differentiable=True),
        lambda model, x: linearize(model)(x),
        lambda model, x: linearize(model)(x.detach()),
        lambda model, x: GradientFlow(gaussian_kernel(x), torch.ones(3)).loss(1.0),
    ],
    ids=["by inputs", "by weights", "Taylor by inputs", "Taylor by weights", "flow"],
)
def test_the_other_calls_free_their_graphs(function):
    model = mlp(4, 8, depth=2, activation=nn.Tanh).double()
    assert_leaves_nothing(lambda x: function(model, x))
