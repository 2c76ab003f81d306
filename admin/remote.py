"""Short visits to the broker, by `placerd ctl`, `placerd status --all` and `placerd doctor`."""

import contextlib
import queue
import secrets
import time
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from placerd.core.errors import PlacerdError
from placerd.core.names import EVERY_NODE, is_node_name
from placerd.core.problem import Problem
from placerd.core.signing import MessageError, Signer, decode
from placerd.daemon.cluster.roster import refusal_of
from placerd.daemon.commands.gate import SignedCommand
from placerd.daemon.config.config import Config
from placerd.daemon.config.secrets import read_keys
from placerd.daemon.mqtt.broker import Broker, MqttMessage
from placerd.daemon.mqtt.protocol import HEARTBEAT_S, Announcement, Topics

CONNECT_TIMEOUT_S = 6.0
REPLY_TIMEOUT_S = 10.0
# Long enough to hear every node once.
LISTEN_S = 2 * HEARTBEAT_S


def send_command(config: Config, node: str, fields: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Send a command to one node or to `all`, and return the replies by node."""
    if node != EVERY_NODE and not is_node_name(node):
        raise PlacerdError(f"{node!r} is not a node id")
    command = {"id": secrets.token_hex(8), **fields}
    with _BrokerConnection(config, "+" if node == EVERY_NODE else node) as visit:
        if config.mqtt.commands == "signed":
            asked = visit.send_signed(command, everyone=node == EVERY_NODE)
        else:
            visit.send(node, msgspec.json.encode(command))
            asked = visit.announcers() if node == EVERY_NODE else {node}
        replies = visit.replies(command["id"], asked)
    if not replies:
        raise PlacerdError(f"no reply from {node} in cluster {config.cluster.name}")
    silence = {"id": command["id"], "ok": False, "error": "it is on the broker, but did not reply"}
    return replies | dict.fromkeys(sorted(asked - replies.keys()), silence)


def node_states(config: Config) -> dict[str, dict[str, Any]]:
    """Each node's last `state`, with `online` added. This needs neither a key nor commands."""
    states, online = {}, {}
    with _BrokerConnection(config, "+", leaves=("state", "availability")) as visit:
        for node, message in visit.messages("state", LISTEN_S, retained=True):
            with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                states[node] = msgspec.json.decode(message.payload, type=dict[str, Any])
        for node, message in visit.messages("availability", 0.1, retained=True):
            online[node] = message.payload == b"online"
    return {node: states[node] | {"online": online.get(node, False)} for node in sorted(states)}


def strangers_on_broker(config: Config) -> tuple[Problem, ...]:
    """Whether the broker answers, and which of its nodes have another key or protocol."""
    if config.mqtt.host is None:
        return ()
    keys, problems = read_keys(config), {}
    try:
        with _BrokerConnection(config, "+") as visit:
            for node, message in visit.messages("announce", LISTEN_S if keys else 0):
                try:
                    Signer(*keys).open(message.topic, message.payload, Announcement)
                except MessageError as error:
                    problems[node] = refusal_of(node, error)
    except _NoBrokerError as error:
        return (error.problem,)
    return tuple(problems.values())


class _NoBrokerError(PlacerdError):
    def __init__(self, problem: Problem) -> None:
        super().__init__(str(problem))
        self.problem = problem


class _BrokerConnection(contextlib.ExitStack):
    """A connection that hears some topics of one node, or of `+`."""

    def __init__(
        self, config: Config, node: str, leaves: tuple[str, ...] = ("announce", "reply")
    ) -> None:
        super().__init__()
        if config.mqtt.host is None:
            raise PlacerdError("reaching another node needs mqtt.host in the config")
        self._config = config
        self._topics = Topics(config.cluster.name)
        self._heard = {leaf: queue.SimpleQueue[MqttMessage]() for leaf in leaves}
        self._broker = Broker(config, client_id=f"placerd-{secrets.token_hex(6)}")
        for leaf, heard in self._heard.items():
            self._broker.subscribe(self._topics.of(node, leaf), heard.put)

    def __enter__(self) -> "_BrokerConnection":
        self.enter_context(self._broker)
        if problem := self._broker.wait_until_connected(CONNECT_TIMEOUT_S):
            self.close()
            raise _NoBrokerError(problem)
        return self

    def messages(
        self, leaf: str, for_s: float, *, retained: bool = False
    ) -> Iterator[tuple[str, MqttMessage]]:
        deadline_s = time.monotonic() + for_s
        with contextlib.suppress(queue.Empty):
            while (left_s := deadline_s - time.monotonic()) > 0:
                message = self._heard[leaf].get(timeout=left_s)
                node = self._topics.node_in(message.topic)
                if is_node_name(node) and (retained or not message.replayed):
                    yield node, message

    def announcers(self) -> set[str]:
        return {node for node, _ in self.messages("announce", LISTEN_S)}

    def send(self, node: str, payload: bytes) -> None:
        self._broker.publish_reliably(self._topics.of(node, "command"), payload)

    def send_signed(self, command: Mapping[str, Any], *, everyone: bool) -> set[str]:
        """A signature is for one receiver and moment, so each node must be heard first."""
        signer = Signer(*read_keys(self._config))
        stamps = {}
        for node, message in self.messages("announce", LISTEN_S):
            with contextlib.suppress(MessageError):
                stamps[node] = signer.open(message.topic, message.payload, Announcement).stamp
            if stamps and not everyone:
                break
        if not stamps:
            raise PlacerdError("no node with this id and this cluster key is on the broker")
        body = msgspec.Raw(msgspec.json.encode(command))
        for node, stamp in stamps.items():
            signed = SignedCommand(str(command["id"]), stamp, body)
            self.send(node, signer.seal(self._topics.of(node, "command"), signed))
        return set(stamps)

    def replies(self, command_id: object, asked: set[str]) -> dict[str, dict[str, Any]]:
        """Waits for the nodes asked. Those without a key never announce, but may reply too."""
        replies = {}
        for node, message in self.messages("reply", REPLY_TIMEOUT_S):
            with contextlib.suppress(MessageError):
                reply = decode(message.payload, dict[str, Any])
                if reply.get("id") == command_id:
                    replies[node] = reply
            if asked <= replies.keys() and self._heard["reply"].empty():
                break
        return replies
