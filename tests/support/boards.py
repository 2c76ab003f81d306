"""Six boards' sysfs trees as plain folders. Each file in tests/boards names its own sources."""

import json
from pathlib import Path

from placerd.controllers.board import Board

_FOLDER = Path(__file__).parent.parent / "boards"

BOARDS = tuple(sorted(path.stem for path in _FOLDER.glob("*.json")))
CPUFREQ = "sys/devices/system/cpu/cpufreq"
CPU_TEMPERATURE = "sys/class/thermal/thermal_zone0/temp"


def make_board(name, root):
    """Write the tree of `name`, one of `BOARDS`, under `root`."""
    root = Path(root)
    board = json.loads((_FOLDER / f"{name}.json").read_text())
    for path, text in board["files"].items():
        put(root, path, text)
    for path, target in board["links"].items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).symlink_to(target)
    return root


def put(root, path, value):
    """Replace one file in a single step, so that a running daemon never sees half of it."""
    target = Path(root, path)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}")
    draft.write_text(value if isinstance(value, str) else f"{value}\n")
    draft.replace(target)


def set_temperature(root, temperature_c):
    """For every board but x86, whose zone 0 is not the CPU's."""
    put(root, CPU_TEMPERATURE, round(temperature_c * 1000))


def limits_khz(root):
    """Each policy's floor and ceiling."""
    return {
        policy.name: tuple(
            int((policy / f"scaling_{end}_freq").read_text()) for end in ("min", "max")
        )
        for policy in sorted(Path(root, CPUFREQ).glob("policy*"))
    }


def open_board(root, **options):
    """A `Board` whose runtime folder lies beside its root."""
    return Board(root=root, **{"runtime_dir": root.parent / "run"} | options)


def tick(board, now_s, request=None, limit_c=75):
    """What the daemon does each period."""
    verdict = board.guard(now_s, board.sense(now_s), limit_c)
    board.apply(now_s, request, verdict)
    return verdict


def codes(board):
    return {problem.code for problem in board.problems}


def fake_program(path, script):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return str(path)
