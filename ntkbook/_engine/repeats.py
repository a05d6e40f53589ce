"""Gather the training rows that repeat, and decide how much of each leaves in leave-one-out."""

import numpy as np


def held_out_weights(input_of: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weight that is taken off each row's input while that row is predicted.

    A row's copies would give its target away, so they leave with it. But equal rows also arise by chance, if
    an input has several targets and the target is one that other inputs have too, such as a class. Without
    all of those only the other classes would be left, so there one measurement leaves.
    """
    _, target_of = distinct(y)
    first, pair_of = distinct(np.c_[input_of, target_of])
    copies = np.bincount(pair_of, weights)[pair_of]
    several_targets = np.bincount(input_of[first])[input_of] > 1
    shared_target = np.bincount(target_of[first])[target_of] > 1
    if (weights % 1 == 0).all() and weights.sum() < 2**53:
        # Whole weights stand for copies, so a measurement is the unit in which its target's weights come.
        units = np.zeros(len(y), np.int64)
        np.gcd.at(units, target_of, copies.astype(np.int64))
        weights = units[target_of]
    return np.where(several_targets & shared_target, weights, copies)


def distinct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first of each kind of row, and each row's kind. `np.unique` is slow on long rows."""
    seen: dict[bytes, int] = {}
    # Adding zero turns −0.0 into 0.0.
    earliest = np.array([seen.setdefault(row.tobytes(), i) for i, row in enumerate(rows + 0.0)])
    return np.unique(earliest, return_inverse=True)
