import itertools
import random

from placerd.agents.online.trial import Trial


def verdict(reward_at):
    """`reward_at(step, challengers_turn)` stands for the cluster."""
    trial = Trial()
    steps = itertools.count()
    while trial.challenger_won is None:
        trial.record(reward_at(next(steps), trial.challengers_turn))
    return trial.challenger_won


def wins_in_100(gain, noise):
    rng = random.Random(0)
    return sum(verdict(lambda _, new: 1 + gain * new + rng.gauss(0, noise)) for _ in range(100))


def test_a_real_gain_wins_through_noise():
    assert wins_in_100(gain=0.1, noise=0.05) >= 95


def test_noise_alone_seldom_wins_and_a_loss_never_does():
    assert wins_in_100(gain=0, noise=0.05) <= 10
    assert wins_in_100(gain=-0.05, noise=0.05) == 0


def test_a_drift_in_either_direction_is_not_mistaken_for_a_gain():
    assert not verdict(lambda step, _: 1 - 0.005 * step)
    assert not verdict(lambda step, _: 1 + 0.005 * step)
