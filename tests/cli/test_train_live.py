"""`placerd train --live`, with a real benchmark process and a Pi's sysfs tree."""

import json
import sys

import pytest

from placerd.agents.checkpoint import SHIPPED_WEIGHTS, read_checkpoint
from tests.support.boards import CPUFREQ, limits_khz, make_board
from tests.support.system import placerd

pytestmark = pytest.mark.torch

# It works until it has seen several ceilings, and says what the checkpoint's folder held.
BENCHMARK = f"""
import pathlib, time
ceiling, seen = pathlib.Path("pi/{CPUFREQ}/policy0/scaling_max_freq"), set()
started_s = time.monotonic()
while len(seen - {{""}}) < 3 or time.monotonic() < started_s + 1:
    seen.add(ceiling.read_text().strip())
print("saved before this run:", pathlib.Path("checkpoints/dqn.safetensors").exists())
"""


@pytest.fixture
def board(tmp_path):
    (tmp_path / "config.yaml").write_text(
        "node: {runtime_dir: run, state_dir: state}\nhardware: {root: pi, vcgencmd: null}\n"
    )
    return make_board("pi4b", tmp_path / "pi")


def train_live(folder, *arguments):
    options = ("--live", "-c", "config.yaml", "--period-s", 0.01, "--json")
    return placerd("train", *options, *arguments, cwd=folder)


def test_it_tries_clocks_saves_after_each_run_and_puts_the_limits_back(tmp_path, board):
    found = limits_khz(board)

    done = train_live(tmp_path, "--runs", 2, "--", sys.executable, "-c", BENCHMARK)

    assert done.returncode == 0, done.stderr
    assert done.stderr.index("this run: False") < done.stderr.index("this run: True")
    (run,) = json.loads(done.stdout)["runs"]
    assert run["latest"]["duration_s"] >= 1
    assert run["latest"]["energy_j"] > 0
    learned, shipped = map(read_checkpoint, (tmp_path / run["checkpoint"], SHIPPED_WEIGHTS))
    assert learned.updates > shipped.updates
    assert limits_khz(board) == found


@pytest.mark.slow
def test_a_benchmark_that_fails_teaches_nothing(tmp_path, board):
    found = limits_khz(board)

    done = train_live(tmp_path, "--", "sh", "-c", "sleep 0.2; exit 3")

    assert (done.returncode, "ended with status 3" in done.stderr) == (1, True), done.stderr
    assert not (tmp_path / "checkpoints/dqn.safetensors").exists()
    assert limits_khz(board) == found
