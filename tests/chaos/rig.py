"""A head, two peers and Mosquitto, each on its own host, with every way to hurt them."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from placerd.pipeline import Client, FrameError
from tests.chaos.lan import Lan
from tests.compat.versions import present
from tests.support.boards import set_temperature
from tests.support.cluster import Cluster
from tests.support.models import random_frame, tiny_cnn
from tests.support.system import unavailable
from tests.support.waiting import wait_for

HEAD, PEERS = "head", ("left", "right")
PICTURES_PER_FAULT = 30
YEAR_S = 365 * 24 * 3600


class Rig(contextlib.ExitStack):
    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.lan = stack.enter_context(Lan("broker", HEAD, *PEERS))
            broker = self.lan.hosts["broker"]
            disks = stack.enter_context(contextlib.ExitStack())
            self.cluster = stack.enter_context(Cluster(host=broker.host, prefix=broker.prefix))
            self.model = tiny_cnn(self.cluster.folder / "tiny.onnx")
            self.pictures = self.cluster.folder / "pictures"
            self.pictures.mkdir()
            self.state = {name: disks.enter_context(_small_disk()) for name in (HEAD, *PEERS)}
            self.nodes = {name: self._start(name) for name in (HEAD, *PEERS)}
            self.head = self.nodes[HEAD]
            self.push(stack.pop_all())
        return self

    def version_of(self, _name):
        return present()

    def sections_of(self, name):
        own = {"pipeline": {"model": self.model}, "source": {"uri": self.pictures, "watch": True}}
        return own if name == HEAD else {}

    def _start(self, name):
        self._clock_file(name).write_text("+0")
        sections = self.sections_of(name)
        sections["cluster"] = {"listen": "0.0.0.0:10848", **sections.get("cluster", {})}
        return self.version_of(name).node(
            self.cluster,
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
            **sections,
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

    def stored_model_damaged(self, name):
        with self._stored_model(name).open("r+b") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(size // 2)
            file.write(bytes(size - size // 2))
        yield

    def stored_models_deleted(self, peer):
        for name in (HEAD, peer):
            self._stored_model(name).unlink()
        yield from self.worker_killed(peer)

    def model_file_replaced(self, name):
        self._stored_model(name)
        tiny_cnn(self.model, seed=1)
        pid = self._worker_pid(name)
        yield from self.worker_killed(name)
        self._wait_for_a_new_worker(name, pid)
        tiny_cnn(self.model)

    def sensor_blocked(self, name):
        node = self.nodes[name]
        sensor = node.root / "sys/class/thermal/thermal_zone0/temp"
        sensor.unlink()
        os.mkfifo(sensor)
        node.wait_until(lambda status: status["guard"] == "no_temperature")
        yield
        sensor.unlink()
        set_temperature(node.root, 45)

    def reload_flood(self, name):
        until_s = time.monotonic() + 1.5
        while time.monotonic() < until_s:
            self.nodes[name].process.send_signal(signal.SIGHUP)
        yield

    def bad_frames(self, _name):
        with Client(self.head.socket) as client:
            for frame in ({"input": np.zeros((1, 3, 2000, 2000), np.float32)}, b"no picture"):
                with pytest.raises(FrameError):
                    client.infer(frame)
        yield

    def idle_clients(self, _name):
        with contextlib.ExitStack() as clients:
            for _ in range(150):
                clients.enter_context(Client(self.head.socket)).infer(random_frame())
            yield

    def broker_slow(self, _name):
        broker = self.lan.hosts["broker"].host
        with self.lan.dropping(f"ip daddr {broker} limit rate over 20 kbytes/second"):
            yield

    def source_killed(self, _name):
        """Each of the pictures that it was working on must still be published, and once."""
        self.head.wait_until(lambda status: status["broker_connected"])
        wanted = len(list(self.pictures.iterdir())) + PICTURES_PER_FAULT
        for number in range(wanted - PICTURES_PER_FAULT, wanted):
            Image.new("RGB", (40, 30), (number % 256, 0, 0)).save(self.pictures / f"{number}.png")
        self.head.wait_until(lambda status: _published(status) > wanted - PICTURES_PER_FAULT)
        for child in psutil.Process(self.head.process.pid).children():
            if "placerd.pipeline.source.source" in child.cmdline():
                child.kill()
        yield
        self.head.wait_until(lambda status: _published(status) >= wanted)

    def check_that_each_picture_was_published_once(self):
        counts = self.head.status()["sources"]["default"]["frames"]
        pictures = len(list(self.pictures.iterdir()))
        assert counts == {"published": pictures, "failed": 0, "dropped": 0, "lost": 0, "still": 0}

    def _stored_model(self, name):
        """An earlier fault may have left the node without one, until its worker restarts."""
        if not list(self.state[name].glob("models/[0-9a-f]*")):
            pid = self._worker_pid(name)
            os.kill(pid, signal.SIGKILL)
            self._wait_for_a_new_worker(name, pid)
        return wait_for(lambda: next(self.state[name].glob("models/[0-9a-f]*"), None))

    def _wait_for_a_new_worker(self, name, old_pid):
        status = self.nodes[name].wait_until(lambda s: s["worker_pid"] not in (old_pid, None))
        count = "delivered" if name == HEAD else "computed_here"
        # More than the old worker's last report can hold.
        self.nodes[name].wait_until(lambda s: s["frames"][count] > status["frames"][count] + 100)

    def _empty_caches(self, name):
        for folder in self.state[name].iterdir():
            shutil.rmtree(folder, ignore_errors=True)


def _published(status):
    return status["sources"]["default"]["frames"]["published"]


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
