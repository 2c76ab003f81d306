import json
import re

import msgspec
import pytest
from jinja2 import Environment

from placerd.daemon.config.file import parse_config
from placerd.daemon.mqtt.home_assistant import discovery_messages
from placerd.pipeline.protocol.source_messages import SourceResult
from tests.support.broker import Listener
from tests.support.cluster import Cluster
from tests.support.statuses import bare_status, head_status
from tests.support.waiting import wait_for

CAMERA = "node: {id: porch.lan}\npipeline: {model: m}\nsource: {uri: u}\n"


@pytest.fixture
def discover(tmp_path):
    return lambda text: discovery_messages(parse_config(text, tmp_path / "config.yaml"))


def entities(messages):
    return {topic.split("/")[3]: json.loads(body) for topic, body in messages.items() if body}


def by_name(messages):
    announced = [json.loads(body) for body in messages.values() if body]
    return {(each["device"]["name"], each["name"]): each for each in announced}


def shown(entity, document):
    """The state that Home Assistant would make of a message. "None" is its word for unknown."""
    template = Environment().from_string(entity["value_template"])
    return template.render(
        value_json=msgspec.to_builtins(document), value=document, this={"state": "as before"}
    )


def test_ids_are_legal_and_differ_where_the_nodes_do(discover):
    topics = [*discover(CAMERA), *discover(CAMERA.replace("porch.lan", "porch_lan"))]
    assert all(re.fullmatch(r"homeassistant/\w+/[\w-]+/\w+/config", topic) for topic in topics)
    assert len(set(topics)) == len(topics) == 16


def test_the_templates_read_the_state(discover):
    sensors = entities(discover(CAMERA))
    names = ("temperature", "clock", "fps", "pause")
    assert [shown(sensors[n], head_status()) for n in names] == ["61.5", "1200", "12.1", "resume"]
    assert [shown(sensors[n], bare_status()) for n in names[:2]] == ["None", "None"]


@pytest.mark.parametrize(
    ("outcome", "state"),
    [
        ({"result": [{"label": "cat", "score": 0.9}, {"label": "dog", "score": 0.1}]}, "cat"),
        ({"result": []}, "nothing"),
        ({"result": {"count": 2}}, "{'count': 2}"),
        ({"result": "x" * 999}, "x" * 255),
        ({"error": "not a picture"}, "None"),
    ],
)
def test_the_latest_result_is_its_best_label_or_else_its_text(discover, outcome, state):
    result = SourceResult(frame=0, time=0, **outcome)
    assert shown(entities(discover(CAMERA))["result"], result) == state


def test_each_source_is_a_device_and_its_names_stay_text(discover):
    name, label = 'Tür "{{ 1 }}\\', "n/a #1"
    source = {"uri": "u", "motion": True, "count": ["person", label]}
    config = {"node": {"id": "pi"}, "pipeline": {"model": "m"}, "sources": {name: source}}
    messages = discover(json.dumps(config))
    assert all(re.fullmatch(r"homeassistant/\w+/\w+/\w+/config", t, re.ASCII) for t in messages)
    door = {entity: keys for (device, entity), keys in by_name(messages).items() if device == name}
    root = f"placerd/default/pi/source/{name}"
    assert door["Motion"]["state_topic"] == f"{root}/motion"
    assert door["N/a #1 count"]["state_topic"] == f"{root}/count/n%2Fa %231"
    assert {"topic": f"{root}/availability"} in door["Person"]["availability"]
    assert [shown(door["Person"], count) for count in ("0", "2", "")] == ["OFF", "ON", "OFF"]
    assert json.loads(door["Running"]["payload_off"]) == {"command": "stop", "source": name}
    states = [{"sources": {name: {"stopped": stopped}}} for stopped in (True, False)]
    assert [shown(door["Running"], state) for state in states] == ["OFF", "ON"]
    results = [SourceResult(source=each, frame=0, time=0, result=[]) for each in (name, "other")]
    assert [shown(door["Latest result"], each) for each in results] == ["nothing", "as before"]


def test_entities_that_cannot_work_are_withdrawn(discover):
    messages = discover("mqtt: {commands: signed}")
    assert set(entities(messages)) == {"temperature", "clock"}
    assert list(messages.values()).count(b"") == 3


def test_the_switch_pauses_a_real_daemon_and_discovery_is_off_by_default():
    with Cluster() as cluster:
        nodes = cluster.node("shy"), cluster.node("porch", mqtt={"home_assistant": True})
        for node in nodes:
            node.wait_until(lambda status: status["broker_connected"])
        with Listener(cluster.broker) as home:

            def announced():
                sent = list(home.messages)
                return {m.topic: m.payload for m in sent if m.topic.startswith("homeassistant/")}

            switch = wait_for(lambda: entities(announced()).get("pause"))
            home.publish(switch["command_topic"], switch["payload_on"])
            state = switch["state_topic"]
            wait_for(lambda: "pause" in [shown(switch, each) for each in home.documents(state)])
            assert home.payloads(switch["availability_topic"]) == [b"online"]
            assert all("porch" in topic for topic in announced())
