"""A small dense simplex solver. SciPy's would take longer to call than a decision may last."""

import functools
from typing import NamedTuple

import numpy as np

from placerd.core.cost.estimators import Floats

TOLERANCE = 1e-7
# A few pivots a row are usual. Stopping early still leaves a feasible answer.
PIVOTS_PER_ROW = 8


class Solution(NamedTuple):
    amounts: dict[int, float]
    """By column; at most one entry for each row, and none that is zero."""
    prices: Floats
    """By row, what a little more of it would add to the value."""


def maximise(values: Floats, usage: Floats) -> Solution:
    """The most of `values @ x` with `usage @ x <= 1` and `x >= 0`.

    No entry of `usage` is negative, and each column has one that is positive.
    """
    rows, columns = usage.shape
    # In units of all that a column can do alone, the first pivot is the best single column.
    scales = 1 / usage.max(axis=0)
    tableau = np.zeros((rows + 1, columns + rows + 1))
    np.multiply(usage, scales, out=tableau[:rows, :columns])
    np.multiply(values, scales, out=tableau[rows, :columns])
    tableau[:rows, columns:] = _slack_and_limits(rows)
    gains, remaining = tableau[rows, :-1], tableau[:rows, -1]
    basis = list(range(columns, columns + rows))
    for _ in range(PIVOTS_PER_ROW * rows):
        entering = int(gains.argmax())
        if gains[entering] <= TOLERANCE:
            break
        column = tableau[:, entering].copy()
        limits = [
            (left / rate, row)
            for row, (left, rate) in enumerate(
                zip(remaining.tolist(), column.tolist(), strict=False)
            )
            if rate > TOLERANCE
        ]
        if not limits:
            break
        leaving = min(limits)[1]
        pivot_row = tableau[leaving] / column[leaving]
        tableau -= column[:, None] * pivot_row
        tableau[leaving] = pivot_row
        basis[leaving] = entering
    amounts = {
        column: amount * float(scales[column])
        for column, amount in zip(basis, remaining.tolist(), strict=True)
        if column < columns and amount > TOLERANCE
    }
    return Solution(amounts, -gains[columns:])


@functools.cache
def _slack_and_limits(rows: int) -> Floats:
    return np.hstack((np.eye(rows), np.ones((rows, 1))))
