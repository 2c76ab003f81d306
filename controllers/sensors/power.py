"""Estimates of a board's draw, for when nothing measures it."""

from placerd.core.board import PowerModel

# Rough figures for a board with nothing attached; whatever shows one calls it an estimate. The
# exponents follow from the core voltages in Thomas Kaiser's sbc-bench results: flat up to 1500 MHz
# on a Pi 4, and from 0.75 V to 0.875 V on a Pi 5.
_MODELS = {
    "Raspberry Pi 5": PowerModel(idle_w=2.7, busy_w=7.4, clock_exponent=1.7),
    "Compute Module 5": PowerModel(idle_w=2.7, busy_w=7.4, clock_exponent=1.7),
    "Raspberry Pi 4": PowerModel(idle_w=2.7, busy_w=6.4, clock_exponent=1.0),
    "Compute Module 4": PowerModel(idle_w=2.7, busy_w=6.4, clock_exponent=1.0),
    "Raspberry Pi 3": PowerModel(idle_w=1.9, busy_w=5.1, clock_exponent=1.3),
    "Raspberry Pi Zero 2": PowerModel(idle_w=0.6, busy_w=2.9, clock_exponent=1.3),
    "Orin": PowerModel(idle_w=5.0, busy_w=10.0, clock_exponent=1.7),
    "ROCK 5": PowerModel(idle_w=2.0, busy_w=11.0, clock_exponent=1.7),
}


def model_for(board_model: str, cpu_count: int = 4) -> PowerModel:
    """The model for a board of this name, or a guess from its number of CPUs."""
    for name, model in _MODELS.items():
        if name in board_model:
            return model
    return PowerModel(idle_w=3.0, busy_w=3.0 + 2.0 * cpu_count, clock_exponent=1.7)
