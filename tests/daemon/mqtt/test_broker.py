import pytest

from placerd.daemon.config.config import Config, MqttConfig
from placerd.daemon.mqtt.broker import MAX_QUEUED_REPLIES, Broker
from tests.support.broker import Listener
from tests.support.waiting import wait_for

TOPIC = "placerd/default/a/availability"


@pytest.fixture
def mqtt(cluster):
    with Listener(cluster.broker) as listener:
        yield listener


@pytest.fixture
def broker(cluster):
    config = Config(mqtt=MqttConfig(host=cluster.broker.host, port=cluster.broker.port))
    broker = Broker(config, client_id="a")
    broker.announce_availability(TOPIC)
    return broker


def test_a_node_corrects_an_offline_that_another_left_in_its_name(broker, mqtt):
    with broker:
        wait_for(lambda: mqtt.payloads(TOPIC) == [b"online"])
        mqtt.publish(TOPIC, "offline", retain=True)
        wait_for(lambda: mqtt.payloads(TOPIC) == [b"online", b"offline", b"online"])
    wait_for(lambda: mqtt.payloads(TOPIC)[3:] == [b"offline"])


def test_replies_queue_up_to_a_limit_and_do_not_crowd_out_the_availability(broker, mqtt):
    for number in range(2 * MAX_QUEUED_REPLIES):
        broker.publish_reliably("reply", b"%d" % number)
    with broker:
        wait_for(lambda: mqtt.payloads(TOPIC) == [b"online"])
        wait_for(lambda: len(mqtt.payloads("reply")) >= MAX_QUEUED_REPLIES)
    wait_for(lambda: mqtt.payloads(TOPIC)[-1] == b"offline")
    assert len(mqtt.payloads("reply")) == MAX_QUEUED_REPLIES
