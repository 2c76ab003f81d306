"""Waits for an address to come free, or to come up: Wi-Fi may join long after the daemon starts."""

import asyncio
import errno
import socket

from placerd.core.problem import Problem
from placerd.support.addresses import Address, format_address, listen_on
from placerd.web.parent import Parent

RETRY_S = 2.0


async def listen_patiently(address: Address, section: str, parent: Parent) -> socket.socket:
    """`section` is the one of the config that names the address."""
    while True:
        try:
            listener = listen_on(address)
        except OSError as error:
            in_use = error.errno == errno.EADDRINUSE
            cause = "the port is in use" if in_use else str(error.strerror).partition(" (")[0]
            message = f"Cannot listen on {format_address(address)}: {cause}."
            fix = f"Change {section}.listen, or free the address. placerd keeps trying."
            parent.report(Problem(code="server", message=message, fix=fix))
            await asyncio.sleep(RETRY_S)
        else:
            parent.report()
            return listener
