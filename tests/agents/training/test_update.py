"""The learning rule, on tasks small enough to have a known answer."""

import numpy as np
import pytest

from placerd.agents.checkpoint import Checkpoint, decode, encode
from placerd.agents.features import FEATURE_COUNT
from placerd.agents.training.replay import ComparisonReplay, Replay, Transition
from placerd.agents.training.settings import UpdateSettings

pytestmark = pytest.mark.torch

SETTINGS = UpdateSettings(
    discount=0.5, learning_rate=3e-3, target_rate=0.1, batch_size=32, trust_in_cost_model=0
)
SHORTFALL, HOT, SPRINT = 0, 1, 2


def shortlist(*, hot):
    """Sprinting, which the cost model prefers, and jogging."""
    rows = np.zeros((2, FEATURE_COUNT), np.float32)
    rows[:, HOT] = hot
    rows[0, SPRINT] = 1
    rows[1, SHORTFALL] = -0.1
    return rows


def race():
    """A sprint pays 0.1 more now, and the heat that it leaves costs 0.3 in the next step."""
    replay = Replay(8, most_candidates=4, feature_count=FEATURE_COUNT)
    for hot in (False, True):
        for action, sprint in enumerate((True, False)):
            reward = 0.1 * sprint - 0.3 * hot
            replay.add(Transition(shortlist(hot=hot), action, reward, shortlist(hot=sprint)))
    return replay


def untrained(seed=0):
    return Checkpoint.untrained(np.random.default_rng(seed))


def double_dqn(start, settings):
    # Here, so that collecting the tests neither needs PyTorch nor waits for it to load.
    from placerd.agents.training.update import DoubleDqn

    return DoubleDqn(start, settings)


def train(start, updates, rng):
    learner, replay = double_dqn(start, SETTINGS), race()
    for _ in range(updates):
        learner.update(replay.sample(SETTINGS.batch_size, rng))
    return learner.checkpoint()


def test_an_untrained_network_ranks_as_the_cost_model_does():
    assert untrained().network.q_values(shortlist(hot=True)) == pytest.approx([0, -0.1])


def test_it_learns_to_overrule_the_cost_model_for_a_later_reward():
    network = train(untrained(), 400, np.random.default_rng(0)).network

    assert network.q_values(shortlist(hot=False)) == pytest.approx([-0.05, 0], abs=0.02)
    assert network.q_values(shortlist(hot=True)) == pytest.approx([-0.35, -0.3], abs=0.02)


def test_padding_is_never_the_next_choice():
    losses = []
    for padding in (0.0, 3.0):
        batch = race().sample(8, np.random.default_rng(0))
        batch.next_rows[~batch.next_offered] = padding
        losses.append(double_dqn(untrained(), SETTINGS).update(batch))

    assert losses[0] == losses[1]


def test_a_seed_repeats_to_the_byte():
    first, again, other = (
        encode(train(untrained(seed), 10, np.random.default_rng(seed))) for seed in (1, 1, 2)
    )

    assert first == again != other


def test_resuming_keeps_the_optimiser():
    learner = double_dqn(untrained(), UpdateSettings(discount=0))
    batch = race().sample(8, np.random.default_rng(0))
    for _ in range(5):
        learner.update(batch)
    resumed = double_dqn(decode(encode(learner.checkpoint())), UpdateSettings(discount=0))

    learner.update(batch)
    resumed.update(batch)

    assert encode(resumed.checkpoint()) == encode(learner.checkpoint())


def test_numpy_and_pytorch_agree():
    import torch

    from placerd.agents.training.update import QModule

    rng = np.random.default_rng(0)
    rows = rng.normal(size=(7, FEATURE_COUNT)).astype(np.float32)
    learner = double_dqn(train(untrained(), 30, rng), SETTINGS)
    learner.normalise_for(3 * rows + 1)
    network = learner.network()

    inputs, shortfalls = torch.tensor(network.normaliser(rows)), torch.tensor(rows[:, SHORTFALL])
    q_values, corrections = QModule(network.weights)(inputs[None], shortfalls[None])

    assert corrections.abs().max() > 1e-3
    assert network.q_values(rows) == pytest.approx(q_values[0].tolist(), abs=1e-5)


def test_comparisons_teach_a_rare_large_loss_that_no_single_period_shows():
    """Jogging costs 0.1 in nine periods of ten, and saves 1.4 in the tenth."""
    rows, rng = shortlist(hot=False), np.random.default_rng(0)
    compared = ComparisonReplay(10, most_candidates=4, feature_count=FEATURE_COUNT)
    for gain in [-0.1] * 9 + [1.4]:
        compared.add(rows, np.array([0, gain], np.float32))
    sprints = Replay(1, most_candidates=4, feature_count=FEATURE_COUNT)
    sprints.add(Transition(rows, 0, 0.0, rows))
    learner = double_dqn(untrained(), SETTINGS)

    for number in range(200):
        learner.update(sprints.sample(1, rng), compared.sample(256, rng), pace=1 - number / 200)

    sprint, jog = learner.network().q_values(rows)
    assert jog - sprint == pytest.approx(0.05, abs=0.02)
