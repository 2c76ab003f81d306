import os
import socket

import pytest

from placerd.daemon.status.notify import Notifier


@pytest.fixture(params=["path", "abstract"])
def systemd(request, tmp_path_factory):
    path = str(tmp_path_factory.mktemp("notify") / "socket")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(path if request.param == "path" else f"\0{path}")
        listener.setblocking(False)
        yield listener, {"NOTIFY_SOCKET": path if request.param == "path" else f"@{path}"}


def heard(listener):
    messages = []
    while True:
        try:
            messages.append(listener.recv(4096).decode())
        except BlockingIOError:
            return messages


def test_a_status_is_sent_once_and_stays_on_one_line(systemd):
    listener, environ = systemd
    notifier = Notifier(environ)
    notifier.ready()
    notifier.status("cool\nMAINPID=1")
    notifier.status("cool\nMAINPID=1")
    notifier.stopping()
    assert heard(listener) == ["READY=1", "STATUS=cool\\nMAINPID=1", "STOPPING=1"]


@pytest.mark.parametrize(("pid_offset", "feeds"), [(0, 4), (1, 0)])
def test_only_its_own_watchdog_is_fed_and_not_on_every_tick(systemd, pid_offset, feeds):
    listener, environ = systemd
    pid = os.getpid() + pid_offset
    notifier = Notifier({**environ, "WATCHDOG_USEC": "8000000", "WATCHDOG_PID": str(pid)})
    for tick in range(80):
        notifier.feed_watchdog(tick / 10)
    assert heard(listener) == ["WATCHDOG=1"] * feeds


def test_a_socket_that_is_full_neither_blocks_nor_floods_the_log(systemd, caplog):
    notifier = Notifier(systemd[1])
    for count in range(2000):
        notifier.status(str(count))
    assert len(caplog.records) == 1


def test_outside_systemd_nothing_is_said(caplog):
    Notifier({}).ready()
    assert not caplog.records
