from placerd.support.cadence import Cadence


def beats(ticks_s, period_s):
    cadence = Cadence()
    return [tick_s for tick_s in ticks_s if cadence.is_due(tick_s, period_s)]


def test_extra_and_slightly_early_ticks_do_not_shift_the_beat():
    assert beats([0, 0.4, 0.999, 1.2, 2.001, 2.5, 3], 1) == [0, 0.999, 2.001, 3]


def test_a_stall_is_not_made_up_for():
    assert beats([0, 10, 10.1, 10.2, 11], 1) == [0, 10, 11]
