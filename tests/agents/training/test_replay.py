import numpy as np

from placerd.agents.training.replay import Replay, Transition


def transition(reward, *, offered):
    rows = np.arange(3, dtype=np.float32).reshape(3, 1)
    return Transition(rows, 2, reward, rows[:offered])


def test_the_oldest_transition_gives_way_and_leaves_no_candidates_behind():
    replay = Replay(2, most_candidates=3, feature_count=1)
    for reward, offered in ((1, 3), (2, 1), (3, 1)):
        replay.add(transition(reward, offered=offered))

    batch = replay.sample(50, np.random.default_rng(0))

    assert set(batch.rewards) == {2, 3}
    assert (batch.next_offered == [True, False, False]).all()


def test_a_sample_pairs_the_favourite_with_the_choice_and_skips_empty_slots():
    replay = Replay(100, most_candidates=3, feature_count=1)
    replay.add(transition(1, offered=2))

    assert replay.sample(9, np.random.default_rng(0)).pairs.tolist() == [[[0], [2]]] * 9
