import signal

import pytest

from placerd.daemon.children.engine_crashes import EngineCrashes
from placerd.pipeline.protocol.messages import RunStuck, Survived, Trying

BUILD = Trying("a", (0, 4), engine="openvino")
BUILT = [BUILD, Survived(BUILD), Trying("b", (0, 4))]


@pytest.mark.parametrize(
    ("events", "blamed"),
    [
        ([*BUILT, -signal.SIGSEGV], {"a"}),
        ([*BUILT, RunStuck("it took too long"), 1], {"a"}),
        ([BUILD, -signal.SIGKILL], {"a"}),
        ([*BUILT, -signal.SIGKILL], set()),
        ([*BUILT, 1], set()),
        ([*BUILT, -signal.SIGKILL, -signal.SIGSEGV], set()),
    ],
)
def test_openvino_is_blamed_for_deaths_that_it_may_have_caused(events, blamed):
    crashes = EngineCrashes()
    for event in events:
        crashes.note(event)
    assert crashes.reasons.keys() == blamed
