"""How long to wait before trying again."""

from collections.abc import Iterator


def delays_s(first_s: float, max_s: float) -> Iterator[float]:
    """Delays that double each time, up to `max_s`."""
    while True:
        yield first_s
        first_s = min(2 * first_s, max_s)
