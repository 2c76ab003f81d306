"""How soon the command line answers, and how soon the daemon tells systemd that it is ready."""

import argparse
import os
import socket
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from placerd.demo.resnet import build_resnet18
from tests.support.cluster import Cluster
from tests.support.system import PLACERD


def command_s(*arguments: object) -> float:
    started_s = time.perf_counter()
    subprocess.run([*PLACERD, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - started_s


def one_round(model: Path) -> dict[str, float]:
    """A new head with a broker, and no cached profile."""
    address = f"placerd-startup-{os.getpid()}"
    with Cluster() as cluster, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{address}")
        systemd.settimeout(60)
        environment = {"NOTIFY_SOCKET": f"@{address}"}
        head = cluster.node("head", pipeline={"model": model}, environment=environment)
        started_s = time.perf_counter()
        while systemd.recv(4096) != b"READY=1":
            pass
        ready_s = time.perf_counter() - started_s
        head.wait_until(lambda status: status["plan"])
        return {
            "placerd run, until ready": ready_s,
            "placerd --help": command_s("--help"),
            "placerd status": command_s("status", "-c", head.config_path),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = build_resnet18(Path(folder, "resnet18.onnx"), pretrained=False)
        rounds = [one_round(model) for _ in range(options.rounds)]
    for name in rounds[0]:
        times_s = [each[name] for each in rounds]
        print(f"{name:26} median {statistics.median(times_s):.2f} s, worst {max(times_s):.2f} s")


if __name__ == "__main__":
    main()
