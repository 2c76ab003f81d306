from placerd.core.board import BoardSpec, BoardState, PowerModel, Reading, Verdict
from placerd.daemon.mqtt.protocol import Announcement, Following, Stamp
from placerd.support.addresses import Address

BOARD = BoardState(
    spec=BoardSpec(
        model="test", domains=(), power=PowerModel(idle_w=3, busy_w=6, clock_exponent=1)
    ),
    reading=Reading(
        temperature_c=50,
        actual_khz={},
        limit_khz={},
        load_ratio=0,
        memory_available_bytes=1 << 30,
        power_w=3,
        power_source="estimated",
    ),
    verdict=Verdict(),
    temperature_limit_c=75,
)


def announcement(nonce, uptime_ms=1, *, serving=None, **fields):
    """In these tests a head's nonce is its name."""
    following = Following(head=serving, head_nonce=serving, model=None) if serving else None
    return Announcement(
        stamp=Stamp(nonce, uptime_ms),
        board=BOARD,
        address=Address("127.0.0.1", 1),
        following=following,
        **fields,
    )
