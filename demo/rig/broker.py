"""An MQTT broker inside this process, so that the demo needs no Mosquitto."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Iterator

from amqtt.broker import Broker
from amqtt.errors import BrokerError

from placerd.core.errors import PlacerdError
from placerd.demo.rig.relay import LOOPBACK

STOP_TIMEOUT_S = 2.0


@contextlib.contextmanager
def embedded_broker(port: int) -> Iterator[None]:
    # It reports each client that leaves as a fault, which would tear the live view.
    for name in ("amqtt", "transitions"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    with asyncio.Runner() as runner:
        broker = runner.run(_start(port))
        stopping = asyncio.Event()
        loop = runner.get_loop()
        thread = threading.Thread(
            target=loop.run_until_complete, args=(_serve(broker, stopping),), daemon=True
        )
        thread.start()
        try:
            yield
        finally:
            loop.call_soon_threadsafe(stopping.set)
            thread.join()


async def _start(port: int) -> Broker:
    broker = Broker(
        {
            "listeners": {"default": {"type": "tcp", "bind": f"{LOOPBACK}:{port}"}},
            "plugins": {
                "amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}
            },
        }
    )
    try:
        await broker.start()
    except BrokerError as error:
        raise PlacerdError(f"cannot start the demo's broker: {error}") from error
    return broker


async def _serve(broker: Broker, stopping: asyncio.Event) -> None:
    await stopping.wait()
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(broker.shutdown(), STOP_TIMEOUT_S)
