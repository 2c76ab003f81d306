"""Makes a daemon's parts from its config. Whatever must be undone goes on `stack`."""

import socket
from collections.abc import Callable
from contextlib import ExitStack

import msgspec

from placerd.controllers.board import Board
from placerd.core.errors import PlacerdError
from placerd.core.signing import Signer
from placerd.daemon.children.worker_handle import WorkerHandle
from placerd.daemon.cluster.advertising import reachable_address
from placerd.daemon.cluster.cluster import Cluster
from placerd.daemon.config.config import Config
from placerd.daemon.config.models import models_of, run_settings
from placerd.daemon.mqtt.broker import Broker
from placerd.daemon.mqtt.protocol import Stamper, Topics
from placerd.pipeline.protocol.messages import WorkerSettings
from placerd.support.addresses import Address, listen_locally, parse_address


def open_board(config: Config, stack: ExitStack, *, dry_run: bool) -> Board:
    folder, hardware = config.node.runtime_dir, config.hardware
    try:
        folder.mkdir(mode=0o750, parents=True, exist_ok=True)
    except OSError as error:
        raise PlacerdError(
            f"cannot make {folder}: {error.strerror}. Set node.runtime_dir to a folder of yours."
        ) from error
    board = Board(
        root=hardware.root,
        runtime_dir=folder,
        temperature_sensors=hardware.temperature_sensors,
        min_frequency_mhz=hardware.min_frequency_mhz,
        max_frequency_mhz=hardware.max_frequency_mhz,
        vcgencmd=hardware.vcgencmd,
        dry_run=dry_run,
    )
    return stack.enter_context(board)


def make_broker(config: Config, stamper: Stamper) -> Broker | None:
    if config.mqtt.host is None:
        return None
    # With the node's id alone, twins would keep throwing each other off the broker.
    broker = Broker(config, client_id=f"placerd-{config.node.id}-{stamper.nonce[:8]}")
    broker.announce_availability(Topics(config.cluster.name).of(config.node.id, "availability"))
    return broker


def make_cluster(
    config: Config,
    *,
    broker: Broker,
    link: socket.socket,
    signer: Signer,
    stamper: Stamper,
    wake: Callable[[], None],
) -> Cluster:
    listening = Address(*link.getsockname()[:2])

    def address() -> Address:
        if config.cluster.advertise:
            return parse_address(config.cluster.advertise, default_port=listening.port)
        return reachable_address(listening, broker.local_host)

    return Cluster(
        config.node.id,
        broker=broker,
        topics=Topics(config.cluster.name),
        signer=signer,
        stamper=stamper,
        address=address,
        wake=wake,
    )


def make_worker(
    config: Config,
    stack: ExitStack,
    *,
    link: socket.socket | None,
    key: bytes | None,
    report_period_s: float,
    wake: Callable[[], None],
) -> WorkerHandle | None:
    models, frames = models_of(config).values(), None
    if models:
        frames = stack.enter_context(listen_locally(config.node.frame_socket))
    elif link is None:
        return None
    cache_mb = max(
        (m.pipeline.model_cache_mb for m in models), default=config.pipeline.model_cache_mb
    )
    settings = WorkerSettings(
        **msgspec.structs.asdict(run_settings(config.pipeline)),
        node=config.node.id,
        state_dir=str(config.node.state_dir),
        model_cache_bytes=cache_mb << 20,
        report_period_s=report_period_s,
        client_fd=frames.fileno() if frames else None,
        link_fd=link.fileno() if link else None,
        cluster_name=config.cluster.name,
        cluster_key=key,
    )
    return WorkerHandle(settings, wake=wake)
