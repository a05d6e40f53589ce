"""Time ntkbook and Neural Tangents in turn on the same inputs, and check that their kernels agree."""

import argparse
import functools
import pickle
import subprocess
from dataclasses import dataclass
from typing import IO, Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.networks import SCALES, cnn
from benchmarks.timing import measure, row, show_time
from ntkbook import Conv, Dense, Erf, empirical_ntk_blocks, infinite_ntk, mlp

# The other methods hold a Jacobian of several GB for the wide dense networks, and are far slower there.
STRUCTURED = ("STRUCTURED_DERIVATIVES",)
BOTH = (*STRUCTURED, "JACOBIAN_CONTRACTION")
SHORT, ROUNDS = 0.2, 9  # A row on which the peer takes under so many seconds gets so many rounds.


@dataclass(frozen=True)
class Case:
    """One row. `methods` are the peer's ways to a finite kernel; with none, the kernel is the limit.

    With `gradient`, the work is the gradient by the inputs of a weighted sum of the kernel's entries.
    """

    name: str
    model: nn.Sequential
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float64
    methods: tuple[str, ...] = ()
    n2: int | None = None
    gradient: bool = False


def myrtle() -> nn.Sequential:
    """Return four ReLU convolutions, with 2 × 2 average pools after the second and third and a global one."""
    a, b, c, d = ((Conv(1, 1, 3, padding=1, **SCALES), nn.ReLU()) for _ in range(4))
    end = nn.AdaptiveAvgPool2d(1), nn.Flatten(), Dense(1, 1, **SCALES)
    return nn.Sequential(*a, *b, nn.AvgPool2d(2), *c, nn.AvgPool2d(2), *d, *end)


def cases() -> list[Case]:
    single, wide = torch.float32, functools.partial(mlp, 784, 512, depth=3)
    return [
        Case("Limit, 3 ReLU layers, 4,000 × 784", mlp(784, 1, depth=3), (4000, 784)),
        Case("Limit, 10 ReLU layers, 4,000 × 64", mlp(64, 1, depth=10), (4000, 64)),
        Case(
            "Limit, 10 ReLU layers, 4,000 × 64, float32", mlp(64, 1, depth=10), (4000, 64), single
        ),
        Case("Limit, 5 erf layers, 3,000 × 64", mlp(64, 1, depth=5, activation=Erf), (3000, 64)),
        Case("Limit, 3 conv layers, global pooling, 80 × 1×8×8", cnn(1, 1), (80, 1, 8, 8)),
        Case("Limit, 3 conv layers, flatten, 500 × 1×8×8", cnn(1, 1, pixels=64), (500, 1, 8, 8)),
        Case(
            "Finite, 784→512→512→512→1, n = 2,048, float32",
            wide(1),
            (2048, 784),
            single,
            STRUCTURED,
        ),
        Case(
            "Finite, 784→512→512→512→10, n = 256, float32", wide(10), (256, 784), single, STRUCTURED
        ),
        Case(
            "Finite, 3 conv layers of 32, pooling, 256 × 3×16×16, float32",
            cnn(3, 32),
            (256, 3, 16, 16),
            single,
            BOTH,
        ),
        Case(
            "Limit, 3 ReLU layers, 700 against 5,000 × 100",
            mlp(100, 1, depth=3),
            (700, 100),
            n2=5000,
        ),
        Case(
            "Limit, 3 GELU layers, 2,000 × 30", mlp(30, 1, depth=3, activation=nn.GELU), (2000, 30)
        ),
        Case("Limit, 3 tanh layers, 100 × 30", mlp(30, 1, depth=3, activation=nn.Tanh), (100, 30)),
        Case(
            "Limit, 2 conv layers, global pooling, 12 × 3×20×14",
            cnn(3, 1, depth=2),
            (12, 3, 20, 14),
        ),
        Case(
            "Limit, 5 conv layers, flatten, 100 × 3×32×32",
            cnn(3, 1, pixels=1024, depth=5),
            (100, 3, 32, 32),
        ),
        Case("Limit, Myrtle: 4 conv layers, 3 pools, 10 × 1×28×28", myrtle(), (10, 1, 28, 28)),
        Case("Limit, 3 ReLU layers, 300 × 64", mlp(64, 1, depth=3), (300, 64)),
        Case("Limit, 3 ReLU layers, 10 × 64", mlp(64, 1, depth=3), (10, 64)),
        Case("Finite, 784→512→512→512→1, n = 10, float32", wide(1), (10, 784), single, BOTH),
    ]


