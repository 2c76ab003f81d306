import time

from placerd.pipeline.runtime.cpu_allowance import MAX_SAVED_S, CpuAllowance


def burn(cpu_s=0.02):
    """Returns when it began."""
    began_s, ends_s = time.monotonic(), time.process_time() + cpu_s
    while time.process_time() < ends_s:
        pass
    return began_s


def test_work_does_not_start_until_earlier_work_is_paid_for():
    allowance = CpuAllowance()
    allowance.limit(0.2)
    starts_s = [allowance.run(burn) for _ in range(5)]
    assert starts_s[-1] - starts_s[0] >= 4 * 0.02 / 0.2 - MAX_SAVED_S - 0.01
