import json
from importlib.metadata import version

from tests.support.broker import Listener
from tests.support.cluster import Cluster
from tests.support.system import placerd


def test_all_gives_each_nodes_version_whatever_its_state():
    with Cluster() as cluster, Listener(cluster.broker) as mqtt:
        node = cluster.node("a", mqtt={"commands": "off"})
        state = node.wait_until(lambda status: status["broker_connected"])
        released = {key: value for key, value in state.items() if key not in ("ready", "sources")}
        others = {
            "gone": ("offline", released | {"software": "0.0.9"}),
            "old": ("online", released | {"software": "0.1.0"}),
            "strange": ("online", {"software": "[bold]9\x1b"}),
        }
        for name, (availability, other) in others.items():
            mqtt.publish(f"placerd/default/{name}/availability", availability, retain=True)
            mqtt.publish(f"placerd/default/{name}/state", json.dumps(other), retain=True)
        mqtt.publish("placerd/default/junk/state", "[", retain=True)

        shown = placerd("status", "-c", node.config_path, "--all").stdout
        states = json.loads(placerd("status", "-c", node.config_path, "--all", "--json").stdout)
    rows = {words[0]: words[1:] for line in shown.splitlines() if (words := line.split())}
    assert rows["a"][:2] == [version("placerd"), "peer"]
    assert rows["old"][:2] == ["0.1.0", "peer"]
    assert (rows["gone"][0], rows["gone"][-1]) == ("0.0.9", "offline")
    assert rows["strange"][0].startswith("[bold]9")
    assert "\x1b" not in shown
    assert {name: state["online"] for name, state in states.items()} == {
        "a": True,
        "gone": False,
        "old": True,
        "strange": True,
    }
