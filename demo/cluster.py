"""Two daemons, their boards, a broker and the link between them, all on loopback."""

import contextlib
import secrets
import socket
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from placerd.daemon.status.status import Status
from placerd.demo.record import HEAD, PEER
from placerd.demo.rig.broker import embedded_broker
from placerd.demo.rig.node import DemoNode, Sections
from placerd.demo.rig.relay import LOOPBACK, Relay
from placerd.demo.story import Chapter, Story

# Until the story begins, so that nobody has to watch the model crawl to the peer.
START_UP_MBPS = 1000.0


@dataclass(frozen=True)
class DemoCluster:
    head: DemoNode
    peer: DemoNode
    relay: Relay
    return_relay: Relay
    """For the frames that the peer sends to the head."""
    story: Story
    page_url: str

    def poll(self) -> Status | None:
        """The head's status. Raises if either daemon has died."""
        self.peer.status()
        return self.head.status()

    def stage(self, chapter: Chapter) -> None:
        self.relay.rate_mbps = self.return_relay.rate_mbps = self.story.link_mbps(chapter)
        self.peer.board.fan_on = chapter.peer_fan_on


@contextlib.contextmanager
def running_cluster(
    folder: Path, story: Story, sections_by_node: Mapping[str, Sections], metrics_port: int | None
) -> Iterator[DemoCluster]:
    """`sections_by_node` name each node's own model and sources."""
    key_file = folder / "cluster.key"
    key_file.touch(mode=0o600)
    key_file.write_text(secrets.token_hex(32))
    broker_port, head_port, peer_port, page_port = _free_ports(4)

    def node(name: str, index: int, cluster: dict[str, str], own: Sections) -> DemoNode:
        sections: Sections = {
            **own,
            "pipeline": {"threads": 1, **own.get("pipeline", {})},
            "cluster": {"name": "demo", "key_file": str(key_file), **cluster},
            "mqtt": {"host": LOOPBACK, "port": broker_port},
            "metrics": {"listen": _address(metrics_port + index) if metrics_port else None},
        }
        return DemoNode(folder / name, sections, time_constant_s=story.time_constant_s)

    def behind(relay: Relay, port: int) -> dict[str, str]:
        return {"listen": _address(port), "advertise": _address(relay.port)}

    with_page = {**sections_by_node[HEAD], "http": {"listen": _address(page_port)}}
    with (
        embedded_broker(broker_port),
        Relay(peer_port, rate_mbps=START_UP_MBPS) as to_peer,
        Relay(head_port, rate_mbps=START_UP_MBPS) as to_head,
        node(PEER, 1, behind(to_peer, peer_port), sections_by_node[PEER]).running() as peer,
        node(HEAD, 0, behind(to_head, head_port), with_page).running() as head,
    ):
        yield DemoCluster(head, peer, to_peer, to_head, story, f"http://{_address(page_port)}/")


def _address(port: int) -> str:
    return f"{LOOPBACK}:{port}"


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as held:
        probes = [held.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]
