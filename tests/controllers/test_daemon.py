"""Real `placerd run` processes, and what they leave behind."""

import contextlib
import os
import random
import signal
import threading
import time

import pytest

from tests.support.boards import limits_khz, make_board, set_temperature
from tests.support.cluster import problem_codes
from tests.support.fuse_sysfs import mounted, writes
from tests.support.system import placerd
from tests.support.waiting import wait_for

ALONE = {"mqtt": {"host": None}, "metrics": {"listen": None}, "control": {"period_s": 0.01}}


def governor(cluster, root, **options):
    return cluster.node("pi", board=None, hardware={"root": root}, **ALONE, **options)


@contextlib.contextmanager
def changeable_weather(tree):
    """Keeps the guard writing."""
    done, rng = threading.Event(), random.Random(0)

    def change():
        while not done.wait(0.05):
            set_temperature(tree, rng.uniform(55, 90))

    thread = threading.Thread(target=change)
    set_temperature(tree, 70)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@pytest.mark.timeout(900)
@pytest.mark.parametrize("kills", [3, pytest.param(25, marks=pytest.mark.slow)])
def test_restore_undoes_a_kill_at_any_moment(cluster, tmp_path, kernel, kills):
    tree, rng = make_board("jetson-orin-nano", tmp_path / "tree"), random.Random(kernel)
    with mounted(tree, tmp_path / "mount", kernel=kernel) as root, changeable_weather(tree):
        found, changed, start_up_s = limits_khz(root), 0, 0.0
        daemon = governor(cluster, root)
        for kill in range(kills):
            written, started_s = len(writes(tree)), time.monotonic()
            if kill:
                daemon.start()
            if kill % 3 == 2:
                time.sleep(rng.uniform(0.5, 1.1) * start_up_s)
            else:
                # Either among the first writes, or some time into the run.
                while len(writes(tree)) == written:
                    assert daemon.process.poll() is None, daemon.log
                    time.sleep(0.001)
                start_up_s = time.monotonic() - started_s
                time.sleep(rng.uniform(0, 1) * (kill % 3))
            assert daemon.stop(signal.SIGKILL) == -signal.SIGKILL
            changed += len(writes(tree)) > written
            done = placerd("restore", "-c", daemon.config_path)
            assert (done.returncode, limits_khz(root)) == (0, found), done.stderr
    print(f"{kernel} kernel: restored after {kills} kills, {changed} of them after a write")


def test_a_governor_through_a_crash_loop_a_second_start_and_a_stop(cluster, pi4):
    found, capped = limits_khz(pi4), {"policy0": (600_000, 600_000)}
    set_temperature(pi4, 90)
    daemon = governor(cluster, pi4)
    for _ in range(2):
        daemon.wait_until(lambda status: status["guard"] == "heat")
        daemon.stop(signal.SIGKILL)
        assert limits_khz(pi4) == capped
        daemon.start()
    daemon.wait_until()

    second = governor(cluster, pi4)
    assert second.process.wait(60) == 1
    assert "already running" in second.log
    assert placerd("restore", "-c", daemon.config_path).returncode == 1
    assert limits_khz(pi4) == capped

    set_temperature(pi4, 40)
    wait_for(lambda: limits_khz(pi4) == found)
    set_temperature(pi4, 90)
    wait_for(lambda: limits_khz(pi4) == capped)
    assert (daemon.stop(), limits_khz(pi4)) == (0, found)


def test_a_dry_run_reports_what_it_would_do(cluster, pi4):
    found = limits_khz(pi4)
    set_temperature(pi4, 90)
    status = governor(cluster, pi4, arguments=["--dry-run"]).wait_until(lambda s: s["shedding"])
    assert (status["dry_run"], status["guard"], problem_codes(status)) == (True, "heat", set())
    assert limits_khz(pi4) == found


def test_restore_works_beside_a_broken_config(cluster, pi4):
    found = limits_khz(pi4)
    set_temperature(pi4, 90)
    daemon = governor(cluster, pi4)
    wait_for(lambda: limits_khz(pi4) != found)
    daemon.stop(signal.SIGKILL)
    daemon.configure(control={"period_s": "soon"})
    assert "back at 600–1500 MHz" in placerd("restore", "-c", daemon.config_path).stdout
    assert limits_khz(pi4) == found


def test_restore_does_not_pass_off_a_mistyped_config_as_nothing_to_do(pi4, tmp_path):
    places = {"PLACERD_NODE_RUNTIME_DIR": str(tmp_path), "PLACERD_HARDWARE_ROOT": str(pi4)}
    done = placerd("restore", "-c", tmp_path / "typo.yaml", env=os.environ | places)
    assert (done.returncode, "typo.yaml" in done.stderr) == (78, True)
