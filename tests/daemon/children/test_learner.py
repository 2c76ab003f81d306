"""`agent.learn`, with the real learner process."""

import contextlib
import importlib.util
import itertools
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from msgspec.structs import replace

from placerd.agents.checkpoint import SHIPPED_WEIGHTS, Checkpoint, encode, read_checkpoint
from placerd.agents.online.online import MIN_WAIT_STEPS
from placerd.agents.online.trial import Trial
from placerd.core.board import Verdict
from placerd.core.errors import PlacerdError
from placerd.core.planner import Planner
from placerd.daemon.children.learner import CHECKPOINT_NAME, WARM_CPU_RATIO, LearningPolicy
from placerd.pipeline import Client
from placerd.simulation.held_out import unmodelled_scenarios
from placerd.simulation.models import measured_workload
from placerd.simulation.simulator.cluster import SimulatedCluster
from tests.support.cluster import Cluster
from tests.support.models import random_frame, tiny_cnn
from tests.support.observations import make_node, make_observation
from tests.support.waiting import wait_for


class Head:
    """A simulated board whose supply sags at the top clock, so that there is something to learn."""

    def __init__(self, state_dir, checkpoint=None):
        self.policy = LearningPolicy(checkpoint, state_dir)
        scenario = unmodelled_scenarios()["under-voltage"]
        workload = measured_workload("mobilenet_v2")
        scenario = replace(scenario, nodes=scenario.nodes[:1], workload=workload)
        self._cluster, self._planner = SimulatedCluster(scenario, 0), Planner()

    def decide(self, observation):
        self.policy.pace(observation)
        self._planner.observe(observation)
        return self.policy.decide(observation, self._planner)

    def run(self, steps):
        for _ in range(steps):
            self._cluster.step(self.decide(self._cluster.observe()))

    @property
    def codes(self):
        return [problem.code for problem in self.policy.problems]


def learner_process(parent_pid=None):
    for child in psutil.Process(parent_pid).children():
        with contextlib.suppress(psutil.Error):
            if "placerd.daemon.children.learner_main" in child.cmdline():
                return child
    return None


@pytest.fixture
def head(tmp_path):
    head = Head(tmp_path)
    yield head
    head.policy.close()


@pytest.mark.torch
def test_the_learner_yields_to_everything_rests_while_hot_and_ends_with_the_policy(head):
    assert learner_process() is None
    head.run(MIN_WAIT_STEPS + 5)
    learner = wait_for(learner_process)
    wait_for(lambda: learner.nice() == 19)

    head.decide(make_observation([make_node(temperature_c=76.0)]))
    wait_for(lambda: learner.status() == psutil.STATUS_STOPPED)
    head.decide(make_observation([make_node(temperature_c=60.0)]))
    wait_for(lambda: learner.status() != psutil.STATUS_STOPPED)
    head.policy.close()

    assert not learner.is_running()


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.torch
def test_a_head_at_its_limit_learns_on_a_ration_of_cpu_time(head):
    head.run(MIN_WAIT_STEPS + 5)
    learner = wait_for(learner_process)
    wait_for(lambda: learner.nice() == 19)
    with contextlib.suppress(psutil.AccessDenied):
        learner.nice(0)
    capped = make_node(temperature_c=74.5, verdict=Verdict(ceiling_ratio=0.8, reason="heat"))

    def period(time_s):
        head.decide(make_observation([capped], time_s=time_s))

    # While the head's time stands still, the ration does not grow.
    wait_for(lambda: period(200.0) or learner.status() == psutil.STATUS_STOPPED, timeout_s=100)
    rationed_s = time.monotonic()
    wait_for(
        lambda: period(200 + (time.monotonic() - rationed_s) / WARM_CPU_RATIO) or head.policy.loss,
        timeout_s=400,
    )


@pytest.mark.timeout(600)
@pytest.mark.torch
def test_a_killed_learner_is_reported_restarted_and_finishes_its_lesson(head):
    head.run(MIN_WAIT_STEPS + 5)
    killed = wait_for(learner_process)
    killed.kill()
    wait_for(lambda: head.codes == ["learner_failed"])
    learner = wait_for(learner_process)
    wait_for(lambda: learner.nice() == 19)
    # On a busy machine it would wait a long time for a core.
    with contextlib.suppress(psutil.AccessDenied):
        learner.nice(0)

    wait_for(lambda: head.run(1) or head.policy.loss, timeout_s=500)

    assert learner.pid != killed.pid
    assert head.codes == []


def test_new_weights_are_saved_once_then_at_the_end_and_resumed(tmp_path, monkeypatch):
    def promote(seed):
        learned = Checkpoint.untrained(np.random.default_rng(seed))
        monkeypatch.setattr(head.policy._policy, "champion", learned)
        head.run(2)
        return encode(learned)

    head, saved = Head(tmp_path), tmp_path / CHECKPOINT_NAME
    first, second = promote(1), promote(2)
    assert saved.read_bytes() == first

    head.policy.close()

    assert saved.read_bytes() == second
    assert Head(tmp_path).policy.save().read_bytes() == second
    from_another = Head(tmp_path, checkpoint=SHIPPED_WEIGHTS).policy.save()
    assert (from_another.read_bytes(), saved.read_bytes()) == (SHIPPED_WEIGHTS.read_bytes(), second)


