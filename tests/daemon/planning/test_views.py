import pytest
from msgspec.structs import replace

from placerd.daemon.planning.views import MEMORY_RESERVE_BYTES, own_view
from placerd.pipeline.protocol.messages import ModelStatus
from tests.support.announcements import BOARD

MB = 1 << 20


@pytest.mark.parametrize(("allowed", "free"), [(None, 900 * MB), (4000 * MB, 900 * MB), (MB, 0)])
def test_a_node_has_room_for_its_sessions_and_for_what_it_may_still_take(allowed, free):
    reading = replace(BOARD.reading, memory_available_bytes=900 * MB + MEMORY_RESERVE_BYTES)
    model = ModelStatus(model_id="m", session_bytes=50 * MB, allowance_bytes=allowed)
    view = own_view(replace(BOARD, reading=reading), model, ())
    assert view.memory_budget_bytes == 50 * MB + free
