"""A user's own reward, named as `file.py:function`."""

import functools
import math
import numbers

from placerd.core.errors import PlacerdError
from placerd.core.objectives import RewardFunction
from placerd.core.observation import Observation
from placerd.support.user_code import blamed_on, load_function


@functools.cache
def load_reward(spec: str) -> RewardFunction:
    """The function, which raises PlacerdError unless it gives a finite number."""
    if not spec.rpartition(":")[0].endswith(".py"):
        raise PlacerdError(f"a reward is named as file.py:function, not {spec!r}")
    function = load_function(spec)

    def checked(observation: Observation) -> float:
        with blamed_on(spec):
            value = function(observation)
        if not (isinstance(value, numbers.Real) and math.isfinite(value)):
            raise PlacerdError(f"{spec} must return a finite number, not {value!r}")
        return float(value)

    return checked