def test_a_head_that_learned_nothing_saves_nothing(head, tmp_path):
    head.run(5)
    head.policy.close()

    assert list(tmp_path.iterdir()) == []


def test_weights_reach_the_disk_only_once_they_cannot_be_rolled_back(head, tmp_path, monkeypatch):
    monkeypatch.setattr(Trial, "gain", 0.1)
    online, saved = head.policy._policy, tmp_path / CHECKPOINT_NAME
    lucky, good = (Checkpoint.untrained(np.random.default_rng(seed)) for seed in (1, 2))
    shipped = online.champion

    online._end_trial(lucky, won=True)
    head.run(2)
    online._end_trial(shipped, won=True)
    head.run(2)
    assert not saved.exists()

    online._end_trial(good, won=True)
    online._end_trial(shipped, won=False)
    head.run(2)
    assert saved.read_bytes() == encode(good)


def test_a_checkpoint_that_cannot_be_written_is_an_error_that_names_it(tmp_path):
    (tmp_path / "state").write_text("a file, where a folder should be")

    with pytest.raises(PlacerdError, match=r"cannot write .*state/dqn\.safetensors"):
        Head(tmp_path / "state").policy.save()


@pytest.mark.torch
def test_a_damaged_checkpoint_is_set_aside_and_the_shipped_weights_are_used(tmp_path):
    damaged = SHIPPED_WEIGHTS.read_bytes()[:5000]
    (tmp_path / CHECKPOINT_NAME).write_bytes(damaged)

    head = Head(tmp_path)

    assert head.codes == ["bad_checkpoint"]
    assert head.policy.save().read_bytes() == SHIPPED_WEIGHTS.read_bytes()
    assert (tmp_path / "dqn.damaged").read_bytes() == damaged


def test_without_torch_it_says_so_and_still_decides(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _name: None)
    head = Head(tmp_path)

    head.run(MIN_WAIT_STEPS + 5)

    assert head.codes == ["no_torch"]
    assert learner_process() is None


@pytest.mark.timeout(300)
@pytest.mark.torch
def test_a_real_daemon_gathers_a_lesson_and_saves_on_request(tmp_path):
    with Cluster() as cluster:
        daemon = cluster.node(
            "a",
            agent={"learn": True},
            control={"period_s": 0.1},
            pipeline={"model": tiny_cnn(tmp_path / "model.onnx")},
        )
        daemon.wait_for_peers()
        with Client(daemon.socket) as client:
            for _ in client.stream(itertools.repeat(random_frame(0))):
                if learner := learner_process(daemon.process.pid):
                    break
                time.sleep(0.01)
        saved = Path(daemon.command("save_checkpoint")["path"])

        assert daemon.status()["policy"] == "dqn"
        assert daemon.stop() == 0
        assert saved.read_bytes() == SHIPPED_WEIGHTS.read_bytes()
        assert not learner.is_running()


# Winning a trial takes minutes, so this daemon starts as if it had learned.
HAS_LEARNED = """
import math, numpy
from placerd.agents.checkpoint import Checkpoint
from placerd.daemon.children.learner import LearningPolicy

def start(self, *arguments, plain=LearningPolicy.__init__):
    plain(self, *arguments)
    self._policy.champion = Checkpoint.untrained(numpy.random.default_rng(1))
    self._saved_s = math.inf

LearningPolicy.__init__ = start
"""


def test_a_real_daemon_saves_on_sigterm(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HAS_LEARNED)
    with Cluster() as cluster:
        daemon = cluster.node(
            "a",
            environment={"PYTHONPATH": str(tmp_path)},
            node={"state_dir": tmp_path / "state"},
            agent={"learn": True},
            pipeline={"model": tiny_cnn(tmp_path / "model.onnx")},
        )
        daemon.wait_for_peers()
        saved = tmp_path / "state" / CHECKPOINT_NAME
        assert not saved.exists()

        assert daemon.stop() == 0
        assert saved.read_bytes() == encode(Checkpoint.untrained(np.random.default_rng(1)))


@pytest.mark.parametrize("learned_from_shipped", [False, True])
def test_newly_shipped_weights_get_a_trial_against_what_the_board_has_learned(
    tmp_path, monkeypatch, learned_from_shipped
):
    shipped, saved = read_checkpoint(SHIPPED_WEIGHTS), tmp_path / CHECKPOINT_NAME
    origin = shipped.origin_crc32 if learned_from_shipped else None
    learned = Checkpoint(
        Checkpoint.untrained(np.random.default_rng(1)).network, origin_crc32=origin
    )
    saved.write_bytes(encode(learned))
    verdicts = iter([True, False])
    monkeypatch.setattr(Trial, "challenger_won", property(lambda _: next(verdicts)))
    monkeypatch.setattr(Trial, "gain", 0.1)
    head = Head(tmp_path)

    head.run(10)
    head.policy.close()

    assert saved.read_bytes() == encode(learned if learned_from_shipped else shipped)
