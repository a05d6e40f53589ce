"""State a result in a notebook, and fail if the experiment does not bear it out."""

import hashlib
import html
import math
import sys
from decimal import ROUND_HALF_UP, Context

import numpy as np
from torch import Tensor

from ntkbook._engine.inputs import Data, require_positive

_BOX = "margin:0.5em 0;padding:0.4em 0.8em;border-left:3px solid {0};background:{0}14"
_strict = True


class ClaimError(AssertionError):
    """A measured value lies outside the bound that was claimed for it."""


def claim(
    statement: str,
    value: Data,
    *,
    near: float | None = None,
    within: float | None = None,
    above: float | None = None,
    below: float | None = None,
    says: str | None = None,
) -> None:
    """Check `value` against a bound, and show the statement, the bound and the measurement.

    Give `near` with `within`, or else `above`, `below` or both; those two are strict. If `value` has
    several entries, each must satisfy the bound. The plain-text form of the output leaves the measurement
    out, so that it is the same on every machine.

    A claim is one quiet line. For one of a chapter's main results, give `says`: the finding as a plain
    sentence with its measured numbers, which is shown prominently if the claim holds.

    Outside a notebook the line is printed.

    Raises:
        ClaimError: An entry is outside the bound or is NaN, unless `keep_going` was called.
    """
    values = _floats(value)
    if values.size == 0:
        raise ValueError(f"There is no value to check for: {statement}")
    given = {"near": near, "within": within, "above": above, "below": below}
    limits = {word: float(limit) for word, limit in given.items() if limit is not None}
    holds, edges = _check(values, limits)
    ends = [values.min(), values.max()]
    digits = 4 if holds else _telling_digits(ends, edges)
    bound = _bound(limits, 4 if holds else max(digits, 10))
    measured = " to ".join(dict.fromkeys(_number(end, digits) for end in ends))
    if not holds:
        finding = f"{statement}: expected {bound}, measured {measured}."
        if _strict:
            raise ClaimError(finding)
        lead = "This claim does not hold here."
        advice = "That is normal after a change to the code, and the notebook goes on."
        markup = f"<strong>✗ {lead}</strong> {html.escape(finding)}{_small(advice)}"
        plain = f"{lead} {finding} {advice}"
        return _show(plain, plain, markup, f'style="{_BOX.format("#d55e00")}"', {})

    anchor = "claim-" + hashlib.sha256(statement.encode()).hexdigest()[:8]
    line = f"✓ {statement} (expected {bound}; measured {measured})"
    result = f"<strong>Result.</strong> {html.escape(says)}" if says else ""
    _show(
        f"Checked: {statement} ({bound})",
        f"Checked: {statement} (expected {bound}; measured {measured})",
        result + _small(line),
        f'id="{anchor}" style="{_BOX.format("#009e73") if says else "margin:0.15em 0"}"',
        {"claim": {"statement": statement, "bound": bound, "measured": measured, "anchor": anchor}},
    )


def keep_going(enabled: bool = True) -> None:
    """From now on, show a claim that fails as a finding, and do not raise. Readers' notebooks call this."""
    global _strict
    _strict = not enabled


def digest(value: Data) -> str:
    """Return a short code for numbers rounded to three significant digits; under 5e-10 counts as zero.

    A problem set compares codes, so that a student can check a numerical answer without seeing it.
    """
    context = Context(prec=3, rounding=ROUND_HALF_UP)
    # Rounding twice lets 0.3125, 0.31249999999 and 0.313 agree.
    rounded = [float(context.create_decimal(f"{v:.9f}")) + 0.0 for v in _floats(value).flat]
    return hashlib.sha256(repr(rounded).encode()).hexdigest()[:8]


def _floats(value: Data) -> np.ndarray:
    plain = value.detach().cpu().double() if isinstance(value, Tensor) else value
    return np.asarray(plain, dtype=float)


def _check(values: np.ndarray, limits: dict[str, float]) -> tuple[bool, list[float]]:
    """Return whether every value meets the bound, and the edges of the range that it allows."""
    if limits.keys() == {"near", "within"}:
        near, within = limits.values()
        require_positive(within, "within", or_zero=True)
        return bool((abs(values - near) <= within).all()), [near - within, near + within]
    edges = list(limits.values())
    if limits.keys() - {"above", "below"} or not edges or not all(map(math.isfinite, edges)):
        raise TypeError("A claim needs near and within, or else a finite above, below or both.")
    low, high = limits.get("above", -math.inf), limits.get("below", math.inf)
    return bool(((low < values) & (values < high)).all()), edges


def _telling_digits(ends: list[float], edges: list[float]) -> int:
    """Return the number of digits, at least four, at which no measurement looks like an edge."""
    pairs = [(end, edge) for end in ends for edge in edges if end != edge]
    return next(n for n in range(4, 18) if all(_number(a, n) != _number(b, n) for a, b in pairs))


def _bound(limits: dict[str, float], digits: int) -> str:
    texts = {word: _number(limit, digits) for word, limit in limits.items()}
    if "near" in limits:
        return " ± ".join(texts.values()) if limits["within"] else f"exactly {texts['near']}"
    return " and ".join(f"{word} {text}" for word, text in texts.items())


def _number(value: float, digits: int) -> str:
    return f"{float(value):.{digits}g}".replace("e-0", "e-").replace("e+0", "e").replace("-", "−")


def _small(text: str) -> str:
    return f'<div style="font-size:0.82em;opacity:0.8">{html.escape(text)}</div>'


def _show(plain: str, printed: str, markup: str, attributes: str, metadata: dict) -> None:
    """Display in the running notebook. A script prints, and needs no IPython."""
    ipython = sys.modules.get("IPython")
    if ipython is None or ipython.get_ipython() is None:
        # A Windows pipe cannot encode a minus sign or a Greek letter.
        encoding = sys.stdout.encoding or "utf-8"
        return print(printed.encode(encoding, "backslashreplace").decode(encoding))
    markup = f'<div class="ntk-claim tex2jax_ignore mathjax_ignore" {attributes}>{markup}</div>'
    ipython.display.display({"text/plain": plain, "text/html": markup}, metadata=metadata, raw=True)
