"""`placerd train`, in the simulator."""

import json
import signal
import subprocess

import pytest

from placerd.agents.checkpoint import read_checkpoint
from tests.support.system import PLACERD, placerd
from tests.support.waiting import wait_for

SHORT = ("--steps", 40, "--set", "episode_steps=20")
COUNTING_POLICY = """
class Counting:
    lessons = 0

    def decide(self, observation, planner):
        return planner.shortlist()[0].plan

    def learn(self, observation, plan, reward, next_observation):
        assert next_observation.time_s > observation.time_s
        self.lessons += 1
        return 0.25

    def save(self, path):
        path.write_text(str(self.lessons))

    def load(self, path):
        self.lessons = int(path.read_text())


class Quitting(Counting):
    def learn(self, *_):
        raise SystemExit(0)

class Broken(Counting):
    def learn(self, *_):
        return 1 / 0
"""


def train(folder, *arguments):
    done = placerd("train", "--json", *arguments, cwd=folder)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["runs"]


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grid")
    return folder, train(folder, *SHORT, "--seed", "1,2")


@pytest.mark.torch
def test_a_grid_gives_a_checkpoint_and_a_log_each(grid):
    folder, runs = grid

    assert [run["checkpoint"] for run in runs] == [
        "checkpoints/dqn-seed=1.safetensors",
        "checkpoints/dqn-seed=2.safetensors",
    ]
    first, second = ((folder / run["checkpoint"]).read_bytes() for run in runs)
    assert first != second
    log = [json.loads(line) for line in (folder / runs[0]["log"]).read_text().splitlines()]
    assert [line["steps"] for line in log] == [20, 40]
    assert log[-1]["loss"] > 0
    assert sum(log[-1]["action_shares"].values()) == pytest.approx(1)


@pytest.mark.slow
@pytest.mark.torch
def test_a_seed_repeats_outside_its_grid(grid, tmp_path):
    folder, runs = grid

    train(tmp_path, *SHORT, "--seed", "2")

    alone = (tmp_path / "checkpoints/dqn.safetensors").read_bytes()
    assert alone == (folder / runs[1]["checkpoint"]).read_bytes()


@pytest.mark.slow
@pytest.mark.torch
def test_sigterm_saves_and_training_resumes_from_there(tmp_path):
    path, log = tmp_path / "checkpoints/dqn.safetensors", tmp_path / "checkpoints/dqn.jsonl"
    command = (*PLACERD, "train", "--set", "episode_steps=20")
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_for(lambda: log.exists() and log.stat().st_size)
        finally:
            process.send_signal(signal.SIGTERM)
        assert "interrupted; --resume" in process.communicate()[1]
    stopped = read_checkpoint(path)

    train(tmp_path, *SHORT, "--resume")

    assert 0 < stopped.steps < read_checkpoint(path).steps <= stopped.steps + 40


def test_a_users_class_is_trained_saved_and_resumed_and_a_fresh_start_keeps_it(tmp_path):
    (tmp_path / "mine.py").write_text(COUNTING_POLICY)
    mine, saved = ("--policy", "mine.py:Counting"), tmp_path / "checkpoints/Counting.checkpoint"

    (run,) = train(tmp_path, *SHORT, *mine)
    train(tmp_path, *SHORT, *mine, "--resume")
    assert (run["latest"]["loss"], saved.read_text()) == (0.25, "76")

    train(tmp_path, *SHORT, *mine)
    assert saved.read_text() == "38"
    assert saved.with_name("Counting.checkpoint.previous").read_text() == "76"


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (("--set", "speed=1"), 2, "no setting 'speed'"),
        (("--set", "discount=0.5,1.5"), 2, "discount cannot be '1.5'"),
        (("--live",), 2, "needs a benchmark"),
        (("--", "true"), 2, "go with --live"),
        (("--resume",), 1, "dqn.safetensors: No such file"),
        (("--checkpoint", "mine.py"), 1, "not a placerd checkpoint"),
        (("--policy", "planner"), 1, "planner cannot be trained"),
        (("--policy", "mine.py:Broken"), 1, "Broken failed: ZeroDivisionError"),
        (("--policy", "mine.py:Quitting"), 1, "Quitting failed: SystemExit"),
    ],
)
def test_a_mistake_is_named_without_a_traceback(tmp_path, arguments, status, words):
    (tmp_path / "mine.py").write_text(COUNTING_POLICY)

    done = placerd("train", *arguments, cwd=tmp_path)

    assert (done.returncode, words in done.stderr) == (status, True), done.stderr
    assert "Traceback" not in done.stderr


def test_training_takes_a_users_reward(tmp_path):
    (tmp_path / "mine.py").write_text(f"{COUNTING_POLICY}\ndef seven(observation):\n    return 7\n")
    (run,) = train(tmp_path, *SHORT, "--policy", "mine.py:Counting", "--reward", "mine.py:seven")
    assert run["latest"]["reward"] == pytest.approx(7)
