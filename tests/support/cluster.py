"""Real `placerd run` processes, each on a folder that stands in for a board."""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
import urllib.request
from pathlib import Path

import yaml
from prometheus_client.parser import text_string_to_metric_families

from placerd.core.errors import PlacerdError
from placerd.daemon.commands.control_socket import request
from tests.support.boards import make_board
from tests.support.broker import Mosquitto
from tests.support.system import PLACERD, free_port
from tests.support.waiting import wait_for

# Each request costs both ends CPU time, which the tests beside this one need.
STATUS_PERIOD_S = 0.05


class Daemon:
    def __init__(self, folder, config, *, prefix=(), arguments=(), environment=None):
        self.folder, self.config = folder, config
        self.name = config["node"]["id"]
        self.root = Path(config["hardware"]["root"])
        self.config_path = folder / "config.yaml"
        self.socket = str(Path(config["node"]["runtime_dir"], "placerd.sock"))
        self.control_socket = Path(config["node"]["runtime_dir"], "control.sock")
        self.process = None
        self._command = [*prefix, *PLACERD, "run", "-c", str(self.config_path), *arguments]
        self._environment = os.environ | (environment or {})
        self.configure()

    def configure(self, **sections):
        for section, keys in sections.items():
            self.config[section] = self.config.get(section, {}) | keys
        self.config_path.write_text(yaml.safe_dump(_plain(self.config)))

    def start(self):
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(self._command, stderr=log, env=self._environment)
        return self

    def stop(self, number=signal.SIGTERM):
        """Returns the exit status."""
        self.process.send_signal(number)
        self.process.send_signal(signal.SIGCONT)
        try:
            return self.process.wait(30)
        finally:
            self.process.kill()

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def command(self, command, **fields):
        """Over the control socket. Returns the result, which must be a success."""
        reply = request(self.control_socket, {"command": command, **fields})
        assert reply["ok"], reply["error"]
        return reply["result"]

    def status(self):
        return self.command("status")

    def wait_until(self, condition=bool, *, timeout_s=60):
        """Wait for a status that meets `condition`, and return it."""
        last = None

        def matching():
            nonlocal last
            assert self.process.poll() is None, f"{self.name} has exited"
            with contextlib.suppress(PlacerdError):
                last = self.status()
                return condition(last) and last

        try:
            what = f"{self.name}'s status"
            return wait_for(matching, timeout_s=timeout_s, what=what, period_s=STATUS_PERIOD_S)
        except AssertionError as error:
            raise AssertionError(f"{error}\nlast status: {last}\nlog:\n{self.log}") from None

    def wait_for_peers(self, *names, timeout_s=90):
        """Wait until exactly these peers can be given work."""
        return self.wait_until(
            lambda status: status["plan"] and usable_peers(status) == set(names),
            timeout_s=timeout_s,
        )

    def pin_split(self, split):
        """Pin a split, and wait until frames take it."""
        self.command("pin", split=split)
        return self.wait_until(
            lambda status: status["plan"]["split"] == split and not status["pending_plan"]
        )

    def metrics(self):
        """Each sample's value, by its name and sorted labels."""
        url = f"http://{self.config['metrics']['listen']}/metrics"
        with urllib.request.urlopen(url, timeout=10) as response:
            families = text_string_to_metric_families(response.read().decode())
        return {
            (sample.name, *sorted(sample.labels.items())): sample.value
            for family in families
            for sample in family.samples
        }


class Cluster(contextlib.ExitStack):
    """A broker, a key and any number of daemons, all gone when the `with` block ends."""

    def __init__(self, **broker_options):
        super().__init__()
        self._broker_options = broker_options

    def __enter__(self):
        # Not pytest's tmp_path, which can be too long for the name of a Unix socket.
        self.folder = Path(tempfile.mkdtemp(prefix="placerd-"))
        self.callback(shutil.rmtree, self.folder, ignore_errors=True)
        self.key_file = self.folder / "cluster.key"
        self.key_file.write_text(secrets.token_hex(32))
        self.broker = self.enter_context(Mosquitto(self.folder, **self._broker_options))
        return self

    def node(self, name, *, board="pi4b", prefix=(), arguments=(), environment=None, **sections):
        """Start a daemon, without waiting for it. `board=None` is a machine with no sysfs."""
        folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=self.folder))
        root = folder / "root"
        root.mkdir()
        if board:
            make_board(board, root)
        config = {
            "node": {"id": name, "state_dir": folder / "state", "runtime_dir": folder / "run"},
            "hardware": {"root": root, "vcgencmd": None},
            "control": {"period_s": 0.25},
            "pipeline": {"threads": 1},
            "cluster": {"key_file": self.key_file, "listen": "127.0.0.1:0"},
            "mqtt": {"host": self.broker.host, "port": self.broker.port},
            "metrics": {"listen": f"127.0.0.1:{free_port()}"},
        }
        for section, keys in sections.items():
            config[section] = config.get(section, {}) | keys
        daemon = Daemon(folder, config, prefix=prefix, arguments=arguments, environment=environment)
        self.callback(daemon.stop)
        return daemon.start()


def usable_peers(status):
    return {peer["node"] for peer in status["peers"] if peer["usable"]}


def problem_codes(status):
    return {problem["code"] for problem in status["problems"]}


def _plain(value):
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return str(value) if isinstance(value, Path) else value
