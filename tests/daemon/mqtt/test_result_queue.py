import contextlib
import signal

import pytest

from placerd.daemon.config.config import Config, MqttConfig
from placerd.daemon.mqtt import result_queue
from placerd.daemon.mqtt.broker import Broker
from placerd.daemon.mqtt.result_queue import MAX_QUEUED_BYTES, ResultQueue
from tests.support.broker import Listener, Mosquitto
from tests.support.waiting import wait_for


@pytest.fixture
def mosquitto(tmp_path):
    with Mosquitto(tmp_path, settings="allow_anonymous true\nmax_packet_size 200000") as mosquitto:
        yield mosquitto


@contextlib.contextmanager
def connected(mosquitto, *, reliable):
    config = Config(mqtt=MqttConfig(host=mosquitto.host, port=mosquitto.port))
    broker = Broker(config, client_id="a")
    queue = ResultQueue(broker, "result", name="door", will_topic="up", reliable=reliable)
    queue.start()
    try:
        wait_for(lambda: queue.connected)
        yield queue
    finally:
        queue.stop()


@pytest.mark.parametrize("reliable", [True, False])
def test_results_on_their_way_when_the_broker_dies_are_sent_again_or_counted(mosquitto, reliable):
    outcomes = []
    with connected(mosquitto, reliable=reliable) as queue:
        mosquitto.process.send_signal(signal.SIGSTOP)
        for _ in range(10):
            queue.put(b"result", outcomes.append)
        wait_for(lambda: len(queue._sent) == 10)
        assert not outcomes
        mosquitto.stop()
        mosquitto.start()
        wait_for(lambda: len(outcomes) == 10)
    assert outcomes == [reliable] * 10


def test_a_stalled_broker_holds_files_up_and_leaves_a_live_source_its_newest(mosquitto):
    outcomes, size = [], 100_000
    with Listener(mosquitto) as listener, connected(mosquitto, reliable=False) as queue:
        mosquitto.process.send_signal(signal.SIGSTOP)
        for number in range(100):
            queue.put(b"%*d" % (size, number), outcomes.append)
            queue.drop_stale()
        assert len(outcomes) >= 99 - MAX_QUEUED_BYTES // size
        assert not queue.wait_for_room(0)
        wait_for(lambda: queue.drop_stale() or len(outcomes) == 98)
        mosquitto.process.send_signal(signal.SIGCONT)
        wait_for(lambda: len(outcomes) == 100 and len(listener.payloads("result")) == 2)
        assert int(listener.payloads("result")[-1]) == 99
    assert outcomes == [False] * 98 + [True] * 2


def test_a_result_that_the_broker_refuses_is_counted_and_the_rest_go_on(mosquitto, monkeypatch):
    monkeypatch.setattr(result_queue, "RECONNECT_DELAY_S", 0.01)
    outcomes = []
    with connected(mosquitto, reliable=True) as queue:
        for payload in (b"a", b"b" * 300_000, b"c"):
            queue.put(payload, outcomes.append)
        wait_for(lambda: len(outcomes) == 3)
    assert outcomes == [True, False, True]


def retained(mosquitto):
    """What a new subscriber is given. The broker sends that before anything newer."""
    with Listener(mosquitto) as listener:
        listener.publish("end", b"")
        wait_for(lambda: listener.payloads("end"))
    return {each.topic: each.payload for each in listener.messages if each.retain}


def test_retained_topics_outlast_the_broker_and_a_late_will_and_can_be_cleared(mosquitto):
    with connected(mosquitto, reliable=False) as queue:
        queue.retain({"up": b"online", "count": b"1", "motion": b"ON"})
        wait_for(lambda: len(retained(mosquitto)) == 3)
        queue.retain({"up": b"online", "count": b"2"})
        wait_for(lambda: retained(mosquitto) == {"up": b"online", "count": b"2"})
        mosquitto.stop()
        mosquitto.start()
        wait_for(lambda: retained(mosquitto) == {"up": b"online", "count": b"2"})
        with Listener(mosquitto) as listener:
            listener.publish("up", b"offline", retain=True)
            wait_for(lambda: listener.payloads("up") == [b"online", b"offline", b"online"])
        queue.retain({"up": b"offline"})
    assert retained(mosquitto) == {"up": b"offline"}
