"""A figure with one or two sliders, whose frames are drawn in advance: for what is too heavy to run live."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from ntkbook._engine.progress import progress
from ntkbook.display.controls import Slider
from ntkbook.display.figures import picture, publish, render, script
from ntkbook.display.layouts import WITH_CONTROLS, layouts
from ntkbook.display.tours import Step, listing

MAX_FRAMES = 400


def player(
    fig: Figure,
    draw: Callable[..., object],
    *sliders: Slider,
    caption: str,
    alt: str,
    label: str | None = None,
    tour: Sequence[Step] = (),
    clipped: Sequence[Artist] = (),
    prompt: str = "",
    phone_columns: int | None = None,
    **named: Slider,
) -> list[Any] | None:
    """Show `fig` with sliders and a play button, which runs the first slider from its beginning.

    Args:
        fig: The figure, with its axis limits set.
        draw: Updates `fig` for one frame. It gets each slider's position: `draw(i)` or `draw(i, j)`.
        sliders: One or two, with at most 400 frames between them.
        caption: Plain text that states the conclusion.
        alt: Plain text that describes the picture.
        label: As for `show`.
        tour: As for `live`. No step may take a line that `draw` moves out of its axes.
        clipped: As for `live`.
        prompt: As for `live`.
        phone_columns: As for `show`.
        named: Sliders under the names by which steps set them: `time=Slider(...)`. They follow any others.

    Returns:
        With a tour, what `draw` returns at each step, such as the numbers that the step promises.
    """
    names = [*[""] * len(sliders), *named]
    sliders += tuple(named.values())
    sizes = [len(slider.values) for slider in sliders]
    if len(sliders) not in (1, 2) or math.prod(sizes) > MAX_FRAMES:
        raise ValueError(
            f"A player takes one or two sliders and at most {MAX_FRAMES} frames, not {sizes}."
        )
    tags: dict[str, int] = {}  # Most of a frame is as in the others, so each tag is stored once.

    def frame(position: tuple[int, ...]) -> list[int]:
        draw(*position)
        return [tags.setdefault(tag, len(tags)) for tag in render(fig, caption).split("><")]

    positions = list(itertools.product(*map(range, sizes)))
    start = [slider.start % size for slider, size in zip(sliders, sizes, strict=True)]
    frames, stills, stops, results = [], [], [], []
    for step in tour:
        step.require_names(named)
        stop = list(start)
        for name, value in step.values.items():
            stop[names.index(name)] = named[name].position(value)
        draw(*start)
        before = _lines(fig)
        results.append(draw(*stop))
        for line, points in _lines(fig).items():
            if not np.array_equal(points, before.get(line, ()), equal_nan=True):
                step.require_in_view(line, points, clipped)
        stops.append(stop)
    draw(*start)
    for _ in layouts(fig, phone_columns, WITH_CONTROLS):
        frames.append([frame(position) for position in progress(positions, "Drawing frames")])
        draw(*start)
        stills.append(render(fig, caption))
    controls = [slider.describe() for slider in sliders]
    data = {"sliders": controls, "tags": list(tags), "frames": frames, "tour": stops}
    markup = picture(stills, alt) + listing(tour, [{}] * len(tour))
    markup += script("frame", "controls", "player", data=data | {"prompt": prompt})
    publish(markup, caption=caption, kind="Slider figure", label=label)
    return results or None


def _lines(fig: Figure) -> dict[Any, np.ndarray]:
    lines: list[Any] = [line for ax in fig.axes for line in ax.lines]
    return {a: a.get_xydata().copy() for a in lines if a.get_transform() is a.axes.transData}
