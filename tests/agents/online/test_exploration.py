import itertools
from dataclasses import replace

import numpy as np
import pytest

from placerd.agents.features import FeatureReader
from placerd.agents.online.exploration import (
    ALLOWANCE_PER_STEP,
    MAX_LOSS,
    MAX_SAVINGS,
    TRY_STEPS,
    Explorer,
)
from placerd.core.board import Verdict
from placerd.core.observation import Traffic
from placerd.core.planner import Planner
from tests.support.observations import make_node, make_observation

READY = make_node(ready_spans=((0, 4),))
STEPS = 3000


def explore(peer, *, true_loss=0.0, frames=10):
    """The actions taken, when each try really loses `true_loss` a period."""
    traffic = Traffic(window_s=1, offered_frames=frames, delivered_frames=frames, blocked_s=1)
    observation, planner = make_observation([READY, peer], traffic=traffic), Planner()
    planner.observe(observation)
    situation = FeatureReader().read(observation, planner)
    explorer, actions = Explorer(np.random.default_rng(0)), [0]
    for _ in range(STEPS):
        reward = situation.reward_unit * (1 - true_loss * bool(actions[-1]))
        actions.append(explorer.vary(0, replace(situation, in_force=actions[-1], reward=reward)))
    return situation, actions


def test_it_tries_only_candidates_that_look_nearly_as_good_and_keeps_each_up():
    situation, actions = explore(READY)
    tries = [len(list(steps)) for action, steps in itertools.groupby(actions) if action]

    assert len(set(actions)) > 2
    assert situation.rows[:, 0].min() < -MAX_LOSS <= situation.rows[actions, 0].min()
    assert set(tries[:-1]) == {TRY_STEPS}


@pytest.mark.parametrize("true_loss", [0.05, 1.0])
def test_tries_keep_to_the_budget_however_badly_they_turn_out(true_loss):
    _, actions = explore(READY, true_loss=true_loss)

    lost = true_loss * np.count_nonzero(actions)

    assert 0 < lost <= STEPS * ALLOWANCE_PER_STEP + 2 * MAX_SAVINGS + true_loss


@pytest.mark.parametrize(
    "peer",
    [
        make_node(),
        make_node(ready_spans=READY.ready_spans, stale=True),
        make_node(ready_spans=READY.ready_spans, verdict=Verdict(ceiling_ratio=0.9, reason="heat")),
    ],
    ids=["sessions to build", "stale", "guard at work"],
)
def test_it_does_not_explore_at_a_bad_moment(peer):
    assert not any(explore(peer)[1])


def test_it_does_not_explore_without_frames_to_learn_from():
    assert not any(explore(READY, frames=0)[1])
