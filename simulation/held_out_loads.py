"""The changing loads that policies are judged on. Do not change them to suit a policy.

Each imitates a scene in front of a camera. They are made up, and training draws none of them.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from placerd.simulation.traces import Trace

LENGTH_S = 600
STEP_S = 0.5

Rates = NDArray[np.float64]
_TIMES_S = np.arange(0, LENGTH_S, STEP_S, dtype=np.float64)


def _visits(starts_s: Rates, lengths_s: Rates) -> Rates:
    """How many visits are under way at each moment."""
    since_s = _TIMES_S[:, None] - starts_s
    counts: Rates = ((since_s >= 0) & (since_s < lengths_s)).sum(axis=1, dtype=np.float64)
    return counts


def pavement(rng: np.random.Generator) -> Rates:
    """A slow watch, and a passer-by for about 6 s in every 16."""
    starts_s = np.arange(8.0, LENGTH_S, 16.0)
    starts_s += rng.uniform(-3, 3, len(starts_s))
    return np.where(_visits(starts_s, rng.uniform(4, 8, len(starts_s))), 1.0, 0.1)


def doorbell(rng: np.random.Generator) -> Rates:
    """Nothing at all for up to a minute, and then a caller."""
    starts_s = np.cumsum(rng.uniform(20, 70, 30))
    return np.minimum(_visits(starts_s, rng.uniform(4, 12, 30)), 1.0)


def crossing(rng: np.random.Generator) -> Rates:
    """A traffic light: every 45 s a queue sets off at once, and thins out."""
    cycles, since_s = np.divmod(_TIMES_S + rng.uniform(0, 45), 45)
    queues = rng.uniform(0.5, 1, LENGTH_S)[cycles.astype(int)]
    rates: Rates = 0.05 + queues * np.minimum(1, np.exp((5 - since_s) / 6))
    return rates


def shop(rng: np.random.Generator) -> Rates:
    """Customers come at random, and each adds frames while in view."""
    return 0.2 + _visits(rng.uniform(-20, LENGTH_S, 90), rng.exponential(8, 90))


def feeder(rng: np.random.Generator) -> Rates:
    """Birds come in flocks, and each stays for a second or two."""
    starts_s = (np.cumsum(rng.uniform(25, 60, 24))[:, None] - rng.uniform(0, 20, (24, 6))).ravel()
    return np.minimum(_visits(starts_s, rng.uniform(0.7, 2.5, len(starts_s))), 1.0)


def yard(rng: np.random.Generator) -> Rates:
    """Wind in the trees swells and fades, and now and then a lorry fills the picture."""
    wind = 0.25 + 0.2 * np.sin(_TIMES_S / 20 + rng.uniform(0, 7))
    lorries = _visits(np.cumsum(rng.uniform(30, 80, 20)), rng.uniform(8, 20, 20))
    return np.where(lorries, 1.0, wind * rng.uniform(0.7, 1.3, len(_TIMES_S)))


SCENES: tuple[Callable[[np.random.Generator], Rates], ...] = (
    pavement,
    doorbell,
    crossing,
    shop,
    feeder,
    yard,
)


def held_out_loads(seed: int) -> tuple[Trace, ...]:
    """One for each scene, on no particular scale."""
    return tuple(
        Trace.evenly(scene(np.random.default_rng((seed, index, 1))), STEP_S)
        for index, scene in enumerate(SCENES)
    )
