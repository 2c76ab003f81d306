import pytest
from msgspec.structs import replace

from placerd.core.plan import Route, Stage
from placerd.web.explain import describe_routes, explain
from tests.support.statuses import head_status, peer_status, plan_status

HOME, CUT = Route.whole("porch", 14), Route.cut("porch", "shed", 6, 14)
WARM = peer_status(temperature_c=74)


def reasons(**changes):
    status = head_status(**changes)
    return " ".join(explain(status.models["default"], status))


def test_a_plan_is_explained_by_its_goal_its_limit_and_its_rival():
    assert reasons() == (
        "The goal is the most frames per second, with a target of 10 frames/s. "
        "This plan can give about 12.5 frames/s: the network cannot carry more. "
        "The next choice (whole on porch) would give 7.3 frames/s instead of 12.5."
    )


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"target_met": False}, "which is being missed"),
        ({"paused": True}, "paused"),
        ({"overrides": {"pin": {"split": 6}}}, "pinned"),
        ({"peers": (peer_status(usable=False),)}, "No other board"),
        ({"plan": None}, "being loaded"),
        ({"plan": plan_status()}, "No board can run"),
        ({"plan": plan_status(CUT, bottleneck="demand")}, "keeps up with every frame"),
        ({"pending_plan": plan_status(HOME)}, "about to change: whole on porch"),
        ({"runners_up": (plan_status(CUT), plan_status(HOME))}, "on porch) would do about"),
        ({"runners_up": (plan_status(HOME, fps=30),)}, "30 frames/s instead of 12.5, but"),
        (
            {
                "plan": plan_status(CUT, bottleneck="heat"),
                "peers": (peer_status(temperature_c=74),),
            },
            "shed would pass 75\u00a0°C",
        ),
    ],
)
def test_each_circumstance_has_its_words(changes, words):
    assert words in reasons(**changes)


def test_routes_are_told_largest_share_first():
    chain = Route((Stage("a", 0, 2), Stage("b", 2, 5), Stage("c", 5, 9)), share=0.8)
    assert describe_routes([replace(HOME, share=0.2), chain]) == (
        "80% cut after block 2 and 5, from a to b to c; 20% whole on porch"
    )
