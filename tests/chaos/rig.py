"""A head, two peers and Mosquitto, each on its own host, with every way to hurt them."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil

from tests.chaos.lan import Lan
from tests.support.cluster import Cluster
from tests.support.models import tiny_cnn
from tests.support.system import unavailable
from tests.support.waiting import wait_for

HEAD, PEERS = "head", ("left", "right")
YEAR_S = 365 * 24 * 3600


class Rig(contextlib.ExitStack):
    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.lan = stack.enter_context(Lan("broker", HEAD, *PEERS))
            broker = self.lan.hosts["broker"]
            disks = stack.enter_context(contextlib.ExitStack())
            self.cluster = stack.enter_context(Cluster(host=broker.host, prefix=broker.prefix))
            self.model = tiny_cnn(self.cluster.folder / "tiny.onnx")
            self.state = {name: disks.enter_context(_small_disk()) for name in (HEAD, *PEERS)}
            self.nodes = {name: self._start(name) for name in (HEAD, *PEERS)}
            self.head = self.nodes[HEAD]
            self.push(stack.pop_all())
        return self

    def _start(self, name):
        self._clock_file(name).write_text("+0")
        return self.cluster.node(
            name,
            prefix=self.lan.hosts[name].prefix,
            environment={
                "LD_PRELOAD": _libfaketime(),
                "PYTHONPATH": str(Path(__file__).parent / "site"),
                "FAKETIME_TIMESTAMP_FILE": str(self._clock_file(name)),
                "FAKETIME_CACHE_DURATION": "1",
                "FAKETIME_DONT_FAKE_MONOTONIC": "1",
                "FAKETIME_FORCE_MONOTONIC_FIX": "0",
            },
            node={"state_dir": self.state[name]},
            control={"period_s": 1.0},
            pipeline={"model": self.model if name == HEAD else None},
            cluster={"listen": "0.0.0.0:10848"},
        )

    def _clock_file(self, name):
        return self.cluster.folder / f"{name}.faketime"

    def _worker_pid(self, name):
        return self.nodes[name].wait_until(lambda status: status["worker_pid"])["worker_pid"]

    # Each fault below is a generator: it does the harm, yields, and then mends it.

    def peer_killed(self, peer):
        self.nodes[peer].stop(signal.SIGKILL)
        yield
        self.nodes[peer].start()

    def peer_frozen(self, peer):
        yield from _frozen(self.nodes[peer].process.pid, self._worker_pid(peer))

    def worker_killed(self, name):
        os.kill(self._worker_pid(name), signal.SIGKILL)
        yield

    def worker_frozen(self, name):
        yield from _frozen(self._worker_pid(name))

    def broker_killed(self, _name):
        self.cluster.broker.stop()
        yield
        self.cluster.broker.start()

    def broker_frozen(self, _name):
        yield from _frozen(self.cluster.broker.process.pid)

    def partition(self, name):
        host = self.lan.hosts[name].host
        with self.lan.dropping(f"ip saddr {host}", f"ip daddr {host}"):
            yield

    def deaf(self, name):
        with self.lan.dropping(f"ip daddr {self.lan.hosts[name].host}"):
            yield

    def mute(self, name):
        with self.lan.dropping(f"ip saddr {self.lan.hosts[name].host}"):
            yield

    def peers_parted(self, _name):
        hosts = ", ".join(self.lan.hosts[peer].host for peer in PEERS)
        with self.lan.dropping(f"ip saddr {{ {hosts} }} ip daddr {{ {hosts} }}"):
            yield

    def packet_loss(self, _name):
        with self.lan.dropping("ether type ip numgen random mod 100 < 10"):
            yield

    def disk_full(self, name):
        """With its caches gone and its worker restarted, the node has to write."""
        self._empty_caches(name)
        filler = self.state[name] / "filler"
        with contextlib.suppress(OSError), filler.open("wb", buffering=0) as file:
            while True:
                file.write(bytes(4096))
        yield from self.worker_killed(name)
        filler.unlink()

    def disk_read_only(self, name):
        self._empty_caches(name)
        # The disk is busy for as long as the worker has its deleted model open.
        os.kill(self._worker_pid(name), signal.SIGKILL)
        remount = ["mount", "-o", "remount,ro", self.state[name]]
        wait_for(lambda: subprocess.run(remount, capture_output=True, check=False).returncode == 0)
        yield
        subprocess.run(["mount", "-o", "remount,rw", self.state[name]], check=True)

    def clock_jump(self, name):
        """Each jump is to the other side of today, and stays."""
        ahead = self._clock_file(name).read_text() == f"+{20 * YEAR_S}"
        offset = self.cluster.folder / "offset"
        offset.write_text(f"-{40 * YEAR_S}" if ahead else f"+{20 * YEAR_S}")
        offset.replace(self._clock_file(name))
        yield

    def _empty_caches(self, name):
        for folder in self.state[name].iterdir():
            shutil.rmtree(folder, ignore_errors=True)


def _frozen(*pids):
    processes = [psutil.Process(pid) for pid in pids]
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):  # Its daemon may have replaced it.
                process.resume()


@contextlib.contextmanager
def _small_disk():
    with tempfile.TemporaryDirectory(prefix="placerd-state-") as folder:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", folder], check=True)
        try:
            yield Path(folder)
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)


def _libfaketime():
    found = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
    return str(found or unavailable("needs the system package libfaketime"))
