"""A real Mosquitto, and a client to watch it with."""

import json
import socket
import subprocess
import uuid

import paho.mqtt.client as mqtt

from tests.support.system import free_port, require_program
from tests.support.waiting import wait_for


class Mosquitto:
    def __init__(self, folder, *, host="127.0.0.1", settings="allow_anonymous true", prefix=()):
        """`prefix` goes before the command line, to enter a network namespace for example."""
        self.host, self.port = host, free_port()
        self.process = None
        self._log = folder / "mosquitto.log"
        config = folder / "mosquitto.conf"
        # As root it would turn into a user who cannot read the test's files.
        config.write_text(f"user root\nlistener {self.port} {host}\n{settings}\n")
        self._command = [*prefix, require_program("mosquitto", package="mosquitto"), "-c", config]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        with self._log.open("w") as log:
            self.process = subprocess.Popen(self._command, stderr=log)
        wait_for(self._is_running, what="Mosquitto to start")

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def _is_running(self):
        assert self.process.poll() is None, self._log.read_text()
        return " running" in self._log.read_text()


class Listener:
    """Records every message under a topic filter, and can publish."""

    def __init__(self, broker, topic="#", *, login=None, ca_file=None):
        self.messages = []
        self._subscribed = False
        self.client = client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
        client.reconnect_delay_set(1, 1)
        client.on_connect = lambda *_: client.subscribe(topic, qos=1)
        client.on_subscribe = lambda *_: setattr(self, "_subscribed", True)
        client.on_disconnect = lambda *_: setattr(self, "_subscribed", False)
        client.on_message = lambda _client, _userdata, message: self.messages.append(message)
        if login:
            client.username_pw_set(*login)
        if ca_file:
            client.tls_set(str(ca_file))
        client.connect(broker.host, broker.port)
        client.socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def __enter__(self):
        self.client.loop_start()
        self.wait_until_subscribed()
        return self

    def __exit__(self, *_):
        self.client.disconnect()
        self.client.loop_stop()

    def wait_until_subscribed(self):
        wait_for(lambda: self._subscribed, what="the subscription")

    def payloads(self, topic):
        return [message.payload for message in list(self.messages) if message.topic == topic]

    def documents(self, topic):
        return [json.loads(payload) for payload in self.payloads(topic)]

    def publish(self, topic, payload, *, retain=False):
        if isinstance(payload, dict):
            payload = json.dumps(payload)
        self.client.publish(topic, payload, qos=1, retain=retain).wait_for_publish(10)

    def command(self, node, command, *, cluster="default", **fields):
        """Send a command as an operator would, and wait for its reply."""
        fields = {"id": uuid.uuid4().hex, "command": command} | fields
        reply_topic = f"placerd/{cluster}/{node}/reply"
        earlier = len(self.payloads(reply_topic))
        self.publish(f"placerd/{cluster}/{node}/command", fields)
        return wait_for(
            lambda: [r for r in self.documents(reply_topic)[earlier:] if r["id"] == fields["id"]],
            what=f"a reply to {command}",
        )[0]
