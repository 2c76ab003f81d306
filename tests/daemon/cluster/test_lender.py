from placerd.core.board import ClockRequest
from placerd.core.search.sharing import Claim
from placerd.daemon.cluster.lender import SHORT_OF_MEMORY_FOR_S, Lender
from placerd.daemon.mqtt.protocol import Grant, Terms
from placerd.pipeline.protocol.messages import Service


def claim(demand, khz):
    clocks = ClockRequest(clocks={"cpu": khz}, busy=True)
    return Claim(demand=demand, clocks=clocks, active=bool(demand))


def test_each_guest_hears_its_share_the_others_clock_and_its_part_of_the_memory():
    lender = Lender()
    guests = {"a": claim(1.0, 900), "b": claim(0.25, 700), "idle": claim(0.0, 1000)}
    lender.divide([claim(0.25, 600)], guests, reserved_bytes=7)
    assert lender.grants["a"] == Grant(
        share=0.5, demand=1.0, others_clocks={"cpu": 700}, reserved_bytes=7, memory_ratio=0.5
    )
    assert lender.grants["b"].others_clocks == {"cpu": 900}


def test_a_head_of_the_first_release_is_taken_to_want_everything_while_it_works():
    service = Service(head="old", model_id="m", spans=((0, 1),))
    requests = (ClockRequest(clocks={}, busy=busy) for busy in (True, False))
    assert [Terms(service=service, clocks=each).claim.demand for each in requests] == [1, 0]


def test_guests_stay_away_for_a_while_after_an_own_model_lacked_memory():
    lender = Lender()
    moments = [(0, False), (1, True), (2, False), (2 + SHORT_OF_MEMORY_FOR_S, False)]
    lends = [lender.has_memory_to_lend(now_s, is_short=short) for now_s, short in moments]
    assert lends == [True, False, False, True]
