"""One real `placerd run` process on a virtual Pi."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Self, TypeVar

import msgspec
import yaml

from placerd.core.errors import PlacerdError
from placerd.core.observation import Observation
from placerd.daemon.commands.control_socket import request
from placerd.daemon.config.config import NodeConfig
from placerd.daemon.status.status import Status
from placerd.demo.rig.virtual_board import VirtualPi

STOP_TIMEOUT_S = 8.0
LOG_TAIL_LINES = 10

T = TypeVar("T")
Sections = Mapping[str, Mapping[str, object]]


class DemoNode:
    def __init__(self, folder: Path, sections: Sections, *, time_constant_s: float) -> None:
        """The node is named after its folder. `sections` are those of its config file."""
        self.name = folder.name
        self.board = VirtualPi(folder / "board", time_constant_s=time_constant_s)
        self.config_path = folder / "config.yaml"
        self._log_path = folder / "log"
        self._paths = NodeConfig(runtime_dir=folder)
        own = {
            "node": {"id": self.name, "state_dir": "state", "runtime_dir": "."},
            "hardware": {"root": "board", "vcgencmd": None},
        }
        self.config_path.write_text(yaml.safe_dump({**own, **sections}), encoding="utf-8")

    @property
    def frame_socket(self) -> Path:
        return self._paths.frame_socket

    @contextlib.contextmanager
    def running(self) -> Iterator[Self]:
        """The daemon dies with the calling thread, however that ends."""
        python = [sys.executable, "-P", "-m"]
        command = [*python, "placerd.cli", "run", "-c", str(self.config_path)]
        with self._log_path.open("wb") as log:
            self._process = subprocess.Popen(
                [*python, "placerd.demo.rig.tether", str(os.getpid()), *command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # Ctrl-C is for the demo, which first collects the frames in flight.
                start_new_session=True,
            )
        try:
            with self.board:
                yield self
        finally:
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(STOP_TIMEOUT_S)
            self._process.kill()
            self._process.wait()

    def status(self) -> Status | None:
        """None while the daemon does not answer. Also keeps the board on the current worker."""
        if (exit_status := self._process.poll()) is not None:
            raise PlacerdError(f"the {self.name} exited with status {exit_status}{self.log_tail()}")
        if status := self._ask("status", Status):
            self.board.attach(status.worker_pid)
        return status

    def observation(self) -> Observation | None:
        """What a head's policy was shown for its latest decision."""
        return self._ask("observe", Observation)

    def log_tail(self) -> str:
        """The end of the daemon's log, to append to an error."""
        lines = self._log_path.read_text(errors="replace").splitlines()[-LOG_TAIL_LINES:]
        return "".join(f"\n  {self.name}: {line}" for line in lines)

    def _ask(self, command: str, answer_type: type[T]) -> T | None:
        try:
            reply = request(self._paths.control_socket, {"command": command}, timeout_s=2)
        except PlacerdError:
            return None
        return msgspec.convert(reply["result"], answer_type, str_keys=True) if reply["ok"] else None
