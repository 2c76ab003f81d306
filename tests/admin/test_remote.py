import threading

from placerd.admin import remote
from placerd.daemon.config.file import load_config
from tests.support.broker import Listener


def test_a_command_to_all_names_a_node_that_did_not_reply(cluster, monkeypatch):
    monkeypatch.setattr(remote, "REPLY_TIMEOUT_S", 3)
    nodes = [cluster.node("a"), cluster.node("keyless", cluster={"key_file": None})]
    for node in nodes:
        node.wait_until(lambda status: status["broker_connected"])
    done = threading.Event()

    def announce_and_never_reply():
        with Listener(cluster.broker) as mqtt:
            while not done.wait(0.1):
                mqtt.publish("placerd/default/deaf/announce", "{}")

    deaf = threading.Thread(target=announce_and_never_reply)
    deaf.start()
    try:
        config = load_config(nodes[0].config_path)
        replies = remote.send_command(config, "all", {"command": "status"})
    finally:
        done.set()
        deaf.join()
    outcomes = {node: reply["ok"] for node, reply in replies.items()}
    assert outcomes == {"a": True, "keyless": True, "deaf": False}
