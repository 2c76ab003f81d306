"""The connection to the MQTT broker, with paho's traps closed."""

import contextlib
import logging
import ssl
import sys
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any, NamedTuple, Self

import paho.mqtt.client as mqtt
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode

from placerd.core.errors import ConfigError
from placerd.core.problem import Problem
from placerd.daemon.config.config import Config
from placerd.daemon.config.secrets import read_mqtt_password
from placerd.support.addresses import Address, format_address

log = logging.getLogger(__name__)

KEEPALIVE_S = 5
MAX_RECONNECT_DELAY_S = 4
# Replies wait for the broker's acknowledgement; paho would queue 65,535.
MAX_QUEUED_REPLIES = 256
# News (states, heartbeats) is dropped past this, where paho would buffer it without end.
MAX_UNSENT_NEWS = 256


class MqttMessage(NamedTuple):
    topic: str
    payload: bytes
    replayed: bool
    """The broker had retained it, from before this subscription."""


class Broker:
    """Connects in the background, and again whenever the broker comes back.

    Handlers run on paho's thread.
    """

    def __init__(self, config: Config, *, client_id: str) -> None:
        self._config = config.mqtt
        self._client_id = client_id
        self._password = None if config.mqtt.username is None else read_mqtt_password(config)
        self._tls = _tls_context(config) if config.mqtt.tls else None
        self._subscriptions: list[str] = []
        self._retained: dict[str, bytes] = {}
        self._availability_topic: str | None = None
        self._unsent: list[mqtt.MQTTMessageInfo] = []
        self._publishing = threading.Lock()
        self._attempted = threading.Event()
        self.connected = False
        self._failure: str | None = None

        client = self._client = self._new_client(client_id, reconnect=True)
        client.max_queued_messages_set(MAX_QUEUED_REPLIES)
        client.on_connect = self._on_connect
        client.on_connect_fail = self._on_connect_fail
        client.on_disconnect = self._on_disconnect

    def __enter__(self) -> Self:
        self._client.connect_async(self._config.host or "", self._config.port, KEEPALIVE_S)
        self._client.loop_start()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # A clean disconnection cancels the will.
        topic, self._availability_topic = self._availability_topic, None
        if topic and self.connected:
            sent = self._retain(topic, b"offline")
            with contextlib.suppress(RuntimeError, ValueError):
                sent.wait_for_publish(timeout=1)
        # Not `loop_stop`, which waits for a connection attempt. The thread ends by itself.
        self._client.disconnect()

    @property
    def problem(self) -> Problem | None:
        return self._problem(self._failure) if self._failure else None

    def wait_until_connected(self, timeout_s: float) -> Problem | None:
        """Wait for the first attempt's outcome."""
        return self.problem if self._attempted.wait(timeout_s) else self._problem("no answer")

    @property
    def local_host(self) -> str | None:
        """This machine's address on the way to the broker."""
        with contextlib.suppress(OSError, AttributeError):
            connection: Any = self._client.socket()
            return str(connection.getsockname()[0])
        return None

    def revive(self) -> None:
        """Start paho's thread again if an exception has ended it. Otherwise this does nothing."""
        self._client.loop_start()

    def announce_availability(self, topic: str) -> None:
        """Keep `online` or `offline` retained on a topic. Call before connecting."""
        self._availability_topic = topic
        self._client.will_set(topic, "offline", qos=1, retain=True)
        self.keep(topic, b"online")
        self.subscribe(topic, self._on_availability)

    def keep(self, topic: str, payload: bytes) -> None:
        """Retain this, now and after each new connection. An empty payload clears the topic."""
        if self._retained.get(topic) != payload:
            self._retained[topic] = payload
            if self._client.is_connected():
                self._retain(topic, payload)

    def clear(self, topic: str) -> None:
        """Remove what is retained on a topic now, and leave it alone afterwards."""
        self._retain(topic, b"")

    def subscribe(self, topic: str, handler: Callable[[MqttMessage], None]) -> None:
        """Call before connecting."""

        def deliver(_client: mqtt.Client, _userdata: object, message: mqtt.MQTTMessage) -> None:
            try:
                handler(MqttMessage(message.topic, bytes(message.payload), message.retain))
            except Exception:  # It would end paho's thread, with `is_connected` still true.
                log.exception("cannot handle a message on %s", topic)

        self._subscriptions.append(topic)
        self._client.message_callback_add(topic, deliver)

    def publish(self, topic: str, payload: bytes, *, retain: bool = False) -> bool:
        """Send news that is worthless when late, or drop it and return False."""
        with self._publishing:
            self._unsent = [each for each in self._unsent if _is_unsent(each)]
            if not self.connected or len(self._unsent) >= MAX_UNSENT_NEWS:
                return False
            self._unsent.append(self._client.publish(topic, payload, retain=retain))
            return True

    def publish_reliably(self, topic: str, payload: bytes) -> None:
        self._client.publish(topic, payload, qos=1)

    def side_client(self, name: str, *, keepalive_s: int) -> mqtt.Client:
        """A client with the same login, for one more connection. Its `loop_start` connects it.

        It holds no message back, and does not return once that connection is lost.
        """
        client = self._new_client(f"{self._client_id}-{name}", reconnect=False)
        client.max_inflight_messages_set(0)
        client.connect_async(self._config.host or "", self._config.port, keepalive_s)
        return client

    def _new_client(self, client_id: str, *, reconnect: bool) -> mqtt.Client:
        client = mqtt.Client(
            CallbackAPIVersion.VERSION2, client_id=client_id, reconnect_on_failure=reconnect
        )
        client.reconnect_delay_set(1, MAX_RECONNECT_DELAY_S)
        if self._config.username is not None:
            client.username_pw_set(self._config.username, self._password)
        if self._tls:
            client.tls_set_context(self._tls)
        return client

    def _retain(self, topic: str, payload: bytes) -> mqtt.MQTTMessageInfo:
        sent = self._client.publish(topic, payload, qos=1, retain=True)
        if sent.rc == mqtt.MQTT_ERR_QUEUE_SIZE:  # Full of replies. QoS 0 does not queue there.
            return self._client.publish(topic, payload, retain=True)
        return sent

    def _on_availability(self, message: MqttMessage) -> None:
        """A twin that leaves, or the late will of an earlier run, speaks in this node's name."""
        if self._availability_topic and message.payload == b"offline" and not message.replayed:
            self._retain(self._availability_topic, b"online")

    def _problem(self, failure: str) -> Problem:
        where = format_address(Address(self._config.host or "", self._config.port))
        return Problem(
            code="no_broker",
            message=f"No connection to the MQTT broker at {where}: {failure}.",
            fix="Check that it runs and listens on the network, and the config's mqtt section.",
        )

    def _settle(self, *, failure: str | None) -> None:
        self.connected, self._failure = failure is None, failure
        self._attempted.set()

    def _on_connect(
        self, client: mqtt.Client, _userdata: object, _flags: object, reason: ReasonCode, _: object
    ) -> None:
        if reason.is_failure:
            self._settle(failure=f"it refused this node ({reason})")
            return
        # paho reconnects by itself, but does not subscribe again.
        for topic in self._subscriptions:
            client.subscribe(topic, qos=1)
        for topic, payload in self._retained.copy().items():
            self._retain(topic, payload)
        self._unsent = []
        self._settle(failure=None)

    def _on_connect_fail(self, _client: mqtt.Client, _userdata: object) -> None:
        # paho calls this from its `except` block, and passes no cause.
        error = sys.exception()
        self._settle(failure=getattr(error, "strerror", None) or str(error or "no answer"))

    def _on_disconnect(self, *_details: object) -> None:
        self._settle(failure=self._failure or "the connection was lost")


def _is_unsent(message: mqtt.MQTTMessageInfo) -> bool:
    try:
        return not message.is_published()
    except (RuntimeError, ValueError):  # paho has dropped it.
        return False


def _tls_context(config: Config) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=config.mqtt.ca_file)
    except OSError as error:
        raise ConfigError(f"mqtt.ca_file: cannot use {config.mqtt.ca_file}: {error}") from error
