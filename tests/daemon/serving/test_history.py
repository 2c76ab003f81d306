from placerd.core.plan import Route
from placerd.daemon.serving.history import PageHistory
from tests.support.statuses import head_status, plan_status

HOME = Route.whole("porch", 14)


def test_ten_minutes_are_kept_with_each_move_to_other_routes():
    history = PageHistory()
    cut, home = head_status(), head_status(plan=plan_status(HOME))
    other_codec = head_status(plan=plan_status(Route.cut("porch", "shed", 6, 14, "raw")))
    for second in range(1000):
        history.note(home if second >= 800 else other_codec if second >= 700 else cut, second)
    assert [sample.at_s for sample in history.samples] == list(range(400, 1000, 2))
    assert [(change.at_s, change.routes) for change in history.changes] == [(800, (HOME,))]
    assert history.samples[-1].results == {"default": 92}
    shed = history.samples[-1].boards["shed"]
    assert (shed.temperature_c, shed.clock_mhz, shed.link_mbps) == (61.5, 1200, 80)
