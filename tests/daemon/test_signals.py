import signal
from pathlib import Path

from tests.support.waiting import wait_for

ALONE = {"mqtt": {"host": None}}


def catches_sighup(pid):
    caught = Path(f"/proc/{pid}/status").read_text().partition("SigCgt:")[2].split()[0]
    return int(caught, 16) & 1 << signal.SIGHUP - 1


def test_a_stop_is_not_lost_in_a_flood_of_reloads(cluster):
    node = cluster.node("pi", **ALONE)
    node.wait_until()
    node.configure(control={"objective": "energy"})
    for _ in range(100_000):
        node.process.send_signal(signal.SIGHUP)
    node.wait_until(lambda status: status["objective"] == "energy")
    for number in [signal.SIGHUP] * 100_000 + [signal.SIGTERM] + [signal.SIGHUP] * 10_000:
        node.process.send_signal(number)
    assert node.process.wait(60) == 0
    assert "Exception" not in node.log


def test_a_reload_may_come_before_the_libraries_are_loaded(cluster, tmp_path):
    slow_import = f"open({str(tmp_path / 'asked')!r}, 'w').close(); import time; time.sleep(60)"
    (tmp_path / "psutil.py").write_text(slow_import)
    node = cluster.node("pi", environment={"PYTHONPATH": str(tmp_path)}, **ALONE)
    wait_for((tmp_path / "asked").exists)
    caught = catches_sighup(node.process.pid)
    node.process.kill()
    assert caught