def gradient_cases() -> list[Case]:
    case = functools.partial(Case, gradient=True)
    return [
        case("Gradient, 3 ReLU layers, 2,000 × 784", mlp(784, 1, depth=3), (2000, 784)),
        case("Gradient, 10 ReLU layers, 2,000 × 64", mlp(64, 1, depth=10), (2000, 64)),
        case("Gradient, 5 erf layers, 2,000 × 64", mlp(64, 1, depth=5, activation=Erf), (2000, 64)),
        case(
            "Gradient, 3 GELU layers, 2,000 × 30",
            mlp(30, 1, depth=3, activation=nn.GELU),
            (2000, 30),
        ),
        case(
            "Gradient, 3 ReLU layers, 100 against 5,000 × 784",
            mlp(784, 1, depth=3),
            (100, 784),
            n2=5000,
        ),
        case("Gradient, 3 conv layers, flatten, 300 × 1×8×8", cnn(1, 1, pixels=64), (300, 1, 8, 8)),
        case("Gradient, Myrtle, 3 × 1×28×28", myrtle(), (3, 1, 28, 28)),
    ]


def describe(layer: nn.Module, dtype: torch.dtype) -> dict[str, Any]:
    """Return a layer as plain data."""
    if not isinstance(layer, Dense | Conv):
        return {"kind": type(layer).__name__}
    arrays = {name: p.detach().to(dtype).numpy() for name, p in layer.named_parameters()}
    return {"kind": type(layer).__name__, "w_std": layer.w_std, "b_std": layer.b_std, **arrays}


class Pickler(pickle.Pickler):
    """Sends arrays in a form that the peer's NumPy 1 can read."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return np.ndarray, (value.shape, value.dtype.str, bytearray(value.tobytes()))
        return NotImplemented


def compare(case: Case, jobs: IO[bytes], answers: IO[bytes]) -> None:
    x1 = torch.randn(case.shape, dtype=case.dtype)
    x2 = None if case.n2 is None else torch.randn(case.n2, *case.shape[1:], dtype=case.dtype)
    layers = [describe(layer, case.dtype) for layer in case.model]
    weights = torch.randn(len(x1), case.n2 or len(x1), dtype=case.dtype) if case.gradient else None
    job = {
        "layers": layers,
        "x1": x1.numpy(),
        "x2": None if x2 is None else x2.numpy(),
        "methods": case.methods,
        "weights": None if weights is None else weights.numpy(),
    }

    def kernel() -> Tensor:
        if case.methods:
            return empirical_ntk_blocks(case.model, x1, x2)
        return infinite_ntk(case.model, x1, x2, dtype=case.dtype)

    def gradient() -> Tensor:
        x = x1.detach().requires_grad_()
        return torch.autograd.grad(infinite_ntk(case.model, x, x2, dtype=case.dtype), x, weights)[0]

    # The machine's load drifts by more than a short call can average out, so those take turns several times.
    rounds: list[tuple[float, float]] = []
    while not rounds or (rounds[0][0] < SHORT and len(rounds) < ROUNDS):
        Pickler(jobs).dump(job)
        jobs.flush()
        peer_seconds, peer_kernel = pickle.load(answers)
        seconds, ours = measure(gradient if case.gradient else kernel)
        rounds.append((peer_seconds, seconds))
    peer_seconds, seconds = np.median(rounds, axis=0)
    cost = [f"{seconds / measure(kernel, seconds=0.5)[0]:.1f}×"] if case.gradient else []
    gap = float(np.abs(ours.numpy() - peer_kernel).max() / np.abs(peer_kernel).max())
    # The peer's 50-point rule for tanh, and its float32 arccos near the diagonal, keep about three digits.
    if not gap < (1e-2 if case.dtype == torch.float32 or "tanh" in case.name else 1e-6):
        raise RuntimeError(f"{case.name}: the results differ by {gap:.1e} of the largest entry.")
    row(
        case.name,
        show_time(peer_seconds),
        show_time(seconds),
        f"{peer_seconds / seconds:.2g}×",
        f"{gap:.0e}",
        *cost,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the interpreter of the peer's environment")
    parser.add_argument("--only", default="", help="run the rows whose name contains this")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    columns = "Work", "Neural Tangents", "ntkbook", "Speed-up", "Largest gap"
    command = [arguments.python, "-m", "benchmarks.neural_tangents_worker"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        for table, extra in ((cases(), []), (gradient_cases(), ["Over the kernel alone"])):
            row(*columns, *extra, header=True)
            for case in table:
                if arguments.only in case.name:
                    compare(case, cast(IO[bytes], worker.stdin), cast(IO[bytes], worker.stdout))


if __name__ == "__main__":
    main()
