import time


def wait_for(condition, *, timeout_s=60, what=None, period_s=0.02):
    """Poll until `condition()` is truthy, and return its value."""
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline_s:
            raise AssertionError(f"waited {timeout_s} s for {what or condition}")
        time.sleep(period_s)
    return value
