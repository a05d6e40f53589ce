"""A live figure's functions under one combination of its choices: traced, tried, and run for the still."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from matplotlib.lines import Line2D
from torch import Tensor

from ntkbook.display.artists import arrange, corners
from ntkbook.display.controls import Choice, Control, Points
from ntkbook.display.programs import numbers
from ntkbook.display.tours import Step
from ntkbook.display.tracing import FixedSigns, trace

TRIAL_STEPS = 3
TRIAL_SAMPLES = 60  # About how many numbers of each result are kept, to check the page against.


@dataclass(frozen=True)
class Training:
    """An iteration that runs in the page, and starts again whenever a control changes.

    Attributes:
        start: `start(**controls)` returns the first state, a tuple of tensors.
        step: `step(state, **controls)` returns the next.
        steps: How many to take. The still shows the last state.
        trails: Lines that are given one point a frame, or k for k trails, and keep the earlier ones.
    """

    start: Callable[..., Sequence[Tensor]]
    step: Callable[..., Sequence[Tensor]]
    _: KW_ONLY
    steps: int
    trails: Sequence[Line2D] = ()


class Variant:
    """The author's functions, rewritten to take the controls' tensors and then the state's, in a row."""

    def __init__(
        self,
        update: Callable[..., Mapping[Any, Any]],
        training: Training | None,
        controls: Mapping[str, Control],
        settings: Mapping[str, Tensor],
    ) -> None:
        self.training, self.controls, self.keys = training, controls, list[Any]()
        inputs = list(settings.values())
        options = {
            name: list(control.options.values())[int(settings[name])]
            for name, control in controls.items()
            if isinstance(control, Choice)
        }

        def call(function: Callable[..., Any], tensors: Sequence[Tensor]) -> Any:
            state = tensors[len(controls) :]
            named = dict(zip(controls, tensors, strict=False)) | options
            return function(state, **named) if state else function(**named)

        def draw(*tensors: Tensor) -> list[Tensor]:
            results = call(update, tensors)
            self.keys = list(results)
            return [arrange(key, value) for key, value in results.items()]

        self.functions: dict[str, Any] = {"draw": draw}
        state: list[Tensor] = []
        if training:
            self.functions["start"] = lambda *tensors: list(call(training.start, tensors))
            self.functions["step"] = lambda *tensors: list(call(training.step, tensors))
            state = self.functions["start"](*inputs)
            after = self.functions["step"](*inputs, *state)
            if [part.shape for part in after] != [part.shape for part in state]:
                raise ValueError("A training step must keep the shapes of the state.")
        self.graphs = {
            role: trace(function, inputs if role == "start" else inputs + state)
            for role, function in self.functions.items()
        }

    def check(self, settings: Mapping[str, Tensor]) -> str:
        """Try a setting. Return it as JSON with PyTorch's results, which the page must reproduce."""
        with FixedSigns():
            (expected,) = self._run(self.functions, settings, [TRIAL_STEPS])
        (traced,) = self._run(self.graphs, settings, [TRIAL_STEPS])
        for key, wanted, got in zip(self.keys, expected, traced, strict=True):
            # The x and the y of a line are each held to their own scale.
            parts = (wanted.shape[0] if wanted.ndim == 3 else 1, -1)
            gap, size = (x.reshape(parts).abs().amax(1) for x in (wanted - got, wanted))
            if (gap > torch.finfo().eps ** 0.4 * (size + 1e-3)).any():
                raise ValueError(
                    f"The page would not follow PyTorch for {key}. Keep every step in tensors, with no "
                    "NumPy, `tolist` or `torch.tensor([...])` of a control, and do not depend on "
                    "the basis that `eigh` picks for equal eigenvalues."
                )
        strides = [result.numel() // TRIAL_SAMPLES | 1 for result in expected]
        results = [numbers(r.flatten()[::s]) for r, s in zip(expected, strides, strict=True)]
        trial: dict = {"settings": {name: numbers(setting) for name, setting in settings.items()}}
        trial["steps"] = TRIAL_STEPS if self.training else 0
        return json.dumps(trial | {"strides": strides, "results": results})

    def still(self, settings: Mapping[str, Tensor]) -> list[Tensor]:
        """Return the artists' data at a setting, after all of the training."""
        steps, trails = (self.training.steps, self.training.trails) if self.training else (0, ())
        marks = np.r_[np.geomspace(1, steps + 1, 80) - 1, np.linspace(0, steps, 80)]
        drawn_at = np.unique(marks.round().astype(int)).tolist() if trails else [steps]
        frames = self._run(self.graphs, settings, drawn_at)
        return [
            torch.stack([data.flatten(1) for data in history], -1) if key in trails else history[-1]
            for key, *history in zip(self.keys, *frames, strict=True)
        ]

    def visit(self, step: Step, settings: Mapping[str, Tensor], clipped: Any) -> dict[str, float]:
        """Refuse a step of a tour that takes anything out of its axes, and return its read-outs."""
        results = dict(zip(self.keys, self.still(settings), strict=True))
        for name, control in self.controls.items():
            if isinstance(control, Points):
                step.require_in_view(control.line, settings[name].numpy(), ())
        for key, data in results.items():
            if data.ndim == 3:
                step.require_in_view(key, corners(key, data), clipped)
        return {key: data.item() for key, data in results.items() if isinstance(key, str)}

    def _run(
        self, functions: Mapping[str, Any], settings: Mapping[str, Tensor], marks: list[int]
    ) -> list[list[Tensor]]:
        """Return what is drawn after each of the given numbers of steps. The last must be finite."""
        inputs, frames = list(settings.values()), []
        state = functions["start"](*inputs) if self.training else []
        for steps in np.diff(marks, prepend=0):
            for _ in range(steps if self.training else 0):
                state = functions["step"](*inputs, *state)
            frames.append(functions["draw"](*inputs, *state))
        for key, result in zip(self.keys, frames[-1], strict=True):
            if not result.isfinite().all():
                at = {name: s.tolist() for name, s in settings.items() if s.numel() < 40}
                raise ValueError(f"The data of {key} are not finite at {at}. Add a ridge or clamp.")
        return frames
