"""What an idle control process costs, and how punctual its ticks are.

Real `placerd run` processes watch a Pi 4's sysfs tree, kept as plain files, and a vcgencmd that is
a shell script. Exits with 1 if a process is over its budget.
"""

import argparse
import statistics
import sys
import time
from itertools import pairwise

import psutil

from tests.support.boards import fake_program
from tests.support.cluster import Cluster
from tests.support.models import tiny_cnn

MAX_CPU_PERCENT = 1.0
MAX_RSS_MB = 70.0

VCGENCMD = (
    "case $1 in get_throttled) echo throttled=0x0;; *) echo 'frequency(48)=1100000000';; esac"
)

# Each tick begins by opening the temperature's file, which an audit hook can time from within.
TICK_RECORDER = """
import atexit, os, sys, time
ticks = []
def hook(event, arguments):
    if event == "open" and str(arguments[0]).endswith("thermal_zone0/temp"):
        ticks.append(time.monotonic())
sys.addaudithook(hook)
atexit.register(lambda: open(os.environ["TICKS_FILE"], "w").write(" ".join(map(str, ticks))))
"""


def start(cluster, name, period_s, **options):
    vcgencmd = fake_program(cluster.folder / "vcgencmd", VCGENCMD)
    return cluster.node(
        name, control={"period_s": period_s}, hardware={"vcgencmd": vcgencmd}, **options
    )


def cpu_s(daemon):
    """vcgencmd's time is included, as that of children that have ended."""
    return sum(psutil.Process(daemon.process.pid).cpu_times()[:4])


def files(daemon):
    """The daemon's state, runtime folder, board and log."""
    statuses = {path: path.lstat() for path in daemon.folder.rglob("*")}
    return {(path, status.st_mtime_ns, status.st_size) for path, status in statuses.items()}


def counters(daemon):
    written = psutil.Process(daemon.process.pid).io_counters().write_bytes
    return cpu_s(daemon), written, len(daemon.log), files(daemon)


def measure_idle(ticks, settle_s):
    """Prints a row for each role, and returns whether all kept to the budget."""
    with Cluster() as cluster:
        model = cluster.folder / "model.onnx"
        tiny_cnn(model)
        daemons = [
            start(cluster, "governor", 1.0, mqtt={"host": None}),
            start(cluster, "peer", 1.0),
            start(cluster, "head", 1.0, pipeline={"model": model}),
        ]
        daemons[-1].wait_for_peers("peer")
        time.sleep(settle_s)
        before, started_s = [counters(daemon) for daemon in daemons], time.monotonic()
        time.sleep(ticks)
        elapsed_s = time.monotonic() - started_s
        print(f"{ticks} quiet ticks of 1 s\n")
        print(
            "| Role | CPU, % of a core | RSS, MB | Bytes to disk | Files changed | Bytes to log |"
        )
        print("|---|---|---|---|---|---|")
        rows = [report_idle(*pair, elapsed_s) for pair in zip(daemons, before, strict=True)]
        return all(rows)


def report_idle(daemon, before, elapsed_s):
    used_s, written, logged, changed = (
        a - b for a, b in zip(counters(daemon), before, strict=True)
    )
    percent = 100 * used_s / elapsed_s
    rss_mb = psutil.Process(daemon.process.pid).memory_info().rss / 1e6
    print(
        f"| {daemon.name} | {percent:.2f} | {rss_mb:.1f} | {written} | {len(changed)} | {logged} |"
    )
    return (
        percent <= MAX_CPU_PERCENT and rss_mb <= MAX_RSS_MB and not (written or logged or changed)
    )


def measure_jitter(period_s, seconds):
    with Cluster() as cluster:
        (cluster.folder / "sitecustomize.py").write_text(TICK_RECORDER)
        ticks_file = cluster.folder / "ticks"
        environment = {"PYTHONPATH": str(cluster.folder), "TICKS_FILE": str(ticks_file)}
        daemon = start(cluster, "pi", period_s, mqtt={"host": None}, environment=environment)
        daemon.wait_until()
        time.sleep(1)
        before_s, started_s = cpu_s(daemon), time.monotonic()
        time.sleep(seconds)
        percent, ended_s = 100 * (cpu_s(daemon) - before_s) / seconds, time.monotonic()
        daemon.stop()
        ticks_s = [t for t in map(float, ticks_file.read_text().split()) if started_s < t < ended_s]
    errors_ms = sorted(1000 * abs(b - a - period_s) for a, b in pairwise(ticks_s))
    median_ms, p99_ms = statistics.median(errors_ms), errors_ms[int(0.99 * len(errors_ms))]
    print(
        f"| {period_s:g} s | {len(ticks_s)} | {median_ms:.3f} | {p99_ms:.3f} "
        f"| {errors_ms[-1]:.3f} | {percent:.2f} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ticks", type=int, default=100)
    parser.add_argument("--settle-s", type=float, default=20, help="before the quiet ticks")
    parser.add_argument("--jitter-s", type=float, default=60, help="at each period")
    options = parser.parse_args()
    within_budget = measure_idle(options.ticks, options.settle_s)
    print("\nHow far the gaps between ticks are from the period, in ms\n")
    print("| Period | Ticks | Median | 99th percentile | Worst | CPU, % of a core |")
    print("|---|---|---|---|---|---|")
    for period_s in (0.01, 1.0):
        measure_jitter(period_s, options.jitter_s)
    sys.exit(0 if within_budget else 1)


if __name__ == "__main__":
    main()
